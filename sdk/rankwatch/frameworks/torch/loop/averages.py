"""Sees how far a 16-bit copy of the trained model, such as a moving average, follows it."""

import weakref
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.loop import CopyMoved
from rankwatch.schema.records import Record
from rankwatch.session.recorder import Recorder
from rankwatch.tensors import read_later
from rankwatch.tensors.torch_tensors import unobserved
from rankwatch.tensors.watched import dtype_name

_STEPS = 20
_ELEMENTS = 1024
# A look goes through all live modules, so each waits this many times as long as the last.
_FIRST_LOOK, _BACKOFF = 8, 8
_SHORT_FLOATS = (torch.bfloat16, torch.float16)


class _Pair(NamedTuple):
    name: str
    attribute: str
    # The trained module and its copy, and the first elements of their parameters.
    owners: tuple["weakref.ref[nn.Module]", ...]
    starts: list[torch.Tensor]
    version: int
    steps_done: int


class Averages:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._source = torch_source(recorder)
        self._pair: _Pair | None = None
        self._training, self._next_look = 0, _FIRST_LOOK

    def after_step(self, step: int) -> None:
        recorder = self._recorder
        if recorder.training != self._training:
            self._training, self._next_look, self._pair = recorder.training, _FIRST_LOOK, None
        if recorder.steps_in_training >= self._next_look:
            self._next_look = recorder.steps_in_training * _BACKOFF
            with unobserved():
                self._pair = self._find()
        elif self._pair and recorder.steps_done - self._pair.steps_done >= _STEPS:
            pair, self._pair = self._pair, None
            with unobserved():
                self._compare(pair, step)

    def _find(self) -> _Pair | None:
        modules, places = self._source.live_modules(), self._source.places
        matrices = [place for place in places if _is_matrix(each := place.parameter()) and each.requires_grad]
        if not matrices:
            return None
        place, watched = matrices[len(matrices) // 2], {id(each.module()) for each in places}
        trained, owner = place.parameter(), place.module()
        assert trained is not None and owner is not None
        path = place.name.split(".")[:-1]
        copies = {
            id(module): copy
            for module in modules
            if type(module) is type(owner) and _is_matrix(copy := module._parameters.get(place.attribute))
            if copy.dtype in _SHORT_FLOATS and copy.shape == trained.shape and copy.grad is None
            if id(module) not in watched or not copy.requires_grad
        }
        # The copy may be kept without the model's outer modules, but a single name is too common.
        paths = [path[first:] for first in range(max(len(path) - 1, 1))]
        for module in (_at(root, each) for each in (paths if copies else ()) for root in modules):
            if module is not None and id(module) in copies:
                copy, owners = copies[id(module)], (weakref.ref(owner), weakref.ref(module))
                starts, now = [_start(trained), _start(copy)], self._recorder.steps_done
                return _Pair(place.name, place.attribute, owners, starts, copy._version, now)
        return None

    def _compare(self, pair: _Pair, step: int) -> None:
        now: list[Any] = [getattr(owner(), "_parameters", {}).get(pair.attribute) for owner in pair.owners]
        if not all(map(_is_matrix, now)):
            return
        ends = list(map(_start, now))
        if any(
            (end.shape, end.device) != (old.shape, old.device)
            for end, old in zip(ends, pair.starts, strict=True)
        ):
            return
        model, copy = (
            read_later((end != old).float().mean()) for end, old in zip(ends, pair.starts, strict=True)
        )
        steps, dtype = self._recorder.steps_done - pair.steps_done, dtype_name(now[1].dtype)
        is_written = now[1]._version - pair.version >= steps // 2

        def build() -> list[Record]:
            if not (is_written or copy.value()):
                return []
            shares = {"model_share": model.value(), "copy_share": copy.value()}
            return [CopyMoved(step=step, steps=steps, tensor=pair.name, dtype=dtype, **shares)]

        self._recorder.queue.put(Deferred(lambda: model.ready() and copy.ready(), build))


def _is_matrix(tensor: Any) -> TypeGuard[torch.Tensor]:
    return (
        type(tensor) is nn.Parameter
        and tensor.ndim > 1
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_meta or tensor.is_inference())
    )


def _at(module: nn.Module | None, path: list[str]) -> nn.Module | None:
    for name in path:
        module = vars(module).get("_modules", {}).get(name) if module is not None else None
    return module


def _start(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1)[:_ELEMENTS].clone()
