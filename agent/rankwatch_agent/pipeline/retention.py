"""Prunes a long-lived agent's old runs. In a process of its own, since reading them would hold up judging."""

import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

_LONGEST_PERIOD_S, _SHORTEST_PERIOD_S = 3600.0, 5.0
# The working directory is taken off the path: a user's own `queue.py` must not stand in for Python's.
_LAUNCH = "import sys; sys.path[:] = filter(None, sys.path); from rankwatch_agent.cli import main; main()"

_log = logging.getLogger(__name__)


def start_pruning(folder: Path, age_s: float) -> None:
    threading.Thread(target=_prune_for_ever, args=(folder, age_s), name="retention", daemon=True).start()


def _prune_for_ever(folder: Path, age_s: float) -> None:
    command = [sys.executable, "-c", _LAUNCH, "prune", f"--older-than={age_s / 60:f}min", "--", str(folder)]
    while True:
        try:
            done = subprocess.run(
                command,
                env={**os.environ, "RANKWATCH": "0"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_LONGEST_PERIOD_S,
            )
            if done.returncode:
                _log.warning("old runs are not pruned: %s", done.stderr.strip().rpartition("\n")[2])
            elif kept := [line for line in done.stdout.splitlines() if line.startswith("kept ")]:
                _log.warning("%d old runs are not pruned; %s", len(kept), kept[0])
        except (OSError, subprocess.TimeoutExpired) as error:
            _log.warning("old runs are not pruned: %s", error)
        time.sleep(min(max(age_s, _SHORTEST_PERIOD_S), _LONGEST_PERIOD_S))
