"""The progress page: a small file in shared memory that a rank writes and its agent reads.

Reading needs nothing of the rank, so it works when the rank holds the GIL, is stopped or is dead.

    words | header | snapshot | failure | what faulthandler appends
"""

import contextlib
import mmap
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec

from rankwatch.safety.scratch import private_folder
from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.liveness import (
    EVALUATION,
    JOINING,
    START_UP,
    BriefStep,
    Collective,
    DevicePlace,
    Frame,
    RankEnd,
)
from rankwatch.schema.records import RankInfo, Source
from rankwatch.schema.steps import BACKWARD, COMPILED, DATA, FORWARD, OPTIMIZER

T = TypeVar("T")

# The number is the layout's version.
SUFFIX = ".page1"
PHASES = ("", DATA, FORWARD, BACKWARD, OPTIMIZER, EVALUATION, SAVE, LOAD, COMPILED, JOINING, START_UP)
PHASE_CODES = {name: code for code, name in enumerate(PHASES)}

# Indices into `Page.words`. The agent writes WATCHED and ASKED, and the rank all others.
PROGRESS_NS, PHASE, STEP, STEPS_DONE, THREAD, CLOSED, TAKES_SIGNAL, WATCHED, ASKED, RING = range(10)
# The ring has three words for each of the latest steps: its number, its start and its end.
KEPT_STEPS = 128
WORDS = RING + 3 * KEPT_STEPS

_PREFIX = struct.Struct("II")
_SLOT_BYTES = 32 << 10
_SLOTS_AT = 4096
SIZE = _SLOTS_AT + 3 * _SLOT_BYTES


class Header(msgspec.Struct):
    rank: int | None
    pid: int
    process_start_ns: int
    created_ns: int
    # The same for the ranks of one launch on one node, which do not know their run's name at first.
    launch: str
    runs_dir: bytes
    hang_seconds: float | Literal["auto"]
    collective_timeout_s: float | None
    interactive: bool
    source: Source | None = None
    info: RankInfo | None = None
    # Its descriptor in the rank, and its inode.
    signal_pipe: tuple[int, int] | None = None


class Snapshot(msgspec.Struct):
    """A rank's answer to the request numbered `asked`."""

    asked: int
    stack: list[Frame]
    # None: they are advancing.
    collectives: list[Collective] | None
    device: DevicePlace | None = None


@dataclass(frozen=True)
class Slot(Generic[T]):
    at: int
    kind: type[T]


HEADER = Slot(_SLOTS_AT, Header)
SNAPSHOT = Slot(_SLOTS_AT + _SLOT_BYTES, Snapshot)
FAILURE = Slot(_SLOTS_AT + 2 * _SLOT_BYTES, RankEnd)


def pages_folder() -> Path:
    """In memory, since a write to a mapped file on a disk can block. Containers that share /dev/shm get
    one each, as their pids mean different processes."""
    pid_space = 0
    with contextlib.suppress(OSError):
        pid_space = os.stat("/proc/self/ns/pid").st_ino
    folder = private_folder(("/dev/shm", "/tmp")) / f"pages-{pid_space}"
    folder.mkdir(exist_ok=True)
    return folder


class Page:
    """The rank holds a POSIX lock on the file. Forks do not inherit it, so it lasts as long as the rank."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, SIZE)
        self.words = memoryview(self._memory)[: 8 * WORDS].cast("q")

    @classmethod
    def create(cls, header: Header) -> "Page":
        draft = pages_folder() / os.urandom(8).hex()
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            # Written out, since a hole that a full file system cannot fill later means SIGBUS.
            if os.write(descriptor, bytes(SIZE)) < SIZE:
                raise OSError(f"{draft.parent} is full")
            os.lseek(descriptor, 0, os.SEEK_SET)
            os.lockf(descriptor, os.F_TLOCK, 1)
            page = cls(draft.with_suffix(SUFFIX), descriptor)
            page.words[PROGRESS_NS] = header.created_ns
            page.write(HEADER, header)
            draft.rename(page.path)
        except OSError:
            draft.unlink()
            os.close(descriptor)
            raise
        return page

    @classmethod
    def open(cls, path: Path) -> "Page | None":
        try:
            descriptor = os.open(path, os.O_RDWR)
        except OSError:
            return None
        if os.fstat(descriptor).st_size < SIZE:
            os.close(descriptor)
            return None
        return cls(path, descriptor)

    def close(self) -> None:
        self.words.release()
        self._memory.close()
        os.close(self.descriptor)

    def rank_is_alive(self) -> bool:
        try:
            os.lockf(self.descriptor, os.F_TEST, 1)
        except (BlockingIOError, PermissionError):
            return True
        return False

    @property
    def phase(self) -> str:
        return PHASES[self.words[PHASE]]

    def write(self, slot: Slot[T], value: T) -> bool:
        """Returns whether it fits."""
        body = msgspec.msgpack.encode(value)
        content = _PREFIX.pack(len(body), zlib.crc32(body)) + body
        if fits := len(content) <= _SLOT_BYTES:
            self._memory[slot.at : slot.at + len(content)] = content
        return fits

    def read(self, slot: Slot[T]) -> T | None:
        """None while it is empty or half written."""
        size, checksum = _PREFIX.unpack_from(self._memory, slot.at)
        body = self._memory[slot.at + _PREFIX.size : slot.at + _PREFIX.size + size]
        return msgspec.msgpack.decode(body, type=slot.kind) if size and zlib.crc32(body) == checksum else None

    def last_steps(self) -> list[BriefStep]:
        done = self.words[STEPS_DONE]
        places = (RING + index % KEPT_STEPS * 3 for index in range(max(done - KEPT_STEPS, 0), done))
        return [BriefStep(*self.words[at : at + 3].tolist()) for at in places]

    def dumps_end(self) -> int:
        return os.fstat(self.descriptor).st_size

    def dumps(self, start: int) -> str:
        """What faulthandler has appended from `start` on."""
        return os.pread(self.descriptor, 1 << 20, start).decode(errors="replace")
