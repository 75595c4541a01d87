"""Drives each lane on a thread of its own, so that no destination waits for another."""

import logging
import random
import threading
from collections.abc import Iterator

from rankwatch.schema.agent import PAUSED, QUEUED, SIGNALS, Signal
from rankwatch.schema.records import Reading
from rankwatch_agent.forward.destinations import Destination, warnings_about
from rankwatch_agent.forward.lane import Backlog, Lane
from rankwatch_agent.forward.outcome import Outcome
from rankwatch_agent.otlp.counters import Counters, reading

# The wait between two looks at the stores: what arrives meanwhile goes in one batch.
_GATHER_S = 0.2
_FIRST_RETRY_S = 0.25
_LONGEST_RETRY_S = 30.0
_LONGEST_RETRY_AFTER_S = 300.0
_DENIED_RETRY_S = 30.0
# A backend that restarts is not worth a line in the job's output.
_REPORT_AFTER_FAILURES = 4

_log = logging.getLogger(__name__)


def retry_delay_s(obstacle: Outcome, failures: int) -> float:
    if obstacle.kind == "denied":
        return _DENIED_RETRY_S
    backoff_s = min(_FIRST_RETRY_S * 2 ** min(failures - 1, 10), _LONGEST_RETRY_S) * random.uniform(0.7, 1.0)
    asked_s = obstacle.retry_after_s or 0.0
    return min(asked_s, _LONGEST_RETRY_AFTER_S) if asked_s > 0 else backoff_s


class Forwarder:
    def __init__(self, destinations: list[Destination], counters: Counters) -> None:
        self.lanes = [Lane(destination, counters) for destination in destinations]
        # Replaced, never changed in place: the lanes' threads read it.
        self._backlogs: tuple[Backlog, ...] = ()
        self._stopped = threading.Event()
        self._gather_s = _GATHER_S
        for warning in warnings_about(destinations):
            _log.warning("%s", warning)
        for lane in self.lanes:
            threading.Thread(
                target=self._drive, args=(lane,), name=lane.destination.lane, daemon=True
            ).start()

    def add(self, backlog: Backlog) -> None:
        for lane in self.lanes:
            if lane.destination.lane not in backlog.cursors:
                backlog.cursors.advance(lane.destination.lane, 0)
        # A run that is taken up again brings a new view of its store, which must not be sent twice.
        others = (other for other in self._backlogs if other.tables.path != backlog.tables.path)
        self._backlogs = (*others, backlog)

    def remove(self, backlog: Backlog) -> None:
        self._backlogs = tuple(other for other in self._backlogs if other is not backlog)

    def holds(self, backlog: Backlog) -> bool:
        return backlog in self._backlogs

    def hurry(self) -> None:
        """Nothing more will arrive, so there is nothing to gather."""
        self._gather_s = _GATHER_S / 10

    def stop(self) -> None:
        self._stopped.set()

    def queued(self, backlog: Backlog) -> int:
        return sum(backlog.queued(lane.destination) for lane in self.lanes)

    def can_progress(self) -> bool:
        """Something is queued for a destination that has not refused our credentials."""
        return any(self._queued_for(lane) for lane in self.lanes if not _is_paused(lane))

    def paused(self) -> set[str]:
        """The names of the destinations that refuse our credentials."""
        return {lane.destination.name for lane in self.lanes if _is_paused(lane)}

    def delivered(self, backlog: Backlog) -> dict[Signal, int]:
        """For each signal, the last row that no destination is waiting for."""
        destinations = [lane.destination for lane in self.lanes]
        return {
            signal: min(
                (backlog.cursors[to.lane] for to in destinations if to.signal == signal), default=2**63 - 1
            )
            for signal in SIGNALS
        }

    def readings(self) -> Iterator[Reading]:
        for lane in self.lanes:
            labels = (lane.destination.name, lane.destination.signal)
            yield reading(QUEUED, self._queued_for(lane), *labels)
            yield reading(PAUSED, _is_paused(lane), *labels)

    def _queued_for(self, lane: Lane) -> int:
        return sum(backlog.queued(lane.destination) for backlog in self._backlogs)

    def _drive(self, lane: Lane) -> None:
        failures, delay_s = 0, 0.0
        while not self._stopped.wait(delay_s):
            behind = False
            for backlog in self._backlogs:
                behind |= self._advance(lane, backlog)
                if lane.obstacle and lane.has_started(backlog):
                    break
            failures = failures + 1 if lane.obstacle else 0
            if lane.obstacle:
                _report(lane.destination, lane.obstacle, failures)
                delay_s = retry_delay_s(lane.obstacle, failures)
            else:
                delay_s = 0.0 if behind else self._gather_s

    def _advance(self, lane: Lane, backlog: Backlog) -> bool:
        """True when the next request should follow at once."""
        try:
            return lane.advance(backlog) and lane.is_behind(backlog)
        except Exception:
            if self.holds(backlog) and not self._stopped.is_set():
                _log.exception("cannot forward from %s", backlog.tables.path)
            return False


def _is_paused(lane: Lane) -> bool:
    obstacle = lane.obstacle
    return obstacle is not None and obstacle.kind == "denied"


def _report(destination: Destination, obstacle: Outcome, failures: int) -> None:
    if obstacle.kind == "denied":
        message = "forwarding to %s is paused (%s): check its address and credentials. The data is kept."
        _log.warning(message, destination.name, obstacle)
    elif failures == _REPORT_AFTER_FAILURES:
        message = "%s is not taking telemetry (%s). The data is kept, and the agent keeps trying."
        _log.warning(message, destination.name, obstacle)
