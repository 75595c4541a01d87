"""The protocol: its signals, encodings and refusals, and the names and counts that we export."""
