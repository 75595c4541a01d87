"""Delivers a stored run, for a cluster with no route out or a backend that was down."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rankwatch.schema.agent import REJECTED, SENT, Signal
from rankwatch_agent.forward.destinations import Destination, warnings_about
from rankwatch_agent.forward.forwarder import retry_delay_s
from rankwatch_agent.forward.lane import Backlog, Lane
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.reader import StoreReader
from rankwatch_agent.store.run_folder import Run

# Tries of one request, which take some seconds together. A person is waiting, and can run it again.
_MAX_TRIES = 5
_LONGEST_WAIT_S = 30.0


class Flushed(NamedTuple):
    destination: str
    signal: Signal
    sent: int
    rejected: int
    left: int
    problem: str | None
    # Refused for good before this flush, and how the backend put it. Only a resend brings them.
    rejected_earlier: int
    earlier_answer: str | None


def flush(run: Run, destinations: list[Destination], resend: bool = False) -> list[Flushed]:
    logging.basicConfig(format="rankwatch: %(message)s")
    for warning in warnings_about(destinations):
        logging.warning("%s", warning)
    cursors = {store.path: Cursors(store.path) for store in run.stores()}
    with ThreadPoolExecutor(len(destinations)) as threads:
        return list(threads.map(lambda destination: _flush_lane(destination, cursors, resend), destinations))


def undelivered(run: Run, destinations: list[Destination]) -> tuple[int, int]:
    """The items that destinations still wait for, and those that they have rejected."""
    backlogs = [Backlog(store, Cursors(store.path)) for store in run.stores()]
    pairs = [(backlog, destination) for backlog in backlogs for destination in destinations]
    return sum(backlog.queued(to) for backlog, to in pairs), sum(
        backlog.rejected(to)[0] for backlog, to in pairs
    )


def _flush_lane(destination: Destination, cursors: dict[Path, Cursors], resend: bool) -> Flushed:
    """The stores take turns, so that the nodes' data arrives roughly in the order of time."""
    counters = Counters()
    lane = Lane(destination, counters)
    backlogs = [Backlog(StoreReader(path), positions) for path, positions in cursors.items()]
    for backlog in backlogs if resend else ():
        backlog.rewind(destination)
    earlier = [backlog.rejected(destination) for backlog in backlogs]
    pending = backlogs
    while pending and not lane.obstacle:
        pending = [backlog for backlog in pending if not lane.obstacle and _advance(lane, backlog)]
    return Flushed(
        destination.name,
        destination.signal,
        counters.total(SENT),
        counters.total(REJECTED),
        sum(backlog.queued(destination) for backlog in backlogs),
        str(lane.obstacle) if lane.obstacle else None,
        sum(count for count, _ in earlier),
        ", ".join(sorted({_answer(code) for count, code in earlier if count})) or None,
    )


def _answer(code: int) -> str:
    return f"HTTP {code}" if code >= 100 else f"gRPC status {code}" if code else "in part, or too large"


def _advance(lane: Lane, backlog: Backlog) -> bool:
    for failures in range(1, _MAX_TRIES):
        advanced = lane.advance(backlog)
        if not lane.obstacle or lane.obstacle.kind == "denied":
            return advanced
        time.sleep(min(retry_delay_s(lane.obstacle, failures), _LONGEST_WAIT_S))
    return lane.advance(backlog)
