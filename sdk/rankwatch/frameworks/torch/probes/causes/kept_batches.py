"""Saves the batches of steps that leap, for RANKWATCH_KEEP_BATCHES. A finding makes a file stay."""

import json
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import torch

from rankwatch.frameworks.torch.probes.causes.values import Held
from rankwatch.safety import guard
from rankwatch.safety.user_text import plain_name
from rankwatch.schema.causes import BATCHES_FOLDER
from rankwatch.schema.findings import Finding
from rankwatch.session.recorder import Recorder
from rankwatch.settings.core import DIR
from rankwatch.tensors import capturing
from rankwatch.tensors.torch_tensors import unobserved

MAX_STEP_BYTES = 128 << 20
# Of steps that wait for the export thread.
_MAX_HELD_BYTES = 512 << 20
_MAX_FILES = 8
# Of files that wait for a finding to name them.
_MAX_UNCLAIMED, _MAX_UNCLAIMED_BYTES = 16, 512 << 20
_FORMATS = {
    getattr(torch, name): code
    for name, code in zip(
        ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"],
        ["F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL"],
        strict=True,
    )
}

Copies = list[tuple[str, torch.Tensor]]


class KeptBatches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._runs = Path(recorder.settings[DIR]).expanduser().absolute()
        # Name -> size, the oldest first.
        self._unclaimed: dict[str, int] = {}
        self._of_step: Copies = []
        self._step_bytes = 0
        self._claimed = 0
        # Each has one thread that writes it.
        self._held_bytes = self._released_bytes = 0

    def copy(self, found: Sequence[tuple[str, Held]]) -> Copies:
        """From a device, the copies arrive before the step's loss does."""
        if self._claimed >= _MAX_FILES or capturing():
            return []
        plain = [
            (name, each)
            for name, held in found
            if (each := held()) is not None and type(each) is torch.Tensor
            if each.dtype in _FORMATS and each.layout is torch.strided
            if (each.is_cpu or each.is_cuda) and not each.is_nested
        ]
        if _size(plain) > MAX_STEP_BYTES:
            self._recorder.coverage.skip("keeping some batches", f"they are over {MAX_STEP_BYTES >> 20} MiB")
            return []
        with unobserved():
            options = {"non_blocking": True, "copy": True, "memory_format": torch.contiguous_format}
            return [(name, each.detach().to("cpu", **options)) for name, each in plain]

    def hold(self, micro_batch: int, copies: Copies) -> None:
        size = _size(copies)
        if (
            self._step_bytes + size > MAX_STEP_BYTES
            or self._held_bytes - self._released_bytes + size > _MAX_HELD_BYTES
        ):
            self._recorder.coverage.skip("keeping some micro-batches", "they take too much memory")
            return
        self._held_bytes += size
        self._step_bytes += size
        self._of_step += [(f"{micro_batch}.{name}", each) for name, each in copies]

    def end_step(self) -> Copies:
        copies, self._of_step, self._step_bytes = self._of_step, [], 0
        return copies

    def release(self, copies: Copies) -> None:
        self._released_bytes += _size(copies)

    def save(self, training: int, step: int, copies: Copies) -> str | None:
        """On the export thread. Returns the file's path in the run folder."""
        identity = self._recorder.identity
        if identity is None or not copies or self._claimed >= _MAX_FILES:
            return None
        source = identity.source
        name = f"attempt{source.attempt}-training{training}-step{step}-rank{source.rank or 0}.safetensors"
        folder = self._runs / identity.run / BATCHES_FOLDER
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write(folder / name, copies)
            waiting = self._unclaimed
            waiting[name] = _size(copies)
            while len(waiting) > _MAX_UNCLAIMED or sum(waiting.values()) > _MAX_UNCLAIMED_BYTES:
                del waiting[oldest := next(iter(waiting))]
                (folder / oldest).unlink(missing_ok=True)
        except OSError as error:
            guard.warn_once(f"cannot keep a batch in {folder}: {error.strerror}")
            return None
        return f"{BATCHES_FOLDER}/{name}"

    def claim(self, findings: list[Finding]) -> None:
        named = {os.path.basename(file) for each in findings for file in each.evidence.get("batch_files", ())}
        for name in named.intersection(self._unclaimed):
            del self._unclaimed[name]
            self._claimed += 1


def _size(copies: Copies) -> int:
    return sum(each.nbytes for _, each in copies)


def _write(path: Path, copies: Copies) -> None:
    """As safetensors, by hand: this thread may import nothing, and the job need not have the library."""
    header, at = {}, 0
    # The widest first, so that each is aligned.
    ordered = sorted(
        {plain_name(name): each for name, each in copies}.items(), key=lambda item: -item[1].itemsize
    )
    for name, each in ordered:
        header[name] = {
            "dtype": _FORMATS[each.dtype],
            "shape": list(each.shape),
            "data_offsets": [at, at + each.nbytes],
        }
        at += each.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, each in ordered:
            if each.numel():
                file.write(each.reshape(-1).view(torch.uint8).numpy().data)
