"""Runs a command with rankwatch switched on, and finds the runs that it made."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwatch.schema.records import LAUNCH_VARIABLE, RankInfo
from rankwatch.settings.core import DIR
from rankwatch_agent.cli.signals import run_passing_signals
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import Run, open_run

# A file server's clock need not agree with this host's.
_CLOCK_SKEW_S = 300


class Launched(NamedTuple):
    # As a shell gives it: 128 plus the signal's number for a command that was killed.
    status: int
    runs: list[Run]


def launch(command: Sequence[str], parent: Path, variables: Mapping[str, str]) -> Launched:
    """`parent` is where run folders go. Other jobs may be writing there at the same time."""
    launch_id, started_s = uuid.uuid4().hex, time.time()
    # Absolute, since the command may change its folder.
    ours = {"RANKWATCH": "1", DIR.variable: str(parent.absolute()), LAUNCH_VARIABLE: launch_id}
    status = run_passing_signals(command, {**os.environ, **variables, **ours})
    runs = list(_runs_of(launch_id, parent, started_s - _CLOCK_SKEW_S))
    return Launched(status if status >= 0 else 128 - status, runs)


def _runs_of(launch_id: str, parent: Path, since_s: float) -> Iterator[Run]:
    written = sorted((folder.stat().st_mtime, folder) for folder in parent.glob("[!.]*") if folder.is_dir())
    for folder in (folder for written_s, folder in written if written_s >= since_s):
        # Another user's run, or a folder that holds none.
        with contextlib.suppress(CommandError, PermissionError):
            run = open_run(folder)
            if any(
                info.launch_id == launch_id for _, info in run.records(RankInfo) if isinstance(info, RankInfo)
            ):
                yield run
