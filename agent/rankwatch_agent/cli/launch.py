"""Runs a command with rankwatch switched on, and finds the runs that it made."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwatch.schema.records import LAUNCH_VARIABLE, RankInfo
from rankwatch.settings.core import DIR
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import Run, open_run

# Schedulers warn a job with these before they end it.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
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
    # Descriptors stay open: MPI launchers and make talk to their children through them.
    job = subprocess.Popen(command, env={**os.environ, **variables, **ours}, close_fds=False)
    with _signals_passed_to(job):
        status = job.wait()
    runs = list(_runs_of(launch_id, parent, started_s - _CLOCK_SKEW_S))
    return Launched(status if status >= 0 else 128 - status, runs)


@contextlib.contextmanager
def _signals_passed_to(job: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, _frame: object) -> None:
        # A terminal sends Ctrl-C to the job too, and a second one would cut its clean-up short.
        if number != signal.SIGINT or not _in_foreground():
            job.send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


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
