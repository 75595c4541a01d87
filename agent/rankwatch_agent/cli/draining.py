"""Waits for a finished job's agents to forward, since a container ends with its first process."""

import contextlib
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from rankwatch.settings.agent import DRAIN_SECONDS
from rankwatch.settings.load import Settings
from rankwatch_agent.forward.destinations import configured_destinations
from rankwatch_agent.forward.flush import undelivered
from rankwatch_agent.store.presence import read_presence
from rankwatch_agent.store.run_folder import Run

_POLL_S = 0.1
# A backend that is well has everything by then.
_QUIET_S = 3.0


def await_delivery(runs: Sequence[Run], settings: Settings, say: Callable[[str], None]) -> None:
    destinations, _ = configured_destinations(settings)
    if not destinations:
        return
    began_s, limit_s, has_said = time.monotonic(), settings[DRAIN_SECONDS], False
    with _signals_noted() as signals:
        while not signals and any(_is_forwarding(run) and undelivered(run, destinations)[0] for run in runs):
            waited_s = time.monotonic() - began_s
            if waited_s > limit_s:
                break
            if waited_s > _QUIET_S and not has_said:
                has_said = True
                say(f"rankwatch: waiting up to {limit_s:g} s ({DRAIN_SECONDS.variable}) for the backend")
            time.sleep(_POLL_S)
    for run in runs:
        left, rejected = undelivered(run, destinations)
        flush = f"rankwatch flush {shlex.quote(str(run.path))}"
        if rejected:
            say(f"rankwatch: a backend rejected {rejected:,} items; to send the run again: {flush} --resend")
        if left:
            say(f"rankwatch: {left:,} items are stored and not delivered yet; to send them: {flush}")


def _is_forwarding(run: Run) -> bool:
    return any(read_presence(store.path).phase == "forwarding" for store in run.stores())


@contextlib.contextmanager
def _signals_noted() -> Iterator[list[int]]:
    """They end the wait, and leave the job's exit status alone."""
    noted: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, _: noted.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield noted
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
