"""The two ways in which an agent lives: as a job's sidecar, and as a service."""
