"""Saves and loads: what ranks report of them, and what the agent finds in the files."""

import msgspec
import numpy as np

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.records import Record

# Phases of a step, while the training thread waits. They also name the two operations.
SAVE, LOAD = "save", "load"
SAVE_SPAN, LOAD_SPAN, VERIFY_SPAN = "checkpoint.save", "checkpoint.load", "checkpoint.verify"
PATH_ATTRIBUTE = "rankwatch.checkpoint.path"
# The part of a span for which the training thread waited.
BLOCKING_ATTRIBUTE = "rankwatch.checkpoint.blocking_seconds"
# The verdict on a checkpoint that was gone or replaced before it could be read, or that was left out.
UNCHECKED = "unchecked"
GOOD_VERDICTS = ("valid", "unverified")


class FileStamp(msgspec.Struct, frozen=True):
    """Tells one file from its successors at the same path, and finds it again after a rename."""

    name: str  # relative to the checkpoint; empty where the checkpoint is this file
    inode: int
    size_bytes: int
    modified_ns: int


class HeldTensor(msgspec.Struct, frozen=True, array_like=True):
    """A tensor in a rank's memory, under its name in the checkpoint."""

    file: str  # relative to the checkpoint; for torch.distributed.checkpoint, the folder of `.metadata`
    name: str
    dtype: str
    shape: tuple[int, ...]
    # Where a shard starts in the whole tensor; empty for a whole one.
    origin: tuple[int, ...] = ()
    # In a collective save, the rank's number in the group: of equal shards, only one rank's is stored.
    writer: int | None = None


class HeldFingerprints(Record):
    """Taken when save `number` was requested, or when load `number` had finished."""

    number: int
    tensors: list[HeldTensor]
    packed_fingerprints: bytes

    def __post_init__(self) -> None:
        if len(self.packed_fingerprints) != len(self.tensors) * 32:
            raise ValueError("held tensors and their fingerprints differ in number")

    @property
    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self.packed_fingerprints, "<u8").reshape(-1, 4)


class SaveBegan(Record):
    # Counts a process's saves and loads together.
    number: int
    path: str
    # Updates finished by then.
    step: int
    start_ns: int
    # Several ranks may write their parts of it.
    collective: bool = False
    # False for a file of other tensors, such as a batch kept for debugging.
    holds_weights: bool = True


class SaveEnded(Record):
    """This rank has written all that it will."""

    began: SaveBegan
    end_ns: int
    # Above `began.step` if training went on meanwhile.
    end_step: int
    error: str | None = None
    stamp: FileStamp | None = None
    # The files that this rank is known to have written, relative to the checkpoint.
    files: list[str] = []
    # The path means the same file on every node.
    shared_storage: bool = False
    # Digests of samples of its largest files, by which a copy is recognised.
    content: list[str] = []
    # Something was at its path before.
    replaces: bool = False
    # The first trained tensor that held NaN when the save was requested.
    non_finite_weight: str | None = None
    # Trained tensors that a file with most of the model lacks: the first few.
    lacks: list[str] = []


class LoadEnded(Record):
    number: int
    path: str
    step: int
    start_ns: int
    end_ns: int
    error: str | None = None
    stamp: FileStamp | None = None
    # The fingerprints are of the model after `load_state_dict`, not of what the loader returned.
    into_model: bool = False


class CheckpointFault(msgspec.Struct, frozen=True, omit_defaults=True):
    # "file": the format's own checks. "non_finite". "failed": the save raised or never ended.
    # "memory": the file and a rank's memory differ. "restore": they differ after `load_state_dict`.
    # "changed": a loaded file is no longer what was saved or sealed.
    cause: str
    message: str
    file: str | None = None
    tensor: str | None = None
    rank: int | None = None
    # Where one element alone differs.
    element: int | None = None
    bits: tuple[int, ...] = ()

    def describe(self, path: str) -> str:
        """One line, to follow the checkpoint's path."""
        file = None if self.file == path.rpartition("/")[2] else self.file
        tensor = self.tensor
        if self.element is not None:
            tensor = (
                f"{tensor}[{self.element}], bit{'s' * (len(self.bits) > 1)} {', '.join(map(str, self.bits))}"
            )
        return ": ".join(part for part in (file, tensor, self.message) if part)


class CheckpointChecked(Record):
    """One agent's verdict on one save or load by the ranks of its node."""

    operation: str
    path: str
    step: int
    ranks: list[int]
    # Of the save or load: with the path, it says which one this is.
    start_ns: int
    time_ns: int
    verdict: str
    format: str = ""
    size_bytes: int = 0
    # The first few.
    faults: list[CheckpointFault] = []
    # Tensors whose fingerprints in memory and in the file were compared.
    compared_tensors: int = 0
    # Why it is unchecked, or what was left out.
    note: str = ""
    holds_weights: bool = True
    can_resume: bool = True
    steps_during_save: int = 0
    # With a bad verdict: the newest good save that this agent still finds on disk.
    last_good: str | None = None
    # Where there is none: the step of the latest earlier save that has been written over or deleted.
    replaced_step: int | None = None


SIZE = Metric("rankwatch.checkpoint.size", "gauge", "By", "Size of the latest checkpoint that was saved.")
DURATION = Metric(
    "rankwatch.checkpoint.duration",
    "gauge",
    "s",
    "Time that the latest save, load or verify took.",
    ("operation",),
)
LAST_GOOD_AGE = Metric(
    "rankwatch.checkpoint.last_good_age", "gauge", "s", "Time since the latest good checkpoint was saved."
)
VERIFIED = Metric(
    "rankwatch.checkpoint.verified",
    "counter",
    "{checkpoint}",
    "Saves so far, by their verdict.",
    ("verdict",),
)
