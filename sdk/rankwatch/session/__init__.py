"""The life of a step: what adapters drive, and what probes record into."""
