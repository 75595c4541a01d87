"""What counts as the same setting and the same value, for drift among ranks and for `diff`."""
