"""Environments: of a stored run, of this machine with some launch files, and as a file."""

from rankwatch_agent.store.snapshots import rank_environments, run_environment

__all__ = ["rank_environments", "run_environment"]
