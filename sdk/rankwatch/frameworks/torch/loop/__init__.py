"""Records what the training loop does, for the rules that the agent holds it to."""
