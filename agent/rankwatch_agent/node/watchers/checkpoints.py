"""Verifies each save and load of this node's ranks once it has finished."""

import dataclasses
import math
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rankwatch.checkpoint.manifest import seal_names
from rankwatch.checkpoint.report import CheckpointError
from rankwatch.checkpoint.storage import Entry, target_at
from rankwatch.checkpoint.writers import unfinished_writes
from rankwatch.schema import checkpoints as schema
from rankwatch.schema.checkpoints import (
    GOOD_VERDICTS,
    UNCHECKED,
    CheckpointChecked,
    CheckpointFault,
    HeldFingerprints,
    LoadEnded,
    SaveBegan,
    SaveEnded,
)
from rankwatch.schema.records import RankInfo, Record, Source, Span
from rankwatch.settings.checkpoints import SEAL, VERIFY
from rankwatch_agent.node.saves.audit import Auditor, verdict_on
from rankwatch_agent.node.saves.ledger import Ledger
from rankwatch_agent.node.saves.location import current_stamp, is_remote, locate
from rankwatch_agent.node.saves.transfers import Inbox, Transfer
from rankwatch_agent.node.watcher import WatchContext, Watcher
from rankwatch_agent.otlp.counters import reading

# How long the other ranks of this node have to report the same save.
_GATHER_S = 1.5
# A bad verdict waits until the files have been still for this long: they may be in the middle of a
# rotation, or of a save whose records are on their way. Ranks on other nodes get longer.
_CONFIRM_S = 3.0
_CONFIRM_WITH_UNSEEN_RANKS_S = 60.0
_CONFIRM_AFTER_THE_JOB_S = 15.0
_MAX_WAITING = 256
_GOOD_KEPT = 64
_AGE_PERIOD_S = 10.0
# The agent gives its watchers two minutes after the job.
_FINISH_S = 90.0

_Found = Iterator[tuple[Source, Record]]


@dataclass
class _Suspicion:
    checked: CheckpointChecked
    began_ns: int
    location: str | None
    listing: dict[str, Entry]
    since_s: float


class Checkpoints(Watcher):
    wants = (RankInfo, SaveBegan, SaveEnded, LoadEnded, HeldFingerprints)
    period_s = 0.25
    finishes_slowly = True

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._inbox = Inbox()
        self._ranks: dict[int | None, RankInfo] = {}
        self._suspicions: dict[Transfer, _Suspicion] = {}
        self._good: deque[Transfer] = deque(maxlen=_GOOD_KEPT)
        self._verdicts: Counter[str] = Counter()
        self._next_age_s = 0.0
        self._deadline_s = math.inf

    def observe(self, source: Source, record: Any) -> None:
        if isinstance(record, RankInfo):
            self._ranks[source.rank] = record
        elif transfer := self._inbox.add(source.rank, record, source.training):
            transfer.last_seen_s = time.monotonic()
            self._suspicions.pop(transfer, None)

    def poll(self) -> Iterable[tuple[Source, Record]]:
        return list(self._work(last=False))

    def finish(self) -> Iterable[tuple[Source, Record]]:
        self._deadline_s = time.monotonic() + _FINISH_S
        found = list(self._work(last=True))
        while self._inbox.waiting and time.monotonic() < self._deadline_s:
            time.sleep(self.period_s)
            found += self._work(last=True)
        return found

    def _work(self, last: bool) -> _Found:
        waiting = self._inbox.waiting
        for transfer in waiting[:-_MAX_WAITING]:
            yield from self._conclude(
                transfer, verdict_on(transfer, UNCHECKED, note="saves came faster than they could be read")
            )
        # The newest first: it is the one to resume from, and the least likely to be gone.
        began_s = time.monotonic()
        for transfer in reversed(self._inbox.waiting):
            if transfer not in self._suspicions and (last or self._is_ready(transfer)):
                yield from self._examine(transfer, last)
                if not last and time.monotonic() - began_s > _GATHER_S:
                    # Records have arrived meanwhile, and may explain what is suspected.
                    return
        for transfer in self._inbox.waiting:
            if suspicion := self._suspicions.get(transfer):
                yield from self._confirm(transfer, suspicion, last)
        saved = [transfer.end_ns for transfer in self._good if transfer.is_save]
        if saved and (last or time.monotonic() >= self._next_age_s):
            self._next_age_s = time.monotonic() + _AGE_PERIOD_S
            yield (
                self.context.source,
                reading(schema.LAST_GOOD_AGE, max(time.time_ns() - max(saved), 0) / 1e9),
            )

    @property
    def _world_size(self) -> int:
        return max((info.world_size or 1 for info in self._ranks.values()), default=1)

    @property
    def _spans_nodes(self) -> bool:
        return any((info.local_world_size or math.inf) < self._world_size for info in self._ranks.values())

    def _is_ready(self, transfer: Transfer) -> bool:
        is_alone = transfer.is_save and not transfer.collective
        has_all = transfer.is_save and len(transfer.ranks) >= self._world_size
        return transfer.has_ended and (
            is_alone or has_all or time.monotonic() - transfer.last_seen_s >= _GATHER_S
        )

    def _patience_s(self, transfer: Transfer, checked: CheckpointChecked, last: bool) -> float:
        others_may_write = (
            transfer.collective and checked.verdict == "incomplete" and not _has_failed(checked)
        )
        if last:
            return _CONFIRM_AFTER_THE_JOB_S if others_may_write and self._spans_nodes else 0
        has_unseen = others_may_write and len(transfer.ranks) < self._world_size
        return _CONFIRM_WITH_UNSEEN_RANKS_S if has_unseen else _CONFIRM_S

    def _examine(self, transfer: Transfer, last: bool) -> _Found:
        began_ns = time.time_ns()
        location, listing = None, {}
        try:
            location = self._location(transfer)
            listing = _listing(location)
            checked = self._verdict(transfer, location)
        except (CheckpointError, OSError) as error:
            checked = verdict_on(transfer, UNCHECKED, note=str(error))
        checked = _with_failures(transfer, checked, listing)
        if checked.verdict == "in_progress" and last:
            checked = replace(checked, verdict=UNCHECKED)
        if checked.verdict in (*GOOD_VERDICTS, UNCHECKED):
            yield from self._conclude(transfer, checked, began_ns)
        else:
            self._suspicions[transfer] = _Suspicion(checked, began_ns, location, listing, time.monotonic())

    def _verdict(self, transfer: Transfer, location: str | None) -> CheckpointChecked:
        depth, seals = self.context.settings[VERIFY], self.context.settings[SEAL]
        if depth == "off" and not seals:
            return verdict_on(transfer, UNCHECKED, note=f"{VERIFY.variable} is off")
        if location is None:
            return verdict_on(transfer, UNCHECKED, note="it was deleted or written over before it was read")
        target = target_at(location)
        if writes := [write for write in unfinished_writes(target) if write.verdict == "in_progress"]:
            return verdict_on(transfer, "in_progress", note=str(writes[0].problem))
        stamp = transfer.stamp
        was_touched = stamp is not None and current_stamp(location, stamp.name) != stamp
        spans_nodes = self._spans_nodes
        leads = not spans_nodes or 0 in self._ranks
        auditor = Auditor(
            Ledger(self.context.run_dir.parent),
            depth != "full",
            seals,
            spans_nodes,
            leads,
            self._keep_to_deadline,
        )
        try:
            return auditor.audit(transfer, target, was_touched)
        except TimeoutError:
            hurried = dataclasses.replace(auditor, quick=True, seals=False).audit(
                transfer, target, was_touched
            )
            return replace(hurried, note="the job was over, and there was time for its headers only")

    def _keep_to_deadline(self, _done: int, _total: int) -> None:
        if time.monotonic() > self._deadline_s:
            raise TimeoutError

    def _location(self, transfer: Transfer) -> str | None:
        """None if it is gone, or if a later save has taken its place."""
        stamp, path = transfer.stamp, transfer.path
        found = locate(path, stamp) if stamp else None
        if found and (found != path or not transfer.collective):
            return found
        now = current_stamp(path, stamp.name) if stamp else None
        if self._inbox.was_replaced(transfer, now) or (
            not transfer.is_save and not found and not is_remote(path)
        ):
            return None
        return path if is_remote(path) or os.path.exists(path) else None

    def _confirm(self, transfer: Transfer, suspicion: _Suspicion, last: bool) -> _Found:
        """What no longer stands is examined again."""
        checked = suspicion.checked
        is_due = time.monotonic() - suspicion.since_s >= self._patience_s(transfer, checked, last)
        if not is_due and not last:
            return
        try:
            location = self._location(transfer)
            stands = location == suspicion.location and _listing(location) == suspicion.listing
        except (CheckpointError, OSError):
            stands = _has_failed(checked)
        if not stands or checked.verdict == "in_progress":
            del self._suspicions[transfer]
        elif is_due:
            last_good = self._last_good(transfer.training)
            earlier = [] if last_good else self._inbox.earlier_saves(transfer)
            is_gone = earlier and not any(self._location(each) for each in earlier[:_GOOD_KEPT])
            checked = replace(
                checked, last_good=last_good, replaced_step=earlier[0].step if is_gone else None
            )
            yield from self._conclude(transfer, checked, suspicion.began_ns)

    def _last_good(self, training: int) -> str | None:
        own = (transfer for transfer in self._good if transfer.training == training)
        for transfer in sorted(own, key=lambda transfer: -transfer.start_ns):
            if (
                location := locate(transfer.path, transfer.stamp)
                if transfer.stamp
                else self._location(transfer)
            ):
                return location
        return None

    def _conclude(
        self, transfer: Transfer, checked: CheckpointChecked, began_ns: int | None = None
    ) -> _Found:
        source = replace(self.context.source, training=transfer.training)
        return ((source, record) for record in self._records(transfer, checked, began_ns))

    def _records(
        self, transfer: Transfer, checked: CheckpointChecked, began_ns: int | None
    ) -> Iterator[Record]:
        self._inbox.remove(transfer)
        self._suspicions.pop(transfer, None)
        yield checked
        is_good = checked.verdict in GOOD_VERDICTS
        if is_good and (transfer.holds_weights or (not transfer.is_save and checked.compared_tensors)):
            self._good.append(transfer)
            self._next_age_s = 0.0
        yield reading(schema.DURATION, (transfer.end_ns - transfer.start_ns) / 1e9, transfer.operation)
        if transfer.is_save:
            self._verdicts[checked.verdict] += 1
            yield reading(schema.VERIFIED, self._verdicts[checked.verdict], checked.verdict)
        if began_ns is None or checked.verdict == UNCHECKED:
            return
        if transfer.is_save and transfer.holds_weights:
            yield reading(schema.SIZE, checked.size_bytes)
        yield reading(schema.DURATION, (checked.time_ns - began_ns) / 1e9, "verify")
        yield Span(
            name=schema.VERIFY_SPAN,
            start_ns=began_ns,
            end_ns=checked.time_ns,
            step=checked.step,
            attributes={
                schema.PATH_ATTRIBUTE: checked.path,
                "rankwatch.checkpoint.operation": checked.operation,
                "rankwatch.checkpoint.verdict": checked.verdict,
                "rankwatch.checkpoint.format": checked.format,
                "rankwatch.checkpoint.size_bytes": checked.size_bytes,
            },
            error=None if is_good else checked.verdict,
        )


def _listing(location: str | None) -> dict[str, Entry]:
    return target_at(location).files(seal_names) if location else {}


def _has_failed(checked: CheckpointChecked) -> bool:
    return any(fault.cause == "failed" for fault in checked.faults)


def _with_failures(
    transfer: Transfer, checked: CheckpointChecked, listing: dict[str, Entry]
) -> CheckpointChecked:
    """A save that raised has failed, whatever is at its path. So has one cut off before it was whole."""
    if not transfer.is_save:
        return checked
    # File systems keep coarser time than the clock.
    is_new = any(entry.modified_ns > transfer.start_ns - 1e9 for entry in listing.values())
    is_whole = checked.verdict in GOOD_VERDICTS and is_new
    failures = [
        CheckpointFault(
            "failed",
            f"the save raised {part.error}" if part.error else "the rank ended before the save did",
            rank=part.rank,
        )
        for part in transfer.parts.values()
        if part.error or (part.end_ns is None and not is_whole)
    ]
    return (
        replace(checked, verdict="incomplete", faults=[*failures[:8], *checked.faults])
        if failures
        else checked
    )
