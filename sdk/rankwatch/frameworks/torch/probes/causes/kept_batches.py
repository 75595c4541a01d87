"""Saves the batches of steps that leap, for RANKWATCH_KEEP_BATCHES. A finding makes a file stay."""

import json
import os
import struct
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import torch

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
_MAX_FILES, _MAX_UNCLAIMED = 8, 4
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
        self._unclaimed: deque[str] = deque()
        self._claimed = 0
        # Each has one thread that writes it.
        self._held_bytes = self._released_bytes = 0

    def copy(self, found: Sequence[tuple[str, torch.Tensor]]) -> Copies:
        """From a device, the copies arrive before the step's loss does."""
        if self._claimed >= _MAX_FILES or capturing():
            return []
        plain = [
            (name, each)
            for name, each in found
            if type(each) is torch.Tensor and each.dtype in _FORMATS and each.layout is torch.strided
            if (each.is_cpu or each.is_cuda) and not each.is_nested
        ]
        if sum(each.nbytes for _, each in plain) > MAX_STEP_BYTES:
            self._recorder.coverage.skip("keeping some batches", f"they are over {MAX_STEP_BYTES >> 20} MiB")
            return []
        with unobserved():
            options = {"non_blocking": True, "copy": True, "memory_format": torch.contiguous_format}
            return [(name, each.detach().to("cpu", **options)) for name, each in plain]

    def hold(self, copies: Copies, step_bytes: int) -> int:
        """Their size, or 0 if there is no room for them beside the `step_bytes` that their step holds."""
        size = sum(each.nbytes for _, each in copies)
        if (
            step_bytes + size > MAX_STEP_BYTES
            or self._held_bytes - self._released_bytes + size > _MAX_HELD_BYTES
        ):
            self._recorder.coverage.skip("keeping some micro-batches", "they take too much memory")
            return 0
        self._held_bytes += size
        return size

    def release(self, size: int) -> None:
        self._released_bytes += size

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
            self._unclaimed.append(name)
            if len(self._unclaimed) > _MAX_UNCLAIMED:
                (folder / self._unclaimed.popleft()).unlink(missing_ok=True)
        except OSError as error:
            guard.warn_once(f"cannot keep a batch in {folder}: {error.strerror}")
            return None
        return f"{BATCHES_FOLDER}/{name}"

    def claim(self, findings: list[Finding]) -> None:
        named = {os.path.basename(file) for each in findings for file in each.evidence.get("batch_files", ())}
        for name in named.intersection(self._unclaimed):
            self._unclaimed.remove(name)
            self._claimed += 1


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
