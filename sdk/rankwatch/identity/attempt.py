"""Numbers the attempts of a run, also when a job is started again by something that counts no restarts."""

import contextlib
import itertools
import time
from pathlib import Path

import psutil

from rankwatch.identity.placement import Placement, Rendezvous
from rankwatch.safety.scratch import scratch_file
from rankwatch.settings.core import AGENT, DIR
from rankwatch.settings.load import Settings


def agree_on_attempt(
    run: str, launch: str, placement: Placement, settings: Settings, rendezvous: Rendezvous | None
) -> int:
    """`launch` is a name that no other launch of this run has. A run with no name of its own has that one."""
    by_torchrun = placement.source == "torchrun"
    restarts, start = placement.restarts, f"{launch}.{placement.restarts}"
    if rendezvous and by_torchrun and placement.spans_nodes:
        earlier_starts, began = _this_start(rendezvous)
        restarts, start = max(restarts, earlier_starts), f"{launch}.{began}"
    elif run == launch:
        return restarts
    one_launcher = placement.world_size == 1 or (by_torchrun and not placement.spans_nodes)
    attempt = restarts
    # Otherwise the run folder is elsewhere, or the ranks may know their launch by different names.
    if not settings[AGENT] and (rendezvous or one_launcher):
        attempt = _claim(Path(settings[DIR]).expanduser() / run, restarts, start)
    if rendezvous and placement.spans_nodes:
        # Nodes may have counted differently, or have disks of their own.
        return int(rendezvous.propose(f"rankwatch/attempt/{start}", str(attempt)))
    return attempt


def _this_start(rendezvous: Rendezvous) -> tuple[int, str]:
    """How many starts the store has seen before this one, and when this one began.

    torchrun counts a restart only on the nodes where a worker failed, and its store can outlive a restart.
    A start that is older than this process is an earlier one.
    """
    born_s, earlier = min(psutil.Process().create_time(), time.time()), 0
    while float(began := rendezvous.propose(f"rankwatch/start/{earlier}", repr(time.time()))) < born_s:
        earlier += 1
    return earlier, began


def _claim(run_folder: Path, restarts: int, start: str) -> int:
    """The first number from `restarts` on that no other start has taken. A claim is a hard link, which
    appears together with its content, on NFS too."""
    with contextlib.suppress(OSError):
        run_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with scratch_file(run_folder) as draft:
            draft.write(start.encode())
            draft.flush()
            for attempt in itertools.count(restarts):
                claim = run_folder / f".attempt-{attempt}"
                with contextlib.suppress(FileExistsError):
                    claim.hardlink_to(draft.name)
                if claim.read_text() == start:
                    return attempt
    return restarts
