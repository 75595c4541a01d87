"""Reads a few parameters of each optimizer, and their gradients, without waiting for a device."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from rankwatch.frameworks.torch.layout import local
from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.schema.loop import Sample, Samples
from rankwatch.tensors import Measurement, measure
from rankwatch.tensors.torch_tensors import unobserved

_PARAMETERS = 4
_MOST_ELEMENTS = 16_384
# Past this many, there is one for each parameter, which steps inside backward.
_MOST_OPTIMIZERS = 8


class Reading(NamedTuple):
    # The optimizer's number, and how many weights and then gradients of its are in the measurement.
    counts: list[tuple[int, int, int]]
    measurement: Measurement

    def samples(self) -> Samples:
        rows, at, found = self.measurement.stats(), 0, {}
        prints, norms = rows["fingerprint"], rows["norm"].tolist()
        for number, weights, gradients in self.counts:
            middle, end = at + weights, at + weights + gradients
            if self.measurement.skipped.keys().isdisjoint(range(at, end)):
                found[number] = Sample(
                    digest(prints[at:middle]), digest(prints[middle:end]), math.hypot(*norms[middle:end])
                )
            at = end
        return found


class _Chosen(NamedTuple):
    optimizer: "weakref.ref[torch.optim.Optimizer]"
    # (group, index): a parameter is looked up on each use, as a `Place` is.
    positions: list[tuple[int, int]]


class Sampler:
    def __init__(self, source: TorchSource) -> None:
        # Number -> the optimizer's class and a parameter's name.
        self.labels: dict[int, tuple[str, str]] = {}
        self._source = source
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()
        self._chosen: dict[int, _Chosen] | None = None
        source.on_refresh.append(self.choose_again)

    def number(self, optimizer: Any) -> int:
        if optimizer not in self._numbers:
            self._numbers[optimizer] = next(self._count)
        return self._numbers[optimizer]

    def choose_again(self) -> None:
        self._chosen = None

    def read(self, only: int | None = None) -> Reading:
        chosen = self._choose() if self._chosen is None else self._chosen
        counts, tensors = [], []
        with unobserved():
            for number, (ref, positions) in chosen.items():
                if only not in (None, number) or (optimizer := ref()) is None:
                    continue
                try:
                    weights = [optimizer.param_groups[group]["params"][at] for group, at in positions]
                except IndexError:
                    continue
                gradients = [each.grad for each in weights if each.grad is not None]
                counts.append((number, len(weights), len(gradients)))
                tensors += weights + gradients
            return Reading(counts, measure(list(map(start_of, tensors))))

    def _choose(self) -> dict[int, _Chosen]:
        source, chosen, self.labels = self._source, {}, {}
        optimizers = list(source.optimizers.values())
        # Such frameworks move gradients out of `.grad` between passes. FSDP2 leaves its DTensors' alone.
        gathers = any(layout.gathers_weights for layout in source.layouts)
        names = {id(place.parameter()): place.name for place in source.places}
        for optimizer in () if source.has_managed or len(optimizers) > _MOST_OPTIMIZERS else optimizers:
            trainable = [
                (group, at, each)
                for group, held in enumerate(optimizer.param_groups)
                for at, each in enumerate(held["params"])
                if each.requires_grad and each.is_leaf and not (gathers and local(each) is each)
                if not torch.nn.parameter.is_lazy(each)
            ]
            if trainable:
                last, number = len(trainable) - 1, self.number(optimizer)
                spread = sorted({last * part // (_PARAMETERS - 1) for part in range(_PARAMETERS)})
                chosen[number] = _Chosen(weakref.ref(optimizer), [trainable[at][:2] for at in spread])
                self.labels[number] = type(optimizer).__name__, names.get(id(trainable[0][2]), "")
        self._chosen = chosen
        return chosen


def start_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, or the first rows of a large one."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout is not torch.strided or (elements := tensor.numel()) <= _MOST_ELEMENTS:
        return tensor
    return tensor.detach()[: max(_MOST_ELEMENTS * len(tensor) // elements, 1)]


def digest(fingerprints: Any) -> int:
    return xxhash.xxh3_64_intdigest(fingerprints.tobytes()) >> 1


def digests_of(measurement: Measurement, labels: Sequence[Any]) -> list[tuple[int, Any]]:
    """(digest, label) of each tensor that could be read."""
    prints = measurement.stats()["fingerprint"]
    return [
        (digest(prints[row]), label) for row, label in enumerate(labels) if row not in measurement.skipped
    ]
