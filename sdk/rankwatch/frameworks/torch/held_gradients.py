"""Reads gradients before their reduction, many at a time where they are known to stay as they are."""

import time
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from rankwatch.frameworks.torch.gradient_hooks import register_first
from rankwatch.frameworks.torch.layout import Accumulator, local
from rankwatch.safety.guard import guarded
from rankwatch.schema.steps import DETAILS
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.recorder import Recorder
from rankwatch.session.tables import Readings
from rankwatch.tensors import measure
from rankwatch.tensors.torch_tensors import unobserved
from rankwatch.tensors.watched import dtype_name

# FSDP would free them by now, so this much is added to the job's memory.
_HELD_BYTES = 64 << 20


class _Held(NamedTuple):
    name: str
    gradient: torch.Tensor
    version: int


class HeldGradients:
    """On a GPU a reading costs launches, a copy and events, whatever its size. Hooks last for one pass."""

    def __init__(self, recorder: Recorder, part: str) -> None:
        self._recorder = recorder
        self._note, self._read_held = guarded(part)(self._note_now), guarded(part)(self._read_held_now)
        self._handles: list[RemovableHandle] = []
        self._readings: list[Readings] = []
        self._held: list[_Held] = []
        self._held_bytes = 0
        self._stream: Any = None
        self._awaits_end = False

    def on_accumulation(self, accumulator: Accumulator, is_reduced_in_a_copy: bool) -> None:
        """Read the sum of the step's backward passes so far."""
        hook = unserializable_hook(lambda leaf: self._note(accumulator, leaf.grad, is_reduced_in_a_copy))
        self._handles.append(register_first(accumulator.leaf, hook))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        # Any are left only by a pass that raised.
        self._handles, self._held, self._held_bytes, self._awaits_end = [], [], 0, False

    def take(self) -> list[Readings]:
        readings, self._readings = self._readings, []
        return readings

    def _note_now(self, accumulator: Accumulator, whole: Any, is_reduced_in_a_copy: bool) -> None:
        if whole is None:
            return
        began = time.perf_counter()
        gradient = accumulator.fragment.of(whole) if accumulator.fragment else local(whole)
        if is_reduced_in_a_copy and gradient.is_cuda and not gradient.is_sparse:
            self._hold(accumulator.name, gradient)
        else:
            self._read([accumulator.name], [gradient])
        self._recorder.spend(DETAILS, time.perf_counter() - began)

    def _hold(self, name: str, gradient: torch.Tensor) -> None:
        stream = torch.cuda.current_stream(gradient.device)
        if stream != self._stream:
            self._read_held_now()
        with unobserved():
            self._held.append(_Held(name, gradient.detach(), gradient._version))
        self._stream, self._held_bytes = stream, self._held_bytes + gradient.nbytes
        if not self._awaits_end:
            # Ahead of DDP's own callback, which writes the averages back.
            self._awaits_end = True
            torch.autograd.Variable._execution_engine.queue_callback(self._at_end)
        if self._held_bytes > _HELD_BYTES:
            self._read_held_now()

    def _at_end(self) -> None:
        began, self._awaits_end = time.perf_counter(), False
        self._read_held()
        self._recorder.spend(DETAILS, time.perf_counter() - began)

    def _read_held_now(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        # A user's hook may have written to some, as an optimizer inside backward does.
        intact = [each for each in held if each.gradient._version == each.version]
        if len(intact) < len(held):
            self._recorder.coverage.skip("some gradients before reduction", "a hook changed them first")
        if intact:
            current = torch.cuda.current_stream(self._stream.device)
            with torch.cuda.stream(self._stream):
                self._read([each.name for each in intact], [each.gradient for each in intact])
            if current != self._stream:
                current.wait_stream(self._stream)

    def _read(self, names: list[str], gradients: list[torch.Tensor]) -> None:
        infos = [
            TensorInfo(name, dtype_name(each.dtype), ()) for name, each in zip(names, gradients, strict=True)
        ]
        self._readings.append(Readings(infos, measure(gradients)))
