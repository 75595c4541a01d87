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
_MOST_ELEMENTS = 2048
# Past this many, there is one for each parameter, which steps inside backward.
_MOST_OPTIMIZERS = 8
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
NOTHING = Measurement(bytearray(), [], {})

# A parameter, and its gradient's id and count of writes. `swap_tensors` refuses one with weak references.
Mark = tuple[torch.Tensor, int, int]


class Reading(NamedTuple):
    # The optimizer's number, how many weights of its are in the measurement, and whose gradients follow.
    counts: list[tuple[int, int, list[int]]]
    measurement: Measurement
    has_gradients: bool

    def samples(self) -> Samples:
        rows, at, found = self.measurement.stats(), 0, {}
        prints, norms = rows["fingerprint"], rows["norm"].tolist()
        for number, weights, owners in self.counts:
            middle, end = at + weights, at + weights + len(owners)
            if self.measurement.skipped.keys().isdisjoint(range(at, end)):
                found[number] = Sample(
                    digest(prints[at:middle]),
                    digest(prints[middle:end]),
                    math.hypot(*norms[middle:end]),
                    {owner: digest(prints[row]) for row, owner in enumerate(owners, middle) if norms[row]},
                )
            at = end
        return found


class _Chosen(NamedTuple):
    optimizer: "weakref.ref[torch.optim.Optimizer]"
    # (group, index, whether it is read whole): a parameter is looked up on each use, as a `Place` is.
    positions: list[tuple[int, int, bool]]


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

    def read(
        self, only: int | None = None, with_weights: bool = True, marks: list[Mark] | None = None
    ) -> Reading:
        """Fills `marks`. Written out in loops, as it runs just after backward has emptied the caches."""
        counts, tensors, has_gradients = [], [], False
        with unobserved():
            for number, (ref, positions) in (
                self._choose() if self._chosen is None else self._chosen
            ).items():
                if only not in (None, number) or (optimizer := ref()) is None:
                    continue
                groups, weights, gradients, owners = optimizer.param_groups, [], [], []
                for group, at, is_small in positions:
                    try:
                        weight = groups[group]["params"][at]
                    except IndexError:
                        continue
                    if with_weights:
                        weights.append(weight if is_small else start_of(weight))
                    if (gradient := weight.grad) is not None:
                        gradients.append(gradient if is_small else start_of(gradient))
                        owners.append(id(weight))
                        has_gradients = True
                        if marks is not None and not gradient.is_inference():
                            marks.append((weight, id(gradient), gradient._version))
                counts.append((number, len(weights), owners))
                tensors += weights + gradients
            return Reading(counts, measure(tensors) if tensors else NOTHING, has_gradients)

    def _choose(self) -> dict[int, _Chosen]:
        source, chosen, self.labels = self._source, {}, {}
        optimizers = list(source.optimizers.values())
        # Such frameworks move gradients out of `.grad` between passes. FSDP2 leaves its DTensors' alone.
        gathers = any(layout.gathers_weights for layout in source.layouts)
        names = {id(place.parameter()): place.name for place in source.places}
        optimizers = [] if source.has_managed or len(optimizers) > _MOST_OPTIMIZERS else optimizers
        shared = _held_twice(optimizers) if len(optimizers) > 1 else None
        for optimizer in optimizers:
            trainable = [
                (group, at, each)
                for group, held in enumerate(optimizer.param_groups)
                for at, each in enumerate(held["params"])
                if each.requires_grad and each.is_leaf and not (gathers and local(each) is each)
                if not torch.nn.parameter.is_lazy(each)
            ]
            if trainable:
                last, number = len(trainable) - 1, self.number(optimizer)
                spread = {last * part // (_PARAMETERS - 1) for part in range(_PARAMETERS)}
                spread |= {at for at, (_, _, each) in enumerate(trainable) if id(each) == shared}
                sample = (trainable[at] for at in sorted(spread))
                positions = [(group, at, each.numel() <= _MOST_ELEMENTS) for group, at, each in sample]
                chosen[number] = _Chosen(weakref.ref(optimizer), positions)
                self.labels[number] = type(optimizer).__name__, names.get(id(trainable[0][2]), "")
        self._chosen = chosen
        return chosen


def _held_twice(optimizers: list[Any]) -> int | None:
    """The id of a trainable parameter that two of them hold."""
    seen: set[int] = set()
    for optimizer in optimizers:
        own = [id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        if (shared := next(filter(seen.__contains__, own), None)) is not None:
            return shared
        seen.update(own)
    return None


def are_outdated(marks: list[Mark]) -> bool:
    """Whether a gradient was replaced or written to. torch counts no write through `.data`."""
    with torch._C.DisableTorchFunction():
        for weight, identity, version in marks:
            if (gradient := weight.grad) is None or id(gradient) != identity or gradient._version != version:
                return True
    return False


def start_of(tensor: Any, most: int = _MOST_ELEMENTS) -> Any:
    """This rank's part, or the first rows of a large one. Call it `unobserved`."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if (elements := math.prod(shape := tensor.shape)) <= most:
        return tensor
    # A sparse tensor has no slices, and a subclass that dispatches for itself may have none.
    if isinstance(tensor, torch.Tensor) and (
        tensor.layout is not torch.strided or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH
    ):
        return tensor
    return tensor[: most * shape[0] // elements or 1]


def digest(fingerprints: Any) -> int:
    return xxhash.xxh3_64_intdigest(fingerprints.tobytes()) >> 1


def digests_of(measurement: Measurement, labels: Sequence[Any]) -> list[tuple[int, Any]]:
    """(digest, label) of each tensor that could be read."""
    prints = measurement.stats()["fingerprint"]
    return [
        (digest(prints[row]), label) for row, label in enumerate(labels) if row not in measurement.skipped
    ]
