"""Asks the `rankwatch` command for the latest save, since only the agent reads a run's record."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from rankwatch.checkpoint.newest import Latest
from rankwatch.checkpoint.report import CheckpointError

# The working directory is taken off the path: a user's own `queue.py` must not stand in for Python's.
_LAUNCH = "import sys; sys.path[:] = filter(None, sys.path); from rankwatch_agent.cli import main; main()"
# Of run folder format 1.
_STORE_SUFFIX = ".sqlite"


def has_record(run: Path) -> bool:
    """`run` is a run folder or the parent of some."""
    if run.exists() and not run.is_dir():
        raise CheckpointError(f"{run} is not a run folder")
    return any(any(run.glob(f"{level}*{_STORE_SUFFIX}")) for level in ("", "*/"))


def latest_by_run(parent: str, run: Path, quick: bool) -> Latest:
    arguments = ["checkpoint", "latest", "--json", f"--run={run}", *["--quick"] * quick, "--", parent]
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCH, *arguments],
        env={**os.environ, "RANKWATCH": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    try:
        return msgspec.convert(json.loads(done.stdout), Latest)
    except (ValueError, msgspec.ValidationError) as error:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(
            said.removeprefix("rankwatch: ") or f"`rankwatch checkpoint latest` exited with {done.returncode}"
        ) from error
