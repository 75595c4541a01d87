"""Plans pipeline stages: what layers cost, the schedule that they run in, and the best split."""
