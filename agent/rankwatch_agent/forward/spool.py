"""An open store with all that surrounds it: the next commit, the size cap, the cursors and the presence."""

import contextlib
import logging
import math
import sqlite3
import time
from pathlib import Path

from rankwatch.schema.agent import DROPPED, Phase, RecordGap
from rankwatch.schema.records import Batch, Record, Source
from rankwatch_agent.forward.forwarder import Forwarder
from rankwatch_agent.forward.lane import Backlog
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.store.cap import DELIVERED, SizeCap
from rankwatch_agent.store.compaction import Compaction
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.gaps import DELETED, UNWRITABLE
from rankwatch_agent.store.presence import PresenceWriter
from rankwatch_agent.store.spare import Spare, has_spare, remove_spare
from rankwatch_agent.store.tables import STORE_SUFFIX
from rankwatch_agent.store.writer import Store, StoreUnwritable, Write

_RETRY_S = 1.0
_LARGE_WRITE_BYTES = 1 << 18
_UNHEALTHY_S = 60.0

_log = logging.getLogger(__name__)


class Spool:
    """`source` is the attempt that it is for. One that is for none needs its folder from the start."""

    def __init__(
        self,
        folder: Path,
        name: str,
        cap_bytes: int,
        forwarder: Forwarder,
        counters: Counters,
        source: Source | None = None,
    ) -> None:
        path = folder / f"{name}{STORE_SUFFIX}"
        with contextlib.suppress(OSError):
            # It would be that of a deleted run with the same name.
            if not path.exists():
                remove_spare(path)
        self.store = Store(folder, name, or_in_memory=source is not None)
        self.spare = Spare(path) if has_spare(path) else None
        self.cap_bytes = cap_bytes
        self.backlog = Backlog(self.store, Cursors(path))
        self.phase: Phase = "watching"
        # When a commit fails, other senders are refused, and send again. The job's own data goes to the
        # spare, since a rank that is refused would never hear its verdict.
        self.received = Write()
        self.own = Write()
        self._source = source
        self._failed_s = -math.inf
        self._written_ns = 0
        self._has_said = False
        self._presence = PresenceWriter(path)
        self._cap = SizeCap(self.store, cap_bytes)
        self._compaction = Compaction(self.store, cap_bytes)
        self._forwarder = forwarder
        self._counters = counters
        self._show(self.phase)
        forwarder.add(self.backlog)

    @property
    def stores(self) -> list[Store]:
        """The older data first."""
        return [self.store, self.spare.store] if self.spare else [self.store]

    @property
    def is_unwritable(self) -> bool:
        """It lapses: a load balancer sends an unhealthy agent nothing with which to find that it is well."""
        return time.monotonic() - self._failed_s < _UNHEALTHY_S

    def note(self, record: Record) -> None:
        """A record of the agent's own about its attempt."""
        if self._source:
            self.own.batches.append((Batch(self._source, [record]), None))

    def commit(self) -> None:
        received, self.received = self.received, Write()
        is_due = time.monotonic() - self._failed_s > _RETRY_S
        if received or (is_due if self.spare else self.own):
            error = self._write(received)
            if error and received:
                _log.warning("the agent refuses data until it can write again; training goes on (%s)", error)
            # Without what was refused, and with room made, the rest may fit.
            if error and self.own and not self.spare and self._write(Write()):
                self._open_spare(error)
        if self.spare and self.own:
            self._counters.add(DROPPED, self.spare.keep(self.own), "unwritable")
            self.own = Write()
        self._show(self.phase)

    def close(self, has_successor: bool = False) -> None:
        """`has_successor`: another agent has taken over the files."""
        if not has_successor:
            self._failed_s = -math.inf
            self.commit()
        self._forwarder.remove(self.backlog)
        for store in self.stores:
            store.close(tidy=not has_successor)
        if not has_successor:
            self._show("done", is_cut_short=self.phase != "forwarding")

    def _show(self, phase: Phase, is_cut_short: bool = False) -> None:
        # Whoever cannot see the spare lacks its verdicts.
        self._presence.show(phase, is_cut_short or self.spare is not None)
        if self.spare:
            self.spare.presence.show(phase, is_cut_short)

    def _write(self, received: Write) -> StoreUnwritable | None:
        try:
            if self.store.return_to_file():
                _log.warning("%s was deleted, and the agent has written it again", self.store.path)
                self.note(RecordGap(since_ns=self._written_ns, why=DELETED))
            if self.spare:
                self.store.absorb(self.spare.store)
                self.spare.store.close()
                self.spare = None
                remove_spare(self.store.path)
            # The file never shrinks, so a large write gets its room first.
            if (coming_bytes := received.rough_bytes() + self.own.rough_bytes()) > _LARGE_WRITE_BYTES:
                self._keep_to_cap(coming_bytes)
            self.store.commit(received, self.own)
        except StoreUnwritable as error:
            self._failed_s = time.monotonic()
            # With no destination, the OTLP is there for `rankwatch flush`.
            if self._forwarder.lanes:
                with contextlib.suppress(StoreUnwritable, sqlite3.DatabaseError):
                    self._cap.make_room(self._forwarder.delivered(self.backlog))
            return error
        self.own, self._written_ns = Write(), time.time_ns()
        # A smaller write that fits does not show that a refused one would.
        if received or time.monotonic() - self._failed_s > _RETRY_S:
            self._failed_s = -math.inf
        self._keep_to_cap()
        return None

    def _open_spare(self, error: StoreUnwritable) -> None:
        self.spare, gap = Spare(self.store.path), RecordGap(since_ns=self._written_ns, why=UNWRITABLE)
        if self._source:
            self.spare.keep(Write(batches=[(Batch(self._source, [gap]), None)]))
            if not self._has_said:
                _log.warning(
                    "cannot write %s. Judging goes on, and findings and saves are kept in %s until that "
                    "works again.",
                    error,
                    "the agent's memory" if self.spare.store.is_in_memory else self.spare.store.path.parent,
                )
        self._has_said = True

    def _keep_to_cap(self, coming_bytes: int = 0) -> None:
        try:
            self._compaction.advance()
            dropped = self._cap.enforce(self._forwarder.delivered(self.backlog), coming_bytes)
        except StoreUnwritable as error:
            _log.warning("the store stays over its size cap: %s", error)
            return
        self._counters.add(DROPPED, dropped.total() - dropped[DELIVERED], "size_cap")
