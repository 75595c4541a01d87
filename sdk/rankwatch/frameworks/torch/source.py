"""The tensors of the models that a torch process trains."""

import contextlib
import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from rankwatch.frameworks.torch.ddp import DdpLayout
from rankwatch.frameworks.torch.discovery import ModuleRegistry, layout_at, places, walk
from rankwatch.frameworks.torch.layout import (
    WHOLE,
    Accumulator,
    Holder,
    Layout,
    Place,
    Spread,
    TorchOptimized,
    describe,
    local,
)
from rankwatch.frameworks.torch.meshes import Meshes
from rankwatch.frameworks.torch.replicas import in_process_group, replicas_of
from rankwatch.safety import guard
from rankwatch.schema.tensors import Replicas
from rankwatch.session.recorder import Recorder
from rankwatch.tensors import native
from rankwatch.tensors.catalogue import Catalogue, Listing, Reading, ids_of, read
from rankwatch.tensors.torch_tensors import unobserved
from rankwatch.tensors.watched import ALL, Optimized, TensorSource, Watched

T = TypeVar("T")
_LAYOUT_OF = operator.attrgetter("layout")
_PARAMETERS_OF, _GRADIENT_OF = operator.itemgetter("params"), operator.attrgetter("grad")
_flattened = itertools.chain.from_iterable
_LAZY = nn.parameter.UninitializedTensorMixin


class TorchSource(TensorSource):
    counts_writes = True

    def __init__(self) -> None:
        self.registry = ModuleRegistry()
        # By id, in the order of their making.
        self.optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = (
            weakref.WeakValueDictionary()
        )
        self.places: list[Place] = []
        self.layouts: list[Layout] = []
        self.ddp_layouts: list[DdpLayout] = []
        self.meshes = Meshes([])
        # Called after the models have been looked for again.
        self.on_refresh: list[Callable[[], None]] = []
        # The loss scale of the update under way, where a framework unscales inside its own update.
        self.managed_scale: Any = None
        self._ranks_update_alike = True
        self._roots: list[tuple[str, weakref.ref[nn.Module]]] = []
        self._chosen_by_user = False
        self._stale = False
        # Optimizers whose tensors a framework has swapped for its own, and the models that they train.
        self._managed: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[weakref.ref[nn.Module]]] = (
            weakref.WeakKeyDictionary()
        )
        # The ids of those models' parameters, by the id of the optimizer.
        self._managed_ids: dict[int, set[int]] = {}
        self._catalogue = Catalogue()
        # The same object for as long as the catalogue finds the same weights.
        self.weight_listing: Listing | None = None
        # Every tensor to read is a parameter, its `.grad`, or a value in its optimizer's state.
        self._is_plain = False

    @property
    def roots(self) -> list[tuple[str, nn.Module]]:
        """(name prefix, outermost module) of each live model."""
        return [(prefix, root) for prefix, ref in self._roots if (root := ref()) is not None]

    @property
    def gathers_weights(self) -> bool:
        """Whether calling a module may start a collective."""
        return bool(self.meshes) or any(layout.gathers_weights for layout in self.layouts)

    @property
    def has_managed(self) -> bool:
        """Whether a framework keeps the gradients, and updates through tensors of its own."""
        return bool(self._managed_ids)

    @property
    def ranks_update_alike(self) -> bool:
        """Cleared once an update was made without averaging the gradients, as local SGD does."""
        return self._ranks_update_alike

    @ranks_update_alike.setter
    def ranks_update_alike(self, alike: bool) -> None:
        self._ranks_update_alike = alike
        self.invalidate()

    def invalidate(self) -> None:
        """Have the next `refresh` look again, after a change that registers no module or parameter."""
        self._stale = True

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers[id(optimizer)] = optimizer
        self.invalidate()

    def switch_optimizers(
        self, ours: Iterable[torch.optim.Optimizer], others: Iterable[torch.optim.Optimizer]
    ) -> None:
        """The models of other trainings are not watched while they rest."""
        for optimizer in others:
            self.optimizers.pop(id(optimizer), None)
        self.optimizers.update({id(optimizer): optimizer for optimizer in ours})
        self._ranks_update_alike = self._stale = True

    def modules_trained_by(self, optimizer: torch.optim.Optimizer) -> dict[int, nn.Module]:
        """By id, all modules of the models that it holds any parameter of."""
        self.refresh()
        held = self._applied_by(optimizer)
        models = {place.model for place in self.places if id(place.parameter()) in held}
        roots = (ref() for position, (_, ref) in enumerate(self._roots) if position in models)
        return {id(module): module for root in roots if root is not None for module in root.modules()}

    def _applied_by(self, optimizer: Any) -> set[int]:
        groups = getattr(optimizer, "param_groups", ())
        return self._managed_ids.get(id(optimizer)) or {id(p) for group in groups for p in group["params"]}

    def add_managed(self, optimizers: Iterable[torch.optim.Optimizer], models: Sequence[nn.Module]) -> None:
        """These optimizers train these models, through copies or flat partitions of the parameters."""
        for model in models:
            self.registry.remember(model)
        for optimizer in optimizers:
            self.optimizers.setdefault(id(optimizer), optimizer)
            self._managed[optimizer] = [weakref.ref(model) for model in models]
        self.invalidate()
        self.refresh()

    def choose(self, roots: Sequence[tuple[str, nn.Module]]) -> None:
        """Watch these (prefix, module) pairs, and look for no others."""
        self._roots = [(prefix, weakref.ref(root)) for prefix, root in roots]
        self._chosen_by_user = self._stale = True
        self.refresh()

    def refresh(self) -> None:
        """Costs nothing unless a module or an optimizer has been made since the last call."""
        if not (self._stale or self.registry.changed):
            return
        self._stale = False
        self.registry.take_changes()
        self._catalogue.clear()
        self.weight_listing = None
        self._managed_ids = {
            id(optimizer): {
                id(each) for ref in refs if (model := ref()) is not None for _, _, each, _ in walk(model)
            }
            for optimizer, refs in self._managed.items()
            if id(optimizer) in self.optimizers
        }
        if not self._chosen_by_user:
            trained = {id(each) for _, each in self._optimized_tensors()}.union(*self._managed_ids.values())
            roots = self.registry.roots_holding(trained)
            self._roots = [(layout_at(root).prefix, weakref.ref(root, self._on_end(root))) for root in roots]
        earlier, self.places = self.places, places(self.roots)
        self.layouts = list(dict.fromkeys(place.layout for place in self.places))
        self.ddp_layouts = [layout for layout in self.layouts if isinstance(layout, DdpLayout)]
        if in_process_group():
            with unobserved():
                self.meshes = Meshes(self._each(lambda place, parameter: (place, parameter)))
            spreads = dict(self._each(lambda place, each: (place.name, self.meshes.spread(place, each))))
        else:
            # A process group can no longer be asked once it is destroyed.
            spreads = {place.name: place.spread for place in earlier}
        if not self._ranks_update_alike:
            spreads = {name: spread._replace(replicas=None) for name, spread in spreads.items()}
        self.places = [place._replace(spread=spreads.get(place.name, WHOLE)) for place in self.places]
        self._is_plain = not self._managed_ids and all(
            layout.is_plain and layout.part not in guard.disabled for layout in self.layouts
        )
        for callback in self.on_refresh:
            callback()

    def _on_end(self, root: nn.Module) -> Callable[[Any], None] | None:
        """A slice of the model, as in `Adam(model[2:].parameters())`, passes for a root until it dies."""
        return (lambda _: self.invalidate()) if isinstance(root, nn.Sequential | nn.ModuleList) else None

    def live_modules(self) -> list[nn.Module]:
        """Also those that no optimizer trains."""
        self.refresh()
        return [module for module in list(self.registry._modules.values()) if "_modules" in vars(module)]

    def wrappers(self) -> list[nn.Module]:
        """The live DistributedDataParallel wrappers."""
        wrappers = (layout.wrapper for layout in self.ddp_layouts)
        return [wrapper for wrapper in wrappers if wrapper is not None]

    def replicas_under(self, wrapper: nn.Module) -> Replicas | None:
        layout = layout_at(wrapper)
        synchronised = (
            self._ranks_update_alike and isinstance(layout, DdpLayout) and layout.synchronised_ranks()
        )
        return replicas_of(synchronised or ())

    def read_weights(self) -> Reading:
        if not self._can_gather():
            return super().read_weights()
        gathered = [
            None if (module := owner()) is None else layout.parameter(module, attribute)
            for _, owner, attribute, layout, _, _ in self.places
        ]
        gathered += self._in_groups()
        reading = self._catalogue.read("weights", gathered, ids_of(gathered), self.weights)
        self.weight_listing = reading[0]
        return reading

    def read_state(self) -> Reading:
        if not self._can_gather():
            return super().read_state()
        owners, states = [], []
        for optimizer in list(self.optimizers.values()):
            owners += optimizer.state
            states += [each for each in optimizer.state.values() if isinstance(each, dict)]
        gathered = list(_flattened(map(dict.values, states)))
        marks = ids_of(owners), list(map(len, states)), list(_flattened(states))
        return self._catalogue.read("state", gathered, marks, self.state)

    def read_gradients(self, optimizer: Any) -> Reading:
        if optimizer is None or not self._can_gather():
            return super().read_gradients(optimizer)
        parameters = list(_flattened(map(_PARAMETERS_OF, optimizer.param_groups)))
        with torch._C.DisableTorchFunction():
            gathered = list(map(_GRADIENT_OF, parameters))
        return self._catalogue.read(
            id(optimizer), gathered, ids_of(parameters), lambda: self.gradients(optimizer)
        )

    def read_unoptimized(self) -> Reading:
        if self._can_gather():
            held = set(map(id, self._in_groups()))
            left_out = [each for place in self.places if id(each := place.parameter()) not in held]
            with torch._C.DisableTorchFunction():
                if all(each is None or each.grad is None for each in left_out):
                    return read([])
        return super().read_unoptimized()

    def _can_gather(self) -> bool:
        if self._stale or self.registry.changed:
            self.refresh()
        return self._is_plain and not native.MISSING

    def _in_groups(self) -> Iterator[torch.Tensor]:
        return _flattened(map(_PARAMETERS_OF, self.parameter_groups()))

    def parameter_groups(self) -> list[Mapping[str, Any]]:
        return [group for optimizer in list(self.optimizers.values()) for group in optimizer.param_groups]

    def weights(self) -> list[Watched]:
        self.refresh()
        weights = self._each(lambda place, parameter: place.layout.weight(place, parameter))
        return weights + [describe(name, parameter, _loose(parameter)) for name, parameter in self._loose()]

    def gradients(self, optimizer: Any) -> list[Watched]:
        self.refresh()
        applied = self._applied_by(optimizer)

        def find(place: Place, parameter: torch.Tensor) -> Watched | None:
            return (
                place.layout.gradient(place, parameter) if not applied or id(parameter) in applied else None
            )

        return self._each(find) + [
            describe(name, parameter.grad, _loose(parameter))
            for name, parameter in self._loose()
            if parameter.grad is not None and (not applied or id(parameter) in applied)
        ]

    def state(self) -> list[Watched]:
        with _no_collections():
            return super().state()

    def optimized(self, among: slice = ALL) -> list[Optimized]:
        self.refresh()
        # A ZeroRedundancyOptimizer lists every parameter, but the state is in the optimizer inside it.
        holders = self._holders(each for each in self.optimizers.values() if not hasattr(each, "optim"))
        found = self._each(lambda place, parameter: place.layout.optimized(place, parameter, holders), among)
        for name, parameter in self._loose()[among]:
            if holder := holders.get(id(parameter)):
                info = describe(name, parameter, _loose(parameter)).info
                state = holder.optimizer.state.get(parameter, {})
                found.append(TorchOptimized(info, state, holder.group, holder.optimizer))
        return found

    def unoptimized(self) -> list[Watched]:
        self.refresh()
        holders = self._holders(self.optimizers.values())

        def find(place: Place, parameter: torch.Tensor) -> Watched | None:
            is_left_out = parameter.requires_grad and not place.layout.is_optimized(parameter, holders)
            return place.layout.gradient(place, parameter) if is_left_out else None

        return self._each(find)

    def accumulators(self) -> list[Accumulator]:
        """For each trainable parameter, in the model's order."""
        found = self._each(lambda place, parameter: place.layout.accumulator(place, parameter))
        return [each for each in found if each.leaf.requires_grad and each.leaf.is_leaf and each.elements]

    def versions(self, watched: Sequence[Watched]) -> list[int]:
        return [_version(tensor) for _, tensor in watched]

    def gradient_scale(self, optimizer: Any) -> Any:
        # A fused optimizer is handed the scale, and unscales inside its kernel.
        return getattr(optimizer, "grad_scale", None) if self.managed_scale is None else self.managed_scale

    def _each(self, find: Callable[[Place, torch.Tensor], T | None], among: slice = ALL) -> list[T]:
        """What `find` gives for each parameter. A framework that it fails on loses only its own."""
        found = []
        with unobserved(), _no_collections():
            for layout, run in itertools.groupby(self.places[among], _LAYOUT_OF):
                if layout.part in guard.disabled:
                    continue
                try:
                    for place in run:
                        parameter = place.parameter()
                        is_there = parameter is not None and not isinstance(parameter, _LAZY)
                        if is_there and (result := find(place, parameter)) is not None:
                            found.append(result)
                except Exception as error:
                    guard.fail(layout.part, error)
        return found

    def _loose(self) -> list[tuple[str, torch.Tensor]]:
        """The optimized tensors that no module holds."""
        if self._chosen_by_user:
            return []
        placed = {id(place.parameter()) for place in self.places}
        return (
            [] if placed.issuperset(map(id, self._in_groups())) else list(self._optimized_tensors(but=placed))
        )

    def _optimized_tensors(self, but: Iterable[int] = ()) -> Iterator[tuple[str, torch.Tensor]]:
        """Each optimized parameter once, under the name that it gets if no module holds it."""
        seen = set(but)
        for position, optimizer in enumerate(list(self.optimizers.values())):
            for group_index, group in enumerate(() if optimizer in self._managed else optimizer.param_groups):
                names = group.get("param_names")
                for index, parameter in enumerate(group["params"]):
                    if id(parameter) not in seen:
                        seen.add(id(parameter))
                        yield (
                            names[index] if names else f"optimizer{position}.{group_index}.{index}",
                            parameter,
                        )

    @staticmethod
    def _holders(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, Holder]:
        holders: dict[int, Holder] = {}
        for optimizer in list(optimizers):
            for group in optimizer.param_groups:
                holders.update(dict.fromkeys(map(id, group["params"]), Holder(optimizer, group)))
        return holders


@functools.cache
def torch_source(_recorder: Recorder) -> TorchSource:
    return TorchSource()


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Listings have no cycles, but live long enough to set off full collections of the job's heap."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _loose(parameter: torch.Tensor) -> Spread:
    return Spread(shard=local(parameter) is not parameter)


def _version(tensor: torch.Tensor) -> int:
    try:
        version = tensor._version
    except RuntimeError:
        # An inference tensor keeps no count.
        return 0
    # A write through a DTensor moves its counter, and one through `to_local()` that of its local part.
    part = getattr(tensor, "_local_tensor", None)
    return version if part is None else version + part._version
