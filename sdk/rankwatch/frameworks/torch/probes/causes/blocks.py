"""Notes what goes into and comes out of each of a model's repeated blocks, in every forward pass.

On the CPU a note is a weak reference to a tensor that autograd keeps anyway, and nothing is read while the
loss is finite. A device's loss is not known in time, so there a note is one number that the device computes.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.module_calls import is_compiled, module_calls
from rankwatch.frameworks.torch.patching import observe_results
from rankwatch.frameworks.torch.probes.causes.values import PART, Held, alive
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
    def __init__(self, recorder: Recorder) -> None:
        self.is_stale = True
        self.names: list[str] = []
        # Since the last backward pass. Each has the fields of a `Note`, which would take a call to make.
        self.notes: deque[tuple[str, bool, Held, Any]] = deque(maxlen=_MAX_NOTES)
        self._recorder = recorder
        self._source = torch_source(recorder)
        self._source.on_refresh.append(self._forget)
        self._blocks: dict[int, tuple[str, weakref.ref[nn.Module]]] = {}
        self._wrapped: weakref.WeakSet[type] = weakref.WeakSet()
        # The inputs and outputs on the host that autograd has been seen to keep.
        self._outliving: set[tuple[Any, ...]] = set()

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
            observe_results(kind, PART, self._on_return)

    def _on_return(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        known = self._blocks.get(id(module))
        if known is None or known[1]() is not module or not self._recorder.in_phase(FORWARD):
            return
        name, notes = known[0], self.notes
        given = args[0] if args else next(iter(kwargs.values()), None)
        for is_output, value in ((False, given), (True, output)):
            tensor = value[0] if type(value) in (tuple, list) and value else value
            if isinstance(tensor, torch.Tensor) and (is_output or not notes or notes[-1][2]() is not tensor):
                flag = None if (name, is_output) in self._outliving else flag_of(tensor)
                notes.append((name, is_output, weakref.ref(tensor), flag))

    def noted(self) -> list[Note]:
        return [Note(*fields) for fields in self.notes]

    def review(self) -> None:
        """As a backward pass begins."""
        if notes := self.noted():
            lost = {note[:2] for note in notes if (tensor := note.tensor()) is None or not tensor.is_cpu}
            self._outliving = {note[:2] for note in notes} - lost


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
