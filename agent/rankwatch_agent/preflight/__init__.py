"""Tests nodes before a job starts. The tests themselves run in `children.preflight`."""
