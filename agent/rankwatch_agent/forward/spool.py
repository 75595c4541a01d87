"""An open store with all that surrounds it: the next commit, the size cap, the cursors and the presence."""

import contextlib
import logging
import math
import time
from pathlib import Path

from rankwatch.schema.agent import DROPPED, Phase
from rankwatch_agent.forward.forwarder import Forwarder
from rankwatch_agent.forward.lane import Backlog
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.store.cap import DELIVERED, SizeCap
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.presence import PresenceWriter
from rankwatch_agent.store.writer import Store, StoreUnwritable, Write

# While the disk is full, this many of the agent's own batches and requests wait. Findings all do.
_MAX_WAITING = 200
_UNHEALTHY_S = 60.0

_log = logging.getLogger(__name__)


class Spool:
    def __init__(
        self, folder: Path, name: str, cap_bytes: int, forwarder: Forwarder, counters: Counters
    ) -> None:
        self.store = Store(folder, name)
        self.backlog = Backlog(self.store, Cursors(self.store.path))
        self.phase: Phase = "watching"
        # When a commit fails, what was received is refused, and sent again. The agent's own work waits.
        self.received = Write()
        self.own = Write()
        self._failed_s = -math.inf
        self._presence = PresenceWriter(self.store.path)
        self._cap = SizeCap(self.store, cap_bytes)
        self._forwarder = forwarder
        self._counters = counters
        self._presence.show(self.phase)
        forwarder.add(self.backlog)

    @property
    def is_unwritable(self) -> bool:
        """It lapses: a load balancer sends an unhealthy agent nothing with which to find that it is well."""
        return time.monotonic() - self._failed_s < _UNHEALTHY_S

    def commit(self) -> None:
        received, self.received = self.received, Write()
        if received or self.own:
            try:
                self.store.commit(received, self.own)
            except StoreUnwritable as error:
                self._note_failure(error)
            else:
                self.own, self._failed_s = Write(), -math.inf
                self._keep_to_cap()
        self._presence.show(self.phase)

    def close(self, has_successor: bool = False) -> None:
        """`has_successor`: another agent has taken over the files."""
        self._forwarder.remove(self.backlog)
        self.store.close(tidy=not has_successor)
        if not has_successor:
            self._presence.show("done", is_cut_short=self.phase != "forwarding" or bool(self.own.findings))

    def _note_failure(self, error: StoreUnwritable) -> None:
        self._failed_s = time.monotonic()
        _log.warning("the agent refuses data until it can write again; training goes on (%s)", error)
        lost = sum(len(batch.records) for batch, _ in self.own.batches[:-_MAX_WAITING])
        lost += sum(items for _, items, _ in self.own.otlp[:-_MAX_WAITING])
        self._counters.add(DROPPED, lost, "unwritable")
        del self.own.batches[:-_MAX_WAITING], self.own.otlp[:-_MAX_WAITING]
        # With no destination, the OTLP is there for `rankwatch flush`.
        if self._forwarder.lanes:
            with contextlib.suppress(StoreUnwritable):
                self._cap.make_room(self._forwarder.delivered(self.backlog))

    def _keep_to_cap(self) -> None:
        try:
            dropped = self._cap.enforce(self._forwarder.delivered(self.backlog))
        except StoreUnwritable as error:
            _log.warning("the store stays over its size cap: %s", error)
            return
        self._counters.add(DROPPED, dropped.total() - dropped[DELIVERED], "size_cap")
