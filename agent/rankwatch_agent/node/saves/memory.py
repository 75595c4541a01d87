"""Holds the fingerprints that ranks took in memory against the tensors in the files."""

import math
import os
from collections.abc import Iterator

from rankwatch.checkpoint.examination import Examination
from rankwatch.checkpoint.names import owner_of
from rankwatch.checkpoint.reading import TensorReader
from rankwatch.checkpoint.report import Damage, PastLimit
from rankwatch.checkpoint.tensors import Tensor, numpy_dtype
from rankwatch.schema.checkpoints import CheckpointFault, HeldTensor
from rankwatch.tensors.fingerprint import locate
from rankwatch_agent.node.saves.ledger import Fingerprint, Ledger
from rankwatch_agent.node.saves.transfers import Part, Transfer

# More tensors than this differ in a file that was saved again, and fewer in one that was damaged.
_MAX_DAMAGED_TENSORS = 2


class MemoryCheck:
    def __init__(self, examination: Examination, reader: TensorReader) -> None:
        self.faults: list[CheckpointFault] = []
        self.compared = 0
        # File -> the tensors in it that match a rank's memory.
        self.matched: dict[str, dict[str, Fingerprint]] = {}
        self._examination = examination
        self._survey = examination.survey
        self._reader = reader
        self._measured: dict[tuple[object, ...], Fingerprint] = {}

    def compare(self, transfer: Transfer) -> None:
        contested = transfer.contested_files()
        for part in transfer.parts.values():
            # A file that was written twice holds the later tensors.
            latest = {
                held: row
                for record in part.held
                for held, row in zip(record.tensors, record.fingerprints.tolist(), strict=True)
            }
            for held, fingerprint in latest.items():
                if held.file not in contested and (stored := self._stored(held)):
                    self._compare_one(transfer, part, held, tuple(fingerprint), stored)

    def compare_with_saved(self, ledger: Ledger) -> None:
        """Of a load: with what was in memory when the file was saved, in this run or an earlier one."""
        for file, contents in self._survey.contents.items():
            saved = (
                ledger.recall(self._survey.target.folder.join(file))
                if contents.tensors and not contents.checksummed
                else None
            )
            if saved is None:
                continue
            names = [name for name in saved.tensors if name in contents.tensors]
            faults = list(self._changes(file, names, saved.tensors))
            if saved.modified_ns == self._survey.entries[file].modified_ns or looks_like_damage(
                faults, len(names)
            ):
                self.faults += faults

    def covers_all_unguarded(self) -> bool:
        """Whether every tensor without a checksum has matched a rank's memory."""
        contents = self._survey.contents
        lacking = self._examination.lacking_checksums()
        return bool(self.matched) and all(
            contents[file].tensors and contents[file].tensors.keys() == self.matched.get(file, {}).keys()
            for file in lacking
        )

    def _changes(
        self, file: str, names: list[str], saved: dict[str, Fingerprint]
    ) -> Iterator[CheckpointFault]:
        for name in names:
            tensor = self._survey.contents[file].tensors[name]
            now = self._fingerprint((file, name), tensor)
            if now and now != saved[name]:
                yield _fault(
                    "changed", "differs from what was saved", file, name, None, tensor, saved[name], now
                )

    def _compare_one(
        self, transfer: Transfer, part: Part, held: HeldTensor, in_memory: Fingerprint, stored: Tensor
    ) -> None:
        in_file = self._fingerprint((held.file, held.name, held.origin, held.shape), stored)
        if in_file is None:
            return
        self.compared += 1
        file = stored.file or ""
        if in_file == in_memory:
            self.matched.setdefault(file, {})[held.name] = in_file
            return
        if transfer.is_save:
            cause, message = "memory", "differs from what was in memory when the save was requested"
        elif part.into_model:
            cause, message = "restore", "differs between the file and the model after load_state_dict"
        else:
            cause, message = "memory", "differs between the file and what was loaded"
        self.faults.append(_fault(cause, message, file, held.name, part.rank, stored, in_memory, in_file))

    def _stored(self, held: HeldTensor) -> Tensor | None:
        """None unless the file has this very tensor, or this rank's shard of it."""
        survey = self._survey
        if (assembled := survey.assembled.get(held.file)) is None:
            contents = survey.contents.get(held.file or survey.target.file or "")
            tensor = contents.tensors.get(held.name) if contents else None
        elif (
            (whole := assembled.get(held.name)) is None
            or len(whole.shape) != len(held.shape)
            or whole.decoder
            or (not held.origin and whole.shape != held.shape)
        ):
            return None
        else:
            tensor = whole.box(held.origin or (0,) * len(held.shape), held.shape)
            writers = {owner_of(os.path.basename(piece.extent.file)) for piece in tensor.pieces}
            is_covered = sum(math.prod(piece.shape) for piece in tensor.pieces) == tensor.count
            if not is_covered or (held.writer is not None and writers != {str(held.writer)}):
                return None
        return tensor if tensor and (tensor.dtype, tensor.shape) == (held.dtype, held.shape) else None

    def _fingerprint(self, key: tuple[object, ...], tensor: Tensor) -> Fingerprint | None:
        if key not in self._measured:
            piece = tensor.pieces[0] if len(tensor.pieces) == 1 else None
            scanned = self._examination.scans.extents.get(piece.extent) if piece else None
            is_whole_extent = (
                piece is not None
                and piece.is_dense
                and piece.extent.dtype == tensor.dtype
                and piece.extent.size_bytes == tensor.count * numpy_dtype(tensor.dtype).itemsize
            )
            try:
                stats = (
                    scanned.stats
                    if is_whole_extent and scanned and scanned.stats is not None
                    else self._reader.measure(tensor)
                )
            except (Damage, PastLimit):
                return None
            self._measured[key] = tuple(stats["fingerprint"].tolist())
        return self._measured[key]


def looks_like_damage(faults: list[CheckpointFault], compared: int) -> bool:
    """For a file that was written to since: whether that was an accident, and no new save."""
    is_local = len(faults) <= _MAX_DAMAGED_TENSORS and len(faults) < compared
    return is_local or all(fault.element is not None for fault in faults)


def _fault(
    cause: str,
    message: str,
    file: str,
    name: str,
    rank: int | None,
    tensor: Tensor,
    one: Fingerprint,
    other: Fingerprint,
) -> CheckpointFault:
    change = locate(one, other, tensor.dtype, tensor.count)
    return CheckpointFault(
        cause, message, file, name, rank, change.element if change else None, change.bits if change else ()
    )
