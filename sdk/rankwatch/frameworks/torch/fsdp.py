"""FSDP1, with its flat parameters, and FSDP2, with its DTensors. Both come in hybrid forms too."""

import weakref
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.adapting import End, note_gradient_norm, settings_of
from rankwatch.frameworks.torch.discovery import layout_makers
from rankwatch.frameworks.torch.layout import (
    Accumulator,
    Fragment,
    Framework,
    Holder,
    Layout,
    Place,
    describe,
    local,
)
from rankwatch.frameworks.torch.meshes import mesh_ranks
from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.replicas import Ranks, axis_of, in_process_group, product, ranks_of
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import on_success
from rankwatch.schema.records import Axis
from rankwatch.session.session import Session
from rankwatch.tensors.watched import Optimized, Watched

PART = "the FSDP adapter"


def follow_fsdp(session: Session, fsdp: ModuleType) -> None:
    source = adapter(session).source

    @guarded(PART)
    def make_layout(module: nn.Module, _outer: Layout) -> Layout | None:
        if isinstance(module, fsdp.FullyShardedDataParallel):
            # Without a handle it has no parameters of its own, or is still being made.
            return _FlatLayout(module) if vars(module).get("_handle") else None
        groups = _parameter_groups(module)
        return _PerParameterLayout(module, groups) if groups else None

    def on_first_gather(group: Any) -> None:
        # `fully_shard` swaps parameters without registering them, and gathers them into new ones.
        if not all(hasattr(each, "_unsharded_param") for each in group.fsdp_params[:1]):
            source.invalidate()

    def on_clipping(*_: Any, **__: Any) -> End:
        return on_success(lambda norm: note_gradient_norm(session, norm))

    layout_makers.append(make_layout)
    observe(fsdp.FullyShardedDataParallel, "clip_grad_norm_", PART, on_clipping)
    if hasattr(fsdp, "fully_shard"):
        observe(fsdp._fully_shard._fsdp_param_group.FSDPParamGroup, "lazy_init", PART, on_first_gather)


class _FlatLayout(Layout):
    """One FSDP1 wrapper: its parameters are runs of one flat tensor, of which this rank holds a slice."""

    part = PART
    gathers_weights = True
    flattens = True

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        handle, flat = wrapper._handle, wrapper._handle.flat_param
        self._sharded = handle.uses_sharded_strategy
        self._index = {(id(info.module), info.param_name): at for at, info in enumerate(flat._param_infos)}
        self._attributes: dict[int, list[str]] = {}
        for module_id, attribute in self._index:
            self._attributes.setdefault(module_id, []).append(attribute)
        self._tied = {(id(info.module), info.param_name) for info in flat._shared_param_infos}
        sharding, across = ranks_of(wrapper.process_group), ranks_of(vars(wrapper).get("_inter_node_pg"))
        self._data_ranks = product(sharding, across)
        self._replica_ranks = across if self._sharded else self._data_ranks
        self._shards = len(sharding) if self._sharded else 1
        self._fragments = [_shard_fragment(flat, at) for at in range(len(flat._param_infos))]
        starts = (start for start, _ in handle._get_flat_param_offsets())
        self._starts = [start for start, pad in zip(starts, flat._is_padding_mask, strict=True) if not pad]

    @property
    def _flat(self) -> Any:
        return self.wrapper._handle.flat_param

    def _position(self, place: Place) -> int | None:
        return self._index.get((id(place.module()), place.attribute))

    def attributes(self, module: nn.Module) -> Iterable[str]:
        own = (name for name in module._parameters if name != "_flat_param")
        names = dict.fromkeys([*self._attributes.get(id(module), ()), *own])
        return [name for name in names if (id(module), name) not in self._tied]

    def parameter(self, module: nn.Module, attribute: str) -> torch.Tensor | None:
        at = self._index.get((id(module), attribute))
        if at is None or self.wrapper is None:
            return super().parameter(module, attribute)
        flat = self._flat
        return flat if flat._params is None else flat._params[at]

    def replica_ranks(self, place: Place, parameter: torch.Tensor) -> Ranks:
        return () if self._position(place) is None else self._replica_ranks

    def data_ranks(self) -> Ranks:
        return self._data_ranks

    def weight(self, place: Place, parameter: torch.Tensor) -> Watched | None:
        if (at := self._position(place)) is None or self.wrapper is None:
            return super().weight(place, parameter)
        flat = self._flat
        return self._cut(place, at, getattr(flat, "_local_shard", flat))

    def gradient(self, place: Place, parameter: torch.Tensor) -> Watched | None:
        if (at := self._position(place)) is None or self.wrapper is None:
            return super().gradient(place, parameter)
        flat = self._flat
        return None if parameter.grad is None or flat.grad is None else self._cut(place, at, flat.grad)

    def _cut(self, place: Place, at: int, flat: torch.Tensor) -> Watched | None:
        if (fragment := self._fragments[at]) is None:
            return None
        if self._sharded:
            return fragment.watched(place.name, flat, place.spread.replicas)
        return describe(place.name, fragment.of(flat).view(self._flat._shapes[at]), place.spread)

    def optimized(
        self, place: Place, parameter: torch.Tensor, holders: Mapping[int, Holder]
    ) -> Optimized | None:
        if (at := self._position(place)) is None or self.wrapper is None or parameter is not self._flat:
            return super().optimized(place, parameter, holders)
        holder, fragment = holders.get(id(parameter)), self._fragments[at]
        return holder and fragment and fragment.optimized(place.name, parameter, holder, is_master=False)

    def accumulator(self, place: Place, parameter: torch.Tensor) -> Accumulator | None:
        if (at := self._position(place)) is None or self.wrapper is None:
            return super().accumulator(place, parameter)
        elements = self._flat._numels[at] if parameter.requires_grad else 0
        return Accumulator(place.name, self._flat, elements, Fragment(self._starts[at], elements, 0))

    def axes(self) -> dict[str, Axis]:
        return {"data": axis_of(self._data_ranks)}

    def framework(self) -> Framework:
        wrapper = self.wrapper
        strategy = wrapper.sharding_strategy.name
        config = {
            "version": 1,
            "sharding_strategy": strategy,
            "shard_count": self._shards,
            "mixed_precision": settings_of(
                wrapper.mixed_precision, "param_dtype reduce_dtype buffer_dtype keep_low_precision_grads"
            ),
            "cpu_offload": wrapper.cpu_offload.offload_params,
            "reshard_after_forward": strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            "state_dict_type": wrapper._state_dict_type.name,
            "use_orig_params": wrapper._use_orig_params,
            **settings_of(wrapper, "backward_prefetch forward_prefetch limit_all_gathers"),
        }
        return Framework("fsdp", torch.__version__, config)


def _shard_fragment(flat: Any, at: int) -> Fragment | None:
    info = flat._shard_param_infos[at]
    if not info.in_shard:
        return None
    # Under tensor parallelism, what FSDP flattens is a shard already.
    offset = info.intra_param_start_idx if flat._param_extensions[at] is None else None
    return Fragment(info.offset_in_shard, info.numel_in_shard, offset)


def _parameter_groups(module: nn.Module) -> list[Any]:
    """Those of a module that `fully_shard` was applied to."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


class _PerParameterLayout(Layout):
    """One FSDP2 module. Around each pass it holds gathered stand-ins, while FSDP keeps the shards."""

    part = PART
    gathers_weights = True

    def __init__(self, module: nn.Module, groups: list[Any]) -> None:
        super().__init__(module)
        self._keepers: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()
        for keeper in (keeper for group in groups for keeper in group.fsdp_params):
            info = keeper._module_info
            modules, names = (info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)
            self._keepers.update(dict.fromkeys(zip(map(id, modules), names, strict=True), keeper))
        self._data_ranks = mesh_ranks(groups[0].mesh_info.mesh) if in_process_group() else ()

    def parameter(self, module: nn.Module, attribute: str) -> torch.Tensor | None:
        keeper = self._keepers.get((id(module), attribute))
        return super().parameter(module, attribute) if keeper is None else keeper.sharded_param

    def data_ranks(self) -> Ranks:
        return self._data_ranks

    def accumulator(self, place: Place, parameter: torch.Tensor) -> Accumulator | None:
        keeper = self._keepers.get((id(place.module()), place.attribute))
        leaf = parameter if keeper is None else getattr(keeper, "_unsharded_param", None)
        return None if leaf is None else Accumulator(place.name, leaf, local(leaf).numel())

    def axes(self) -> dict[str, Axis]:
        return {"data": axis_of(self._data_ranks)}

    def framework(self) -> Framework:
        group = _parameter_groups(self.wrapper)[0]
        shards = getattr(group.mesh_info, "shard_mesh_size", 1)
        replicated = getattr(group.mesh_info, "replicate_mesh_size", 1) > 1
        config = {
            "version": 2,
            "sharding_strategy": ("HYBRID_SHARD" if shards > 1 else "NO_SHARD")
            if replicated
            else "FULL_SHARD",
            "shard_count": shards,
            "mixed_precision": settings_of(group.mp_policy, "param_dtype reduce_dtype output_dtype"),
            "cpu_offload": type(group.offload_policy).__name__ == "CPUOffloadPolicy",
            "reshard_after_forward": group.post_forward_mesh_info is not None,
        }
        return Framework("fsdp", torch.__version__, config)
