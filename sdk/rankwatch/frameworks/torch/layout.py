"""How a model's parameters are spread over ranks. Each way of sharding is a subclass of `Layout`."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from rankwatch.schema.records import Axis
from rankwatch.schema.tensors import Replicas, TensorInfo
from rankwatch.tensors.watched import MASTER, Optimized, Watched, dtype_name, shared_shape

DISCOVERY = "model discovery"


class TorchOptimized(Optimized):
    def local(self, tensor: Any) -> Any:
        return getattr(tensor, "_local_tensor", tensor)


class Spread(NamedTuple):
    """Which part of a parameter this rank holds, and who holds the same. The last fields of `TensorInfo`."""

    replicas: Replicas | None = None
    shard: bool = False
    offset: int | None = None


WHOLE = Spread()


class Place(NamedTuple):
    """Where a parameter lives. It is looked up on each use: `torch.utils.swap_tensors` refuses a tensor
    that has a weak reference, and a strong one would keep it alive."""

    name: str
    module: "weakref.ref[nn.Module]"
    attribute: str
    layout: "Layout"
    # Which of the outermost modules it is in.
    model: int
    spread: Spread = WHOLE

    def parameter(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else self.layout.parameter(module, self.attribute)


class Holder(NamedTuple):
    """The optimizer that updates a tensor."""

    optimizer: Any
    group: Mapping[str, Any]


class Fragment(NamedTuple):
    """A run of one parameter's elements in a flat tensor that holds those of many."""

    start: int
    length: int
    # The flat index, in the parameter, of the first of them. None where it is not one run of the user's.
    offset: int | None

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach()[self.start : self.start + self.length]

    def watched(self, name: str, flat: torch.Tensor, replicas: Replicas | None = None) -> Watched:
        return describe(name, self.of(flat), Spread(replicas, True, self.offset))

    def optimized(self, name: str, flat: torch.Tensor, holder: Holder, is_master: bool) -> Optimized:
        """`is_master`: `flat` is the optimizer's own copy of the weights."""
        state = {
            key: self.of(value) if getattr(value, "ndim", 0) else value
            for key, value in holder.optimizer.state.get(flat, {}).items()
            # Quantised or factored state cannot be divided among the parameters.
            if not getattr(value, "ndim", 0) or value.shape == flat.shape
        }
        info, part = self.watched(name, flat)
        return TorchOptimized(
            info, {**state, MASTER: part} if is_master else state, holder.group, holder.optimizer
        )


class Accumulator(NamedTuple):
    """The tensor in whose `.grad` backward leaves a parameter's gradient, before any reduction."""

    name: str
    leaf: torch.Tensor
    elements: int
    # Set where the leaf is flat and holds other parameters too.
    fragment: Fragment | None = None


class Framework(NamedTuple):
    name: str
    version: str
    config: dict[str, Any]


class Layout:
    """As it stands: parameters that sit in their modules, with their gradients in `.grad`.

    A layout keeps no module or tensor alive, and starts no collective.
    """

    # Its name for the guard. After an error its parameters are left out.
    part = DISCOVERY
    # Calling one of its modules may start a collective.
    gathers_weights = False
    # Several parameters share the one tensor that `parameter` gives.
    flattens = False
    # Goes before the names of a model that is one of several chunks.
    prefix = ""

    def __init__(self, wrapper: nn.Module | None = None) -> None:
        self._wrapper = None if wrapper is None else weakref.ref(wrapper)

    @property
    def wrapper(self) -> Any:
        """The module whose parameters it lays out, while that lives."""
        return self._wrapper() if self._wrapper else None

    @property
    def is_plain(self) -> bool:
        """Whether it reads parameters, `.grad` and optimizer state as they are, and not views of them."""
        kind = type(self)
        return (kind.weight, kind.gradient, kind.optimized) == (
            Layout.weight,
            Layout.gradient,
            Layout.optimized,
        )

    def attributes(self, module: nn.Module) -> Iterable[str]:
        return list(module._parameters)

    def parameter(self, module: nn.Module, attribute: str) -> torch.Tensor | None:
        """The tensor that lasts from step to step, whatever the module holds at the moment."""
        return module._parameters.get(attribute)

    def replica_ranks(self, place: Place, parameter: torch.Tensor) -> tuple[int, ...]:
        """The ranks that hold the same bits, apart from those that a device mesh tells of."""
        return ()

    def data_ranks(self) -> tuple[int, ...]:
        """The ranks that run its modules on other data."""
        return ()

    def is_shard(self, place: Place, parameter: torch.Tensor) -> bool:
        """Whether an ordinary tensor is only a slice of the user's parameter."""
        return False

    def weight(self, place: Place, parameter: torch.Tensor) -> Watched | None:
        """None when this rank holds no part of it."""
        return describe(place.name, parameter, place.spread)

    def gradient(self, place: Place, parameter: torch.Tensor) -> Watched | None:
        gradient = parameter.grad
        if gradient is None:
            return None
        if getattr(gradient, "placements", None) != getattr(parameter, "placements", None):
            # Partial sums that the optimizer has yet to reduce.
            return describe(place.name, gradient, Spread(shard=True))
        return describe(place.name, gradient, place.spread)

    def is_optimized(self, parameter: torch.Tensor, holders: Mapping[int, Holder]) -> bool:
        """Whether an optimizer updates it on any rank. `holders` is by the id of a tensor."""
        return id(parameter) in holders

    def optimized(
        self, place: Place, parameter: torch.Tensor, holders: Mapping[int, Holder]
    ) -> Optimized | None:
        """None when no optimizer of this rank holds any of it."""
        holder = holders.get(id(parameter))
        weight = holder and self.weight(place, parameter)
        if holder is None or weight is None:
            return None
        info = weight.info if weight.info.replicas is None else replace(weight.info, replicas=None)
        return TorchOptimized(info, holder.optimizer.state.get(parameter, {}), holder.group, holder.optimizer)

    def accumulator(self, place: Place, parameter: torch.Tensor) -> Accumulator | None:
        return Accumulator(place.name, parameter, local(parameter).numel())

    def axes(self) -> dict[str, Axis]:
        """This rank's place in the parallel mesh, as far as the layout knows it."""
        return {}

    def framework(self) -> Framework | None:
        return None


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def describe(name: str, tensor: torch.Tensor, spread: Spread = WHOLE) -> Watched:
    part = getattr(tensor, "_local_tensor", tensor)
    return Watched(TensorInfo(name, dtype_name(part.dtype), shared_shape(part.shape), *spread), tensor)
