"""Checks the saves and loads of a watched job against their files."""
