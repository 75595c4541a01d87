"""One request's way through the agent, from its arrival to the store."""
