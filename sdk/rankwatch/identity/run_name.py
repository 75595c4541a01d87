"""How the ranks of one job arrive at one name for their run, and two jobs at two."""

import hashlib
import os
import re
import socket
import threading
import time

import psutil

from rankwatch.identity.attempt import agree_on_attempt
from rankwatch.identity.placement import Identity, Placement, Rendezvous
from rankwatch.settings.core import RUN_ID
from rankwatch.settings.load import Settings

_RUN_KEY = "rankwatch/run"
_JOB_KEY = "rankwatch/job"
# How long a rank on another node waits for the first node's name before it offers its own.
_FIRST_NODE_WAIT_S = 10.0
_POLL_S = 0.1


def agree_on_identity(
    placement: Placement, settings: Settings, rendezvous: Rendezvous | None, stop: threading.Event
) -> Identity:
    """May wait for another node, until `stop` is set."""
    start = _generated(placement, rendezvous, stop)
    run = settings[RUN_ID] or _from_launcher(placement, rendezvous) or start
    attempt = agree_on_attempt(run, start, placement, settings, rendezvous)
    host = _safe(socket.gethostname())
    node = (
        f"{host}-{placement.node_rank}" if placement.spans_nodes and placement.node_rank is not None else host
    )
    return Identity(run, attempt, node, placement)


def _from_launcher(placement: Placement, rendezvous: Rendezvous | None) -> str | None:
    """Ranks that a scheduler's script starts in different ways may have been told different names."""
    if placement.job and rendezvous:
        return _safe(rendezvous.propose(_JOB_KEY, _safe(placement.job)))
    return placement.job and _safe(placement.job)


def _generated(placement: Placement, rendezvous: Rendezvous | None, stop: threading.Event) -> str:
    if placement.source == "torchrun" or (rendezvous is None and (placement.world_size or 1) > 1):
        # The launcher outlives restarts, and is the same for all ranks on its node.
        launcher = _launcher()
        name = _name(launcher.create_time(), f"{launcher.pid} {os.environ.get('MASTER_PORT')}")
    else:
        name = _name(time.time(), os.urandom(8).hex())
    if rendezvous is None:
        return name
    if placement.source == "torchrun" and placement.node_rank:
        # Always the first node's name, so that every attempt of the job ends up with the same one.
        deadline = time.monotonic() + _FIRST_NODE_WAIT_S
        while not rendezvous.read(_RUN_KEY) and time.monotonic() < deadline and not stop.wait(_POLL_S):
            pass
    return _safe(rendezvous.propose(_RUN_KEY, name))


def _launcher() -> psutil.Process:
    """The nearest ancestor that is not itself a part of this rank, as a wrapper script is."""
    process = psutil.Process()
    for ancestor in process.parents():
        try:
            if "LOCAL_RANK" not in ancestor.environ():
                return ancestor
        except psutil.Error:
            return ancestor
    return process


def _name(started_s: float, unique: str) -> str:
    digest = hashlib.blake2b(f"{socket.gethostname()} {unique}".encode(), digest_size=3).hexdigest()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(started_s))}-{digest}"


def _safe(text: str) -> str:
    """Usable as a file's name. A name that had to change gets a hash, so that two never become one."""
    safe = re.sub(r"^\W|[^\w.+=@-]", "_", text)[:100]
    return safe if safe == text else f"{safe}-{hashlib.blake2b(os.fsencode(text), digest_size=3).hexdigest()}"
