"""Delivers a stored run, for a cluster with no route out or a backend that was down."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rankwatch.schema.agent import REJECTED, SENT, Signal
from rankwatch_agent.forward.destinations import Destination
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


def flush(run: Run, destinations: list[Destination]) -> list[Flushed]:
    logging.basicConfig(format="rankwatch: %(message)s")
    cursors = {store.path: Cursors(store.path) for store in run.stores()}
    with ThreadPoolExecutor(len(destinations)) as threads:
        return list(threads.map(lambda destination: _flush_lane(destination, cursors), destinations))


def _flush_lane(destination: Destination, cursors: dict[Path, Cursors]) -> Flushed:
    """The stores take turns, so that the nodes' data arrives roughly in the order of time."""
    counters = Counters()
    lane = Lane(destination, counters)
    backlogs = [Backlog(StoreReader(path), positions) for path, positions in cursors.items()]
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
    )


def _advance(lane: Lane, backlog: Backlog) -> bool:
    for failures in range(1, _MAX_TRIES):
        advanced = lane.advance(backlog)
        if not lane.obstacle or lane.obstacle.kind == "denied":
            return advanced
        time.sleep(min(retry_delay_s(lane.obstacle, failures), _LONGEST_WAIT_S))
    return lane.advance(backlog)
