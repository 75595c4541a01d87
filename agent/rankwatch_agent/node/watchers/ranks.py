"""Watches the progress page and the process of each rank on this node."""

import contextlib
import os
import select
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from rankwatch.liveness.page import (
    CLOSED,
    FAILURE,
    HEADER,
    PROGRESS_NS,
    STEP,
    SUFFIX,
    WATCHED,
    Header,
    Page,
    pages_folder,
)
from rankwatch.schema.liveness import RankEnd, RankResumed, RankSignal
from rankwatch.schema.records import RankInfo, Record, Source
from rankwatch_agent.node.ranks.ending import describe_end, oom_kills
from rankwatch_agent.node.ranks.exit_status import exit_code, open_pidfd, take_early_pidfd
from rankwatch_agent.node.ranks.pauses import Pauses
from rankwatch_agent.node.ranks.signals import StopSignals, fatal_stop_signal
from rankwatch_agent.node.watcher import WatchContext, Watcher

_WAIT_S = 0.25
_SCAN_S = 1.0
# Time in which the agent itself did not run, as in a suspended job, is no pause of a rank.
_LONGEST_GAP_S = 2.0
# The kernel counts its kill at once, but a large process takes a while to go.
_OOM_WINDOW_S = 30.0
# The page of a rank that was killed, and that no agent came for.
_ABANDONED_S = 24 * 3600.0
# A signal this soon after the first exit was already on its way.
_SAME_MOMENT_NS = 10_000_000


class _Rank:
    def __init__(self, source: Source, page: Page, header: Header) -> None:
        self.source = source
        self.page = page
        self.pid = header.pid
        # In this order, so that the descriptor cannot be of a later process with the same pid.
        pidfd = open_pidfd(header.pid)
        self.seen_alive = page.rank_is_alive()
        early = take_early_pidfd(header.pid)
        self.pidfd, unused = (pidfd, early) if self.seen_alive else (early, pidfd)
        if unused is not None:
            os.close(unused)
        page.words[WATCHED] = True
        self.pauses = Pauses(page, header)
        self.signals = StopSignals(header, self.seen_alive)
        self.was_signalled = False

    @property
    def fatal_signal_counts(self) -> bool:
        """After any KeyboardInterrupt, Python shuts down in order and then sends itself SIGINT. But a rank
        also shuts down when it loses a peer that the signal reached sooner."""
        raised = self.page.read(FAILURE) if self.seen_alive else None
        return not self.was_signalled and (not self.page.words[CLOSED] or bool(raised and raised.lost_a_peer))

    @property
    def was_never_found(self) -> bool:
        """Then it went before all that were."""
        return not self.seen_alive and self.pidfd is None

    def close(self) -> None:
        self.signals.close()
        self.page.close()
        if self.pidfd is not None:
            os.close(self.pidfd)


class Ranks(Watcher):
    wants = (RankInfo, RankEnd)
    # `poll` does the waiting, so that the end of a process wakes it: who failed first is a matter of ms.
    period_s = 0.001

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._runs_dir = os.fsencode(os.path.realpath(context.run_dir.parent))
        self._ranks: dict[Path, _Rank] = {}
        self._introduced: dict[int, RankInfo] = {}
        self._ended: set[int | None] = set()
        self._adopted: list[Header] = []
        self._scanned_s, self._polled_s = -_SCAN_S, time.monotonic()
        self._first_exit_ns: int | None = None
        self._oom_kills, self._oom_s = oom_kills(), -_OOM_WINDOW_S

    def observe(self, source: Source, record: RankInfo | RankEnd) -> None:
        if isinstance(record, RankEnd):
            self._ended.add(source.rank)
        elif self._introduced.get(record.pid) != record:
            self._introduced[record.pid] = record
            self._scanned_s = -_SCAN_S

    def poll(self) -> Iterator[tuple[Source, Record]]:
        if time.monotonic() - self._scanned_s >= _SCAN_S:
            yield from self._scan()
        waiting = select.poll()
        for rank in self._ranks.values():
            for descriptor in (rank.pidfd, rank.signals.pipe):
                if descriptor is not None:
                    waiting.register(descriptor, select.POLLIN)
        waiting.poll(_WAIT_S * 1000)
        yield from self._ends()
        elapsed_s, self._polled_s = time.monotonic() - self._polled_s, time.monotonic()
        for rank in self._ranks.values():
            for record in rank.pauses.poll(min(elapsed_s, _LONGEST_GAP_S)):
                yield rank.source, record

    def finish(self) -> Iterator[tuple[Source, Record]]:
        yield from self._scan()
        yield from self._ends()
        while self._ranks:
            self._ranks.popitem()[1].close()

    def _ends(self) -> Iterator[tuple[Source, Record]]:
        now_ns = time.time_ns()
        gone = [rank for rank in self._ranks.values() if not rank.page.rank_is_alive()]
        # Before any waiting, in which the launcher would signal the others.
        signals = {rank: rank.signals.handled() for rank in self._ranks.values()}
        if gone:
            for rank in signals:
                if rank.seen_alive and rank.fatal_signal_counts:
                    signals[rank] = signals[rank] or rank.signals.pending()
        codes = [exit_code(rank.pid, rank.pidfd) for rank in gone]
        for rank, code in zip(gone, codes, strict=True):
            signals[rank] = signals[rank] or (fatal_stop_signal(code) if rank.fatal_signal_counts else None)
        is_late = now_ns - (self._first_exit_ns or now_ns) > _SAME_MOMENT_NS
        is_late = is_late or any(rank.was_never_found for rank in gone)
        for rank, name in signals.items():
            if name:
                rank.was_signalled = True
                yield rank.source, RankSignal(name, now_ns, rank.page.words[STEP], is_late)
        if gone:
            self._first_exit_ns = self._first_exit_ns or now_ns
            self._count_oom_kills()
        for rank, code in zip(gone, codes, strict=True):
            oom_killed = time.monotonic() - self._oom_s < _OOM_WINDOW_S
            end = describe_end(rank.page, code, now_ns if rank.seen_alive else None, oom_killed)
            self._ranks.pop(rank.page.path).close()
            rank.page.path.unlink(missing_ok=True)
            if end and rank.source.rank not in self._ended:
                yield rank.source, end

    def _count_oom_kills(self) -> None:
        if (kills := oom_kills()) > self._oom_kills:
            self._oom_kills, self._oom_s = kills, time.monotonic()

    def _scan(self) -> Iterator[tuple[Source, Record]]:
        self._scanned_s = time.monotonic()
        self._count_oom_kills()
        others = []
        with contextlib.suppress(OSError):
            for path in set(pages_folder().glob(f"*{SUFFIX}")) - self._ranks.keys():
                if page := Page.open(path):
                    others.append((page, page.read(HEADER)))
        # Those that know their run go first, and vouch for their siblings.
        for page, header in sorted(others, key=lambda other: not (other[1] and other[1].source)):
            if header and self._is_ours(header):
                self._adopted.append(header)
                if header.process_start_ns > (self._first_exit_ns or 0):
                    self._first_exit_ns = None
                rank = self._ranks[page.path] = _Rank(
                    replace(self.context.source, rank=header.rank), page, header
                )
                if header.pid not in self._introduced:
                    # It may die, or stop, before it has spoken for itself.
                    yield rank.source, header.info or RankResumed()
                continue
            if time.time() - page.words[PROGRESS_NS] / 1e9 > _ABANDONED_S and not page.rank_is_alive():
                page.path.unlink(missing_ok=True)
            page.close()

    def _is_ours(self, header: Header) -> bool:
        info = self._introduced.get(header.pid)
        if info and abs(info.process_start_ns - header.process_start_ns) < 2e9:
            return True
        if header.runs_dir != self._runs_dir:
            return False
        if header.source:
            return replace(header.source, rank=None) == self.context.source
        # Each started before the other began to train, which no two launches in a row can have done.
        return any(
            sibling.launch == header.launch
            and sibling.rank != header.rank
            and sibling.process_start_ns < header.created_ns
            and header.process_start_ns < sibling.created_ns
            for sibling in self._adopted
        )
