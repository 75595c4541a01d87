"""Follows saves and loads. An adapter calls `saves(session).begin_save(path)` and ends what it returns."""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import psutil

from rankwatch.export.queue import Deferred
from rankwatch.probes.save_notes import content_keys
from rankwatch.safety.scrub import scrub_text
from rankwatch.safety.user_text import packable
from rankwatch.schema.checkpoints import (
    BLOCKING_ATTRIBUTE,
    LOAD,
    LOAD_SPAN,
    PATH_ATTRIBUTE,
    SAVE,
    SAVE_SPAN,
    FileStamp,
    HeldFingerprints,
    HeldTensor,
    LoadEnded,
    SaveBegan,
    SaveEnded,
)
from rankwatch.schema.records import Record
from rankwatch.session.probe import Probe
from rankwatch.settings.checkpoints import VERIFY
from rankwatch.tensors import measure

if TYPE_CHECKING:
    from rankwatch.session.recorder import Recorder
    from rankwatch.session.session import Session

_TENSORS_PER_RECORD = 2048
_MAX_FILES_NAMED = 1024
# Saves whose end an adapter never reports must not pile up.
_MAX_OPEN = 64
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "cifs", "smb", "panfs", "fuse.")

# (name, where it starts in the whole tensor, tensor). The origin of a whole tensor is empty.
Shard = tuple[str, tuple[int, ...], Any]


class Transfer:
    """One save or load by this rank, or a part of one: a file that is written inside it."""

    def __init__(
        self, saves: "Saves", operation: str, path: str, step: int | None, outer: "Transfer | None"
    ) -> None:
        self._saves = saves
        self._session = session = saves.session
        self.operation = operation
        self.path = path
        self.step = session.step.number if step is None else int(step)
        self.start_ns = time.time_ns()
        self.whole: Transfer = outer or self
        self.number: int = outer.number if outer else next(saves.numbers)
        self.began: SaveBegan | None = None
        self.into_model = False
        self.blocked_s: float | None = None
        # For the fields of `SaveEnded`.
        self.replaces = False
        self.non_finite_weight: str | None = None
        self.lacks: list[str] = []
        # Called with the content keys of a save that has succeeded.
        self.on_written: Callable[[list[str]], None] | None = None
        self._steps_done_at_start = session.steps_done
        # Of a whole: itself and its parts until each ends, the files written, and who fingerprinted each.
        self._unfinished: set[Transfer] = set()
        self._files: list[str] = []
        self._fingerprinted_by: dict[str, int] = {}
        self._error: str | None = None
        self.whole._unfinished.add(self)
        self._blocks = outer is None and saves.on_training_thread
        self._holds_phase = self._blocks and session.exporter is not None and not session.in_phase(operation)
        if self._holds_phase:
            session.begin_phase(operation)

    @property
    def file(self) -> str:
        """Its path relative to the whole."""
        return _text(self.path[len(self.whole.path) + 1 :])

    @property
    def wants_fingerprints(self) -> bool:
        """False in the thread that writes a state which was fingerprinted when its save was requested."""
        thread = threading.get_ident()
        return (
            self._session.settings[VERIFY] == "full"
            and self.whole._fingerprinted_by.get(self.file, thread) == thread
        )

    def fingerprint(self, tensors: Mapping[str, Any]) -> None:
        """Tensors or arrays, under the names that they have in the file."""
        self.fingerprint_shards([(name, (), tensor) for name, tensor in tensors.items()])

    def fingerprint_shards(self, shards: Sequence[Shard], writer: int | None = None) -> None:
        if not shards or not self.wants_fingerprints:
            return
        file, number = self.file, self.number
        self.whole._fingerprinted_by[file] = threading.get_ident()
        held = [
            HeldTensor(
                file,
                packable(name),
                str(tensor.dtype).removeprefix("torch."),
                tuple(tensor.shape),
                origin,
                writer,
            )
            for name, origin, tensor in shards
        ]
        measurement = measure([tensor for _, _, tensor in shards])

        def build() -> list[Record]:
            rows = [row for row in range(len(held)) if row not in measurement.skipped]
            fingerprints = measurement.stats()["fingerprint"]
            parts = (rows[at : at + _TENSORS_PER_RECORD] for at in range(0, len(rows), _TENSORS_PER_RECORD))
            return [
                HeldFingerprints(
                    number=number,
                    tensors=[held[row] for row in part],
                    packed_fingerprints=fingerprints[part].tobytes(),
                )
                for part in parts
            ]

        self._session.queue.put(Deferred(measurement.ready, build, size_bytes=len(held) * 128))

    def claim_file(self) -> None:
        """This rank itself writes the file at `path`."""
        if len(self.whole._files) < _MAX_FILES_NAMED:
            self.whole._files.append(self.file)

    def unblock(self) -> None:
        """Training goes on, while the write does too."""
        if self.blocked_s is None:
            self.blocked_s = (time.time_ns() - self.start_ns) / 1e9 if self._blocks else 0.0
            if self._holds_phase:
                self._session.end_phase(self.operation)

    def end(self, outcome: Any = None) -> None:
        """From any thread. An exception as the outcome makes it a failure."""
        whole = self.whole
        if self not in whole._unfinished:
            return
        self.unblock()
        # A part's error may be caught and the write tried again, unless the whole has returned already.
        if isinstance(outcome, BaseException) and (self is whole or whole not in whole._unfinished):
            whole._error = _text(" ".join(f"{type(outcome).__name__}: {outcome}".split())[:300])
        whole._unfinished.discard(self)
        if not whole._unfinished and self._saves.open.pop(whole.number, None) is not None:
            whole._report()

    def _report(self) -> None:
        session = self._session
        session.emit(self._record())
        if not self.into_model:
            attributes = {PATH_ATTRIBUTE: self.path, BLOCKING_ATTRIBUTE: self.blocked_s}
            span = SAVE_SPAN if self.operation == SAVE else LOAD_SPAN
            session.record_span(span, self.start_ns, self.step, attributes, self._error)
            session.coverage.count(f"checkpoint {self.operation}s")
        self._saves.flush()

    def _record(self) -> Record:
        end_ns, stamp = time.time_ns(), _stamp(self.path, self._files)
        if self.began is None:
            if self._saves.on_load and not self._error and not self.into_model:
                self._saves.on_load(self)
            return LoadEnded(
                number=self.number,
                path=_text(self.path),
                step=self.step,
                start_ns=self.start_ns,
                end_ns=end_ns,
                error=self._error,
                stamp=stamp,
                into_model=self.into_model,
            )
        # Of a collective save, the first rank speaks for all.
        speaks = self.began.holds_weights and not (
            self.began.collective and self._session.rank.placement.rank
        )
        content = content_keys(self.path) if speaks and not self._error else []
        if content and self.on_written:
            self.on_written(content)
        return SaveEnded(
            began=self.began,
            end_ns=end_ns,
            end_step=self.step + self._session.steps_done - self._steps_done_at_start,
            error=self._error,
            stamp=stamp,
            files=self._files,
            shared_storage=_is_shared(os.path.dirname(self.path)),
            content=content,
            replaces=self.replaces,
            non_finite_weight=self.non_finite_weight,
            lacks=self.lacks,
        )


class Saves(Probe):
    """The saves and loads that are under way in this process. Adapters drive the session through it."""

    name = "save"

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self.session = session
        self.numbers = itertools.count()
        self.open: dict[int, Transfer] = {}
        # For a framework that follows resumes. The first returns the save's `on_written`.
        self.on_save: Callable[[Transfer], Callable[[list[str]], None] | None] | None = None
        self.on_load: Callable[[Transfer], None] | None = None
        self._training_thread = threading.main_thread().ident
        _by_session[session] = self

    def start(self) -> None:
        self._training_thread = threading.get_ident()

    @property
    def on_training_thread(self) -> bool:
        return threading.get_ident() == self._training_thread

    @property
    def load_under_way(self) -> str | None:
        return next((each.path for each in list(self.open.values()) if each.operation == LOAD), None)

    def begin_save(
        self, path: Any, step: int | None = None, *, collective: bool = True, holds_weights: bool = True
    ) -> Transfer:
        """`path` is one checkpoint, from now until `end`. What is saved at or below it is a part of it."""
        path = _absolute(path)
        if outer := self._enclosing(SAVE, path):
            return Transfer(self, SAVE, path, step, outer)
        self.session.start()
        self.session.before_save()
        if holds_weights:
            # A check of the weights that were saved can vouch for the save, and costs little beside it.
            self.session.check_this_step()
        save = self._open(SAVE, path, step)
        save.began = SaveBegan(
            number=save.number,
            path=_text(path),
            step=save.step,
            start_ns=save.start_ns,
            collective=collective,
            holds_weights=holds_weights,
        )
        if holds_weights:
            save.replaces = os.path.isfile(path) or any(names for _, _, names in os.walk(path))
            save.on_written = self.on_save(save) if self.on_save else None
        self.session.emit(save.began)
        self.flush()
        return save

    def begin_load(self, path: Any) -> Transfer:
        """A load does not make the process a rank; it is reported once training does."""
        path = _absolute(path)
        outer = self._enclosing(LOAD, path)
        return Transfer(self, LOAD, path, None, outer) if outer else self._open(LOAD, path, None)

    def flush(self) -> None:
        """The agent races against the job's next rename or deletion."""
        self.session.flush_soon()

    def _open(self, operation: str, path: str, step: int | None) -> Transfer:
        transfer = Transfer(self, operation, path, step, None)
        self.open[transfer.number] = transfer
        if len(self.open) > _MAX_OPEN:
            self.open.pop(min(list(self.open)), None)
        return transfer

    def _enclosing(self, operation: str, path: str) -> Transfer | None:
        for transfer in reversed(list(self.open.values())):
            if transfer.operation != operation or (transfer.began and not transfer.began.collective):
                continue
            # The training thread can ask for the next save to a path while the last is still being written.
            asked_again = transfer.blocked_s is not None and self.on_training_thread
            if path.startswith(transfer.path + os.sep) or (path == transfer.path and not asked_again):
                return transfer
        return None


_by_session: dict["Recorder", Saves] = {}


def saves(recorder: "Recorder") -> Saves:
    return _by_session[recorder]


def _absolute(path: Any) -> str:
    text = os.fsdecode(path).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.abspath(text)


def _text(text: str) -> str:
    return packable(scrub_text(text))


def _stamp(path: str, own_files: list[str]) -> FileStamp | None:
    """Of one file of the checkpoint: this rank's own if it has one, since that one is finished."""
    with contextlib.suppress(OSError, ValueError):
        found = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in sorted(names))
        name = own_files[0] if own_files else next(found, path)[len(path) + 1 :]
        status = os.stat(os.path.join(path, name) if name else path)
        return FileStamp(_text(name), status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def _is_shared(folder: str) -> bool:
    if "://" in folder:
        return True
    inside = os.path.join(os.path.realpath(folder), "")
    kind = next((kind for mount, kind in _mounts() if inside.startswith(mount)), "")
    return any(name in kind for name in _NETWORK_FILE_SYSTEMS)


@functools.cache
def _mounts() -> list[tuple[str, str]]:
    """(folder, file system), the deepest first."""
    mounts = [(os.path.join(each.mountpoint, ""), each.fstype) for each in psutil.disk_partitions(all=True)]
    return sorted(mounts, key=lambda mount: -len(mount[0]))
