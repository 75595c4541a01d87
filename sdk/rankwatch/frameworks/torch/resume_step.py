"""Whether a load continues the step count, and rank 0's word on that for ranks that load nothing."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
import psutil

from rankwatch.identity.placement import Identity, Rendezvous
from rankwatch.safety.guard import guarded

if TYPE_CHECKING:
    from rankwatch.session.session import Session

_KEY = "rankwatch/loaded"
_WAIT_S, _POLL_S = 2.0, 0.005


class Loaded(msgspec.Struct, frozen=True):
    """The save that a rank has loaded."""

    step: int
    run: str
    attempt: int
    # Optimizer or scheduler state was loaded too.
    with_state: bool
    time_s: float


def is_resume(session: "Session", loaded: Loaded) -> bool:
    """For a training's first step. Weights alone are a resume only where they begin a run's new attempt."""
    if loaded.with_state or session.steps_done:
        return loaded.with_state
    identity = await_identity(session)
    return identity is not None and identity.run == loaded.run and identity.attempt > loaded.attempt


def await_identity(session: "Session") -> Identity | None:
    """The export thread has been finding the run's name since the first step began."""
    deadline_s = time.monotonic() + _WAIT_S
    while session.identity is None and session.is_open and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    return session.identity


def tell_peers(session: "Session", loaded: Loaded | None) -> None:
    """Through the job's key-value store. Their first update cannot come before our first backward pass."""
    _use_store(session, lambda store: store.write(_KEY, msgspec.json.encode(loaded).decode()))


def ask_first_rank(session: "Session") -> Loaded | None:
    text = _use_store(session, lambda store: store.read(_KEY))
    loaded = msgspec.json.decode(text, type=Loaded | None) if text else None
    # The store can outlive a restart.
    return loaded if loaded and loaded.time_s >= psutil.Process().create_time() else None


def _use_store(session: "Session", use: Callable[[Rendezvous], str | None]) -> str | None:
    """On a thread, since the store's own timeout is many minutes."""
    store = session.rank.open_rendezvous()
    if store is None:
        return None
    replies: list[str | None] = []
    ask = guarded("the shared step count")(lambda: replies.append(use(store)))
    thread = threading.Thread(target=ask, name="rankwatch-resume", daemon=True)
    thread.start()
    thread.join(_WAIT_S)
    return next(iter(replies), None)
