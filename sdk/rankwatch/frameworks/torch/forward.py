"""Times the forward pass by wrapping `__call__` on the classes of the outermost modules.

Forward hooks would switch off fused paths and split compiled graphs, and stay on the model.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from rankwatch.frameworks.torch.discovery import innermost, unwrapped
from rankwatch.frameworks.torch.loop.journal import journal
from rankwatch.frameworks.torch.patching import observe_calls
from rankwatch.frameworks.torch.probes.causes.passes import passes
from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.frameworks.torch.trainings import Trainings
from rankwatch.schema.steps import BACKWARD, FORWARD
from rankwatch.session.session import Session
from rankwatch.tensors import capturing

_PART = "the forward span"


class ForwardTiming:
    def __init__(self, session: Session, source: TorchSource, trainings: Trainings) -> None:
        self._trainings = trainings
        self._session = session
        self._source = source
        self._journal = journal(session)
        self._passes = passes(session)
        self._end = functools.partial(session.end_phase, FORWARD)
        # By id: the module, and the user's model inside it, whose mode a wrapper need not share.
        self._entries: dict[int, tuple[weakref.ref[nn.Module], weakref.ref[nn.Module]]] = {}
        self._wrapped_classes: weakref.WeakSet[type] = weakref.WeakSet()
        source.on_refresh.append(self._find_entries)

    def _find_entries(self) -> None:
        entries = [entry for _, root in self._source.roots for entry in _entries(root)]
        self._entries = {id(each): (weakref.ref(each), weakref.ref(innermost(each))) for each in entries}
        for kind in {type(entry) for entry in entries}:
            if not any(base in self._wrapped_classes for base in kind.__mro__):
                self._wrapped_classes.add(kind)
                observe_calls(kind, _PART, self._on_call)

    def _on_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Callable[[Any], None] | None:
        session = self._session
        if (
            (entry := self._entries.get(id(module))) is None
            or id(entry[0]()) != id(module)
            or not session.is_open
        ):
            return None
        if session.in_phase(FORWARD) or session.in_phase(BACKWARD) or _is_recorded():
            return None
        loop = self._journal
        if not torch.is_grad_enabled():
            session.note_evaluation()
            return None if loop.evaluations.noted_at == session.steps_done else loop.evaluations.note(module)
        if session.step.plan.details:
            self._source.refresh()
        self._trainings.last_called = id(module), session.steps_done
        if session.wants_batches:
            session.note_batch("input", {**dict(enumerate(args)), **kwargs})
        if loop.window.is_open or getattr(entry[1](), "training", None) != loop.in_train_mode:
            loop.note_forward(module, (*args, *kwargs.values()))
        self._passes.note_input(args, kwargs)
        session.begin_phase(FORWARD)
        return self._end


def _entries(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that the user's loop may call: the root and what its wrappers hold."""
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        for child in module.children():
            yield from _entries(child)
        return
    yield module
    # What is inside a compiled module is traced, not called.
    if "_orig_mod" not in module._modules and (inner := unwrapped(module)) is not None:
        yield from _entries(inner)


def _is_recorded() -> bool:
    """Under a tracer, a graph capture or `torch.func`, what we did to a tensor would become part of it."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or capturing()
