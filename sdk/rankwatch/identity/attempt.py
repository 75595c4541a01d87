"""Numbers the attempts of a run, also when a job is started again by something that counts no restarts."""

import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlencode

import psutil

from rankwatch.identity.placement import Placement, Rendezvous
from rankwatch.link import Link, Unreachable
from rankwatch.safety.scratch import scratch_file
from rankwatch.schema.link import ATTEMPT_PATH
from rankwatch.settings.core import AGENT, DIR, TOKEN
from rankwatch.settings.load import Settings

# Nothing is sent until the number is known, and an exit waits little longer than this.
_ASK_TIMEOUT_S = 1.0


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
    # Otherwise the ranks may know their launch by different names.
    if rendezvous or one_launcher:
        if address := settings[AGENT]:
            attempt = _ask_agent(Link(address, settings[TOKEN], settings), run, restarts, start)
        else:
            attempt = claim_attempt(Path(settings[DIR]).expanduser() / run, restarts, start)
    if rendezvous and (placement.spans_nodes or settings[AGENT]):
        # Nodes may have counted differently or have disks of their own, and an agent may miss a rank.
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


def _ask_agent(link: Link, run: str, restarts: int, start: str) -> int:
    """It has the run folder. A Collector in its place gives no number."""
    query = urlencode({"run": run, "restarts": restarts, "start": start})
    with contextlib.closing(link), contextlib.suppress(Unreachable):
        reply = link.request(f"{ATTEMPT_PATH}?{query}", b"", _ASK_TIMEOUT_S)
        if reply.status == 200 and reply.body.isdigit() and len(reply.body) < 12:
            return int(reply.body)
    return restarts


def claim_attempt(
    run_folder: Path, restarts: int, start: str, has_data: Callable[[int], bool] = lambda _: False
) -> int:
    """The first number from `restarts` on that no other start has taken. A claim is a hard link, which
    appears together with its content, on NFS too."""
    with contextlib.suppress(OSError):
        run_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with scratch_file(run_folder) as draft:
            draft.write(start.encode())
            draft.flush()
            for attempt in itertools.count(restarts):
                claim = run_folder / f".attempt-{attempt}"
                if has_data(attempt) and not claim.exists():
                    continue
                with contextlib.suppress(FileExistsError):
                    claim.hardlink_to(draft.name)
                if claim.read_text() == start:
                    return attempt
    return restarts
