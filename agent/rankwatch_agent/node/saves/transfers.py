"""One save or load, as the ranks of this node have reported it."""

from collections import Counter, deque
from dataclasses import dataclass, field

from rankwatch.schema.checkpoints import (
    LOAD,
    SAVE,
    FileStamp,
    HeldFingerprints,
    LoadEnded,
    SaveBegan,
    SaveEnded,
)

_MAX_REMEMBERED = 1024


@dataclass
class Part:
    """One rank's."""

    rank: int | None
    end_ns: int | None = None
    steps_meanwhile: int = 0
    error: str | None = None
    stamp: FileStamp | None = None
    files: list[str] = field(default_factory=list)
    held: list[HeldFingerprints] = field(default_factory=list)
    into_model: bool = False


@dataclass(eq=False)
class Transfer:
    operation: str
    path: str
    step: int
    start_ns: int
    training: int = 0
    collective: bool = False
    holds_weights: bool = False
    shared_storage: bool = False
    # By rank and by that rank's number for it.
    parts: dict[tuple[int | None, int], Part] = field(default_factory=dict)
    last_seen_s: float = 0.0

    @property
    def is_save(self) -> bool:
        return self.operation == SAVE

    @property
    def ranks(self) -> list[int]:
        return sorted({part.rank for part in self.parts.values() if part.rank is not None})

    @property
    def has_ended(self) -> bool:
        return all(part.end_ns is not None for part in self.parts.values())

    @property
    def end_ns(self) -> int:
        return max(part.end_ns or self.start_ns for part in self.parts.values())

    @property
    def stamp(self) -> FileStamp | None:
        """That of the rank which finished last."""
        stamped = [part for part in self.parts.values() if part.stamp]
        return max(stamped, key=lambda part: part.end_ns or 0).stamp if stamped else None

    def contested_files(self) -> set[str]:
        """Those that several ranks wrote, and that may hold any one's tensors."""
        writers = Counter(file for part in self.parts.values() for file in set(part.files))
        return {file for file, count in writers.items() if count > 1}


class Inbox:
    """Gathers ranks' records into transfers, until each has its verdict."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str, int, int], Transfer] = {}
        # Fingerprints come before the record that says whose they are.
        self._held: dict[tuple[int | None, int], list[HeldFingerprints]] = {}
        self._recent_saves: deque[Transfer] = deque(maxlen=_MAX_REMEMBERED)

    @property
    def waiting(self) -> list[Transfer]:
        """The oldest first."""
        return list(self._waiting.values())

    def add(
        self,
        rank: int | None,
        record: SaveBegan | SaveEnded | LoadEnded | HeldFingerprints,
        training: int = 0,
    ) -> Transfer | None:
        if isinstance(record, HeldFingerprints):
            self._held.setdefault((rank, record.number), []).append(record)
            if len(self._held) > _MAX_REMEMBERED:
                del self._held[next(iter(self._held))]
            return None
        if isinstance(record, LoadEnded):
            transfer = self._transfer(LOAD, record.path, record.step, record.start_ns, training)
            held = self._held.pop((rank, record.number), [])
            transfer.parts[rank, record.number] = Part(
                rank, record.end_ns, 0, record.error, record.stamp, [], held, record.into_model
            )
            return transfer
        began = record.began if isinstance(record, SaveEnded) else record
        # A save in the background can end after the next training has begun.
        begun = (each.training for each in self._waiting.values() if (rank, began.number) in each.parts)
        transfer = self._transfer(SAVE, began.path, began.step, began.start_ns, next(begun, training))
        transfer.collective |= began.collective
        transfer.holds_weights |= began.holds_weights
        if isinstance(record, SaveBegan):
            # A rank that saves to the same path again in one step has written over its first try.
            transfer.parts = {key: part for key, part in transfer.parts.items() if part.rank != rank}
            transfer.parts[rank, began.number] = Part(rank)
            return transfer
        transfer.shared_storage |= record.shared_storage
        held = self._held.pop((rank, began.number), [])
        meanwhile = record.end_step - began.step
        transfer.parts[rank, began.number] = Part(
            rank, record.end_ns, meanwhile, record.error, record.stamp, record.files, held
        )
        return transfer

    def remove(self, transfer: Transfer) -> None:
        del self._waiting[transfer.operation, transfer.path, transfer.step, transfer.training]
        for part in transfer.parts.values():
            part.held = []

    def was_replaced(self, transfer: Transfer, now: FileStamp | None) -> bool:
        """By a later save to its path, or by one that was renamed to it. `now` is of what is there."""
        return any(
            later is not transfer
            and later.start_ns > transfer.start_ns
            and (later.path == transfer.path or (now and later.stamp and later.stamp.inode == now.inode))
            for later in self._recent_saves
        )

    def earlier_saves(self, transfer: Transfer) -> list[Transfer]:
        """Those of its training that hold weights, the latest first."""
        return [
            each
            for each in reversed(self._recent_saves)
            if each.holds_weights and each.training == transfer.training and each.step < transfer.step
        ]

    def _transfer(self, operation: str, path: str, step: int, start_ns: int, training: int) -> Transfer:
        key = (operation, path, step, training)
        if key not in self._waiting:
            self._waiting[key] = Transfer(operation, path, step, start_ns, training)
            if operation == SAVE:
                self._recent_saves.append(self._waiting[key])
        return self._waiting[key]
