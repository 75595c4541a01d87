"""The parameters of a Megatron model chunk, with or without Megatron's data-parallel wrapper."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from megatron import core
from megatron.core import parallel_state
from torch import nn

from rankwatch.frameworks.megatron import PART
from rankwatch.frameworks.torch.adapting import settings_of
from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.layout import (
    Fragment,
    Framework,
    Holder,
    Layout,
    Place,
    TorchOptimized,
    describe,
)
from rankwatch.frameworks.torch.replicas import Ranks, axis_of, product, ranks_of
from rankwatch.schema.records import Axis
from rankwatch.tensors.watched import MASTER, Optimized, Watched

_MODEL_SETTINGS = """
    sequence_parallel expert_tensor_parallel_size num_layers hidden_size num_attention_heads num_moe_experts
    params_dtype fp8 recompute_granularity deterministic_mode
"""
_WRAPPER_SETTINGS = """
    use_distributed_optimizer num_distributed_optimizer_instances overlap_grad_reduce overlap_param_gather
    grad_reduce_in_fp32
"""


class _Range(NamedTuple):
    """This rank's run of a parameter under the distributed optimizer, and the tensor that it updates."""

    start: int
    held: torch.Tensor


# For each distributed optimizer, by the id of a parameter.
_ranges: "weakref.WeakKeyDictionary[Any, dict[int, _Range]]" = weakref.WeakKeyDictionary()


def map_ranges(optimizer: Any) -> None:
    """Of a DistributedOptimizer that has just been made."""
    if optimizer.is_stub_optimizer or optimizer.ddp_config.use_megatron_fsdp:
        return
    ranges = _ranges[optimizer] = {}
    # A precision-aware optimizer keeps the fp32 copies itself, and is given slices of the weights.
    for parameters, shards in (
        (optimizer.model_fp32_groups, optimizer.shard_fp32_groups),
        (optimizer.model_float16_groups, optimizer.shard_float16_groups),
        (optimizer.model_float16_groups, optimizer.shard_fp32_from_float16_groups),
    ):
        for group, group_shards in zip(parameters, shards, strict=True):
            for parameter, held in zip(group, group_shards, strict=True):
                if held is not None:
                    start = optimizer._get_model_param_range_map(parameter)["param"].start
                    ranges[id(parameter)] = _Range(start, held)


def _range_of(parameter: torch.Tensor) -> _Range | None:
    return next((ranges[id(parameter)] for ranges in _ranges.values() if id(parameter) in ranges), None)


class ChunkLayout(Layout):
    part = PART

    def __init__(self, chunk: Any) -> None:
        super().__init__(chunk)
        # Set from an update until the next forward pass has gathered the other ranks' new weights.
        self.awaits_gather = False
        model = innermost(chunk)
        stage = getattr(model, "vp_stage", None)
        self.prefix = "" if stage is None else f"vp{stage}."
        ddp_config = getattr(chunk, "ddp_config", None)
        self._partitioned = getattr(ddp_config, "use_distributed_optimizer", False)
        self._groups = _groups(model)
        self.gathers_weights = self._partitioned or any(
            len(self._groups[axis]) > 1 for axis in ("tensor", "context", "expert")
        )
        # Megatron's own FSDP keeps flat shards in place of the parameters.
        self._comparable = not getattr(ddp_config, "use_megatron_fsdp", False)
        # Without its wrapper, nothing is known to average the gradients.
        is_wrapped = isinstance(chunk, core.DistributedDataParallel)
        self._dense_ranks = ranks_of(chunk.dp_cp_group) if is_wrapped else ()
        self._expert_ranks = ranks_of(chunk.expt_dp_group) if is_wrapped else ()

    def replica_ranks(self, place: Place, parameter: torch.Tensor) -> Ranks:
        if not self._comparable:
            return ()
        if not getattr(parameter, "allreduce", True):
            return self._expert_ranks
        if self.is_shard(place, parameter):
            return self._dense_ranks
        return product(self._dense_ranks, self._groups["tensor"])

    def data_ranks(self) -> Ranks:
        return self._dense_ranks

    def is_shard(self, place: Place, parameter: torch.Tensor) -> bool:
        # A parallel layer marks its matrix only while initialising it, which a loaded model skips.
        # Of the matrices in such layers, only the router's is whole, and it has `sequence_parallel`.
        module = place.module()
        is_unmarked_matrix = (
            parameter.ndim > 1 and hasattr(module, "tp_group") and not hasattr(parameter, "sequence_parallel")
        )
        # Attention sinks are split by head, and Transformer Engine is not told that its experts are split.
        is_never_marked = place.attribute == "softmax_offset" or getattr(
            module, "explicit_expert_comm", False
        )
        is_split = getattr(parameter, "tensor_model_parallel", False) or is_unmarked_matrix or is_never_marked
        return is_split and len(self._groups["tensor"]) > 1

    def weight(self, place: Place, parameter: torch.Tensor) -> Watched | None:
        # Detached: the parameter's hooks refer to the wrapper, which whoever holds it would keep alive.
        return None if self.awaits_gather else describe(place.name, parameter.detach(), place.spread)

    def gradient(self, place: Place, parameter: torch.Tensor) -> Watched | None:
        gradient = getattr(parameter, "main_grad", None)
        if gradient is None:
            return super().gradient(place, parameter)
        if not self._partitioned:
            return describe(place.name, gradient, place.spread)
        # Only this rank's run of the buffer has been reduced.
        own = _range_of(parameter)
        return own and _fragment(place, own)._replace(start=own.start).watched(place.name, gradient.view(-1))

    def is_optimized(self, parameter: torch.Tensor, holders: Mapping[int, Holder]) -> bool:
        return self._partitioned or id(_main(parameter)) in holders

    def optimized(
        self, place: Place, parameter: torch.Tensor, holders: Mapping[int, Holder]
    ) -> Optimized | None:
        own = _range_of(parameter)
        held = own.held if own else _main(parameter)
        if (holder := holders.get(id(held))) is None:
            return None
        is_master = held.dtype != parameter.dtype
        if own:
            return _fragment(place, own).optimized(place.name, held, holder, is_master)
        state = {**holder.optimizer.state.get(held, {}), **({MASTER: held.detach()} if is_master else {})}
        info = describe(place.name, held, place.spread._replace(replicas=None)).info
        return TorchOptimized(info, state, holder.group, holder.optimizer)

    def axes(self) -> dict[str, Axis]:
        return {
            axis: axis_of(ranks) for axis, ranks in self._groups.items() if len(ranks) > 1 or axis == "data"
        }

    def framework(self) -> Framework:
        chunk = self.wrapper
        config = {
            **{f"{axis}_parallel_size": len(ranks) or 1 for axis, ranks in self._groups.items()},
            "virtual_pipeline_parallel_size": getattr(
                chunk.config, "virtual_pipeline_model_parallel_size", None
            ),
            **settings_of(chunk.config, _MODEL_SETTINGS),
            **settings_of(getattr(chunk, "ddp_config", None), _WRAPPER_SETTINGS),
        }
        return Framework("megatron", core.__version__, config)


def _main(parameter: torch.Tensor) -> torch.Tensor:
    main = getattr(parameter, "main_param", None)
    return parameter if main is None else main


def _fragment(place: Place, own: _Range) -> Fragment:
    return Fragment(0, own.held.numel(), None if place.spread.shard else own.start)


def _groups(model: nn.Module) -> dict[str, Ranks]:
    """The model's own process groups, and else the global ones."""
    own = getattr(model, "pg_collection", None)
    by_default = {
        "data": ("dp", parallel_state.get_data_parallel_group),
        "tensor": ("tp", parallel_state.get_tensor_model_parallel_group),
        "pipeline": ("pp", parallel_state.get_pipeline_model_parallel_group),
        "context": ("cp", parallel_state.get_context_parallel_group),
        "expert": ("ep", parallel_state.get_expert_model_parallel_group),
    }
    has_globals = parallel_state.is_initialized()
    return {
        axis: ranks_of(getattr(own, name, None) or (default() if has_globals else None))
        for axis, (name, default) in by_default.items()
    }
