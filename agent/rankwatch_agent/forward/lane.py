"""Takes one signal's stored requests to one destination: oldest first, one request at a time."""

import logging
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from rankwatch.schema.agent import DROPPED, REJECTED, SENT
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.outcome import Outcome, Transport
from rankwatch_agent.forward.transports import transport_for
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.otlp.signals import SHAPES, count_items, halves
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.tables import OtlpRow, Tables

# gRPC servers take 4 MiB unless told otherwise. JSON is some times the size of the same protobuf.
MAX_BATCH_BYTES = 3 << 20
_MAX_JSON_SOURCE_BYTES = 1 << 19
# Enough to halve the largest request down to one item. A backend that still says "too large" means otherwise.
_MAX_HALVINGS_IN_VAIN = 32

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Backlog:
    """A store, as a queue."""

    tables: Tables
    cursors: Cursors

    def queued(self, destination: Destination) -> int:
        return self.tables.items_after(destination.signal, self.cursors[destination.lane])

    def rejected(self, destination: Destination) -> tuple[int, int]:
        """How many items it has refused for good, and the latest `Outcome.code`."""
        return self.cursors[f"rejected {destination.lane}"], self.cursors[f"status {destination.lane}"]

    def note_rejected(self, destination: Destination, total: int, code: int) -> None:
        self.cursors.advance(f"rejected {destination.lane}", total)
        self.cursors.advance(f"status {destination.lane}", code)

    def rewind(self, destination: Destination) -> None:
        self.cursors.advance(destination.lane, 0)
        self.note_rejected(destination, 0, 0)


@dataclass
class _Batch:
    # Joined, encoded requests are one request. A part that does not complete its row has id 0.
    rows: list[OtlpRow] = field(default_factory=list)

    @property
    def body(self) -> bytes:
        return b"".join(row.body or b"" for row in self.rows)

    @property
    def items(self) -> int:
        return sum(row.items for row in self.rows if row.body)


class Lane:
    """It neither sleeps nor has a thread: the forwarder and `rankwatch flush` each drive it their own way."""

    def __init__(self, destination: Destination, counters: Counters) -> None:
        self.destination = destination
        # Why the latest request has to be sent again.
        self.obstacle: Outcome | None = None
        self._counters = counters
        self._transport: Transport | None = None
        self._max_bytes = _MAX_JSON_SOURCE_BYTES if destination.protocol == "http/json" else MAX_BATCH_BYTES
        self._last_bytes = self._halvings = 0
        # The batch to try again, and what is left of one that had to be split.
        self._parts: dict[Path, deque[_Batch]] = {}
        for metric in (SENT, REJECTED):
            counters.add(metric, 0, destination.name, destination.signal)

    def advance(self, backlog: Backlog) -> bool:
        """Makes at most one request. False when the backlog is empty, or at an `obstacle`."""
        parts = self._parts.pop(backlog.tables.path, None) or self._read(backlog)
        if not parts:
            return False
        batch = parts.popleft()
        outcome = self._send(batch)
        self.obstacle = outcome if outcome.kind in ("retry", "denied") else None
        if outcome.kind == "taken":
            self._halvings = 0
        if self.obstacle:
            parts.appendleft(batch)
        elif smaller := self._split(batch, outcome):
            parts.extendleft(reversed(smaller))
        else:
            self._count(backlog, batch, outcome)
            if batch.rows[-1].id:
                backlog.cursors.advance(self.destination.lane, batch.rows[-1].id)
        if parts:
            self._parts[backlog.tables.path] = parts
        return not self.obstacle

    def has_started(self, backlog: Backlog) -> bool:
        """A batch of it has been read and is not delivered yet."""
        return backlog.tables.path in self._parts

    def is_behind(self, backlog: Backlog) -> bool:
        """The last batch was large, so waiting for more to gather would gain nothing."""
        return self.has_started(backlog) or self._last_bytes > self._max_bytes // 8

    def _read(self, backlog: Backlog) -> deque[_Batch]:
        after = backlog.cursors[self.destination.lane]
        rows = backlog.tables.otlp(self.destination.signal, after, self._max_bytes)
        # One oversized item, long ago, must not keep later batches from being halved.
        self._halvings = 0
        return deque([_Batch(rows)] if rows else [])

    def _send(self, batch: _Batch) -> Outcome:
        body = batch.body
        self._last_bytes = len(body)
        if len(body) > self._max_bytes:
            return Outcome("too_large", "one item is larger than a request may be")
        self._transport = self._transport or transport_for(self.destination)
        return self._transport.send(body) if body else Outcome("taken")

    def _split(self, batch: _Batch, outcome: Outcome) -> list[_Batch]:
        """One sender's bad request must not cost the others that shared its batch their data."""
        rows, signal = batch.rows, self.destination.signal
        if outcome.kind == "too_large" and outcome.code:
            self._halvings += 1
            if self._halvings > _MAX_HALVINGS_IN_VAIN:
                return []
        if outcome.kind in ("invalid", "too_large") and len(rows) > 1:
            return [_Batch(rows[: len(rows) // 2]), _Batch(rows[len(rows) // 2 :])]
        if outcome.kind != "too_large":
            return []
        return [
            _Batch([OtlpRow(row_id, count_items(signal, SHAPES[signal].request.FromString(body)), body)])
            for row_id, body in zip((0, rows[0].id), halves(signal, batch.body), strict=False)
        ]

    def _count(self, backlog: Backlog, batch: _Batch, outcome: Outcome) -> None:
        labels = (self.destination.name, self.destination.signal)
        rejected = min(outcome.rejected_items, batch.items) if outcome.kind == "taken" else batch.items
        self._counters.add(SENT, batch.items - rejected, *labels)
        self._counters.add(REJECTED, rejected, *labels)
        self._counters.add(DROPPED, sum(row.items for row in batch.rows if not row.body), "damaged")
        if rejected:
            earlier, _ = backlog.rejected(self.destination)
            backlog.note_rejected(self.destination, earlier + rejected, outcome.code)
            _log.warning("%s rejected %d items: %s", "{} ({})".format(*labels), rejected, outcome)
