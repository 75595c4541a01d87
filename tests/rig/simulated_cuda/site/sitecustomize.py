"""Gives the simulated device to the child processes of rankwatch's commands."""

import sys

if any(word.startswith("rankwatch_agent.children.") for word in sys.orig_argv):
    import rig.simulated_cuda.device  # noqa: F401
