"""Notes what goes into and comes out of each of a model's repeated blocks, in every forward pass.

On the CPU a note is a weak reference to a tensor that autograd keeps anyway, and nothing is read while the
loss is finite. A device's loss is not known in time, so there a note is one number that the device computes.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.module_calls import is_compiled, module_calls
from rankwatch.frameworks.torch.patching import observe_calls
from rankwatch.frameworks.torch.probes.causes.values import Held, alive
from rankwatch.frameworks.torch.probes.layers.chunks import find_layers
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.steps import FORWARD
from rankwatch.session.recorder import Recorder
from rankwatch.tensors import capturing, measure
from rankwatch.tensors.torch_tensors import unobserved

_MAX_NOTES = 1024
# Below this width, reading all of a block's output on a device would cost over 0.3% of the block's time.
_WIDE = 2048


class Note(NamedTuple):
    block: str
    is_output: bool
    tensor: Held
    # Whether it was finite, or a number on its device that is finite if it was. None: ask the tensor.
    flag: Any

    def is_finite(self) -> bool | None:
        """None where that is not known on the host."""
        flag = self.flag
        if flag is None and (tensor := alive(self.tensor)) is not None:
            flag = flag_of(tensor)
        return flag if isinstance(flag, bool) else None


class Blocks:
    def __init__(self, recorder: Recorder, part: str) -> None:
        self.is_stale = True
        self.names: list[str] = []
        self._recorder, self._part = recorder, part
        self._source = torch_source(recorder)
        self._source.on_refresh.append(self._forget)
        self._blocks: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}
        self._wrapped: weakref.WeakSet[type] = weakref.WeakSet()
        self._notes: deque[Note] = deque(maxlen=_MAX_NOTES)
        self._running = ""
        # Until a pass has shown that autograd keeps every noted tensor.
        self._flags_on_host = True

    def _forget(self) -> None:
        self.is_stale = True

    def find(self) -> None:
        """Once the model has run eagerly: the classes inside a compiled one are left alone."""
        self.is_stale = False
        calls = module_calls(self._recorder)
        self._blocks, self.names = {}, []
        for _, root in self._source.roots:
            eager = set(map(id, _called_eagerly(root)))
            for block in find_layers(root, {}, ()):
                name = calls.name_of(block) or calls.name_of(innermost(block))
                # A single layer of torch's own is no block, and its class is used all over the model.
                if name and innermost(block)._modules:
                    self.names.append(name)
                    if id(block) in eager:
                        self._blocks[id(block)] = name, weakref.ref(block)
                        self._wrap(type(block))

    def _wrap(self, kind: type) -> None:
        if not any(base in self._wrapped for base in kind.__mro__):
            self._wrapped.add(kind)
            observe_calls(kind, self._part, self._on_call)

    def _on_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Callable[[Any], None] | None:
        known = self._blocks.get(id(module))
        if known is None or known[1]() is not module or not self._recorder.in_phase(FORWARD):
            return None
        self._running, notes = known[0], self._notes
        given = args[0] if args else next(iter(kwargs.values()), None)
        if not (notes and notes[-1].tensor() is given):
            self._note(given, False)
        return self._note

    def _note(self, value: Any, is_output: bool = True) -> None:
        if type(value) in (tuple, list) and value:
            value = value[0]
        if isinstance(value, torch.Tensor):
            flag = flag_of(value) if self._flags_on_host or not value.is_cpu else None
            self._notes.append(Note(self._running, is_output, weakref.ref(value), flag))

    def take(self, review: bool) -> list[Note]:
        """As backward begins: the notes since the last one."""
        notes = list(self._notes)
        self._notes.clear()
        if review and notes:
            self._flags_on_host = any(note.tensor() is None for note in notes)
        return notes


def flag_of(tensor: torch.Tensor) -> Any:
    """A bool for a tensor on the host, or else a number on its device. None if it cannot be read."""
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return None
    if tensor.is_cpu:
        measurement = measure([tensor])
        return None if measurement.skipped else measurement.first_norm()[1]
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) is not torch.Tensor or not tensor.is_cuda or tensor.is_nested or capturing():
        return None
    if tensor.layout is not torch.strided or not tensor.is_floating_point() or tensor.element_size() < 2:
        return None
    with unobserved():
        if not tensor.numel():
            return None
        # A product spreads a NaN over all features of its token.
        part = tensor[..., 0] if tensor.dim() == 3 and tensor.shape[-1] < _WIDE else tensor
        return torch.linalg.vector_norm(part, math.inf)


def _called_eagerly(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    if not is_compiled(module):
        for child in module.children():
            yield from _called_eagerly(child)
