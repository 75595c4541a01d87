"""The parameters of a DeepSpeed engine, at any stage of ZeRO."""

from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
from deepspeed.utils import bwc, groups

from rankwatch.frameworks.deepspeed.partitions import Partitions, own_slice
from rankwatch.frameworks.torch.adapting import plain_setting, settings_of
from rankwatch.frameworks.torch.layout import (
    Accumulator,
    Framework,
    Holder,
    Layout,
    Place,
    TorchOptimized,
    describe,
)
from rankwatch.frameworks.torch.replicas import Ranks, axis_of, ranks_of
from rankwatch.schema.records import Axis
from rankwatch.tensors.watched import MASTER, Optimized, Watched

PART = "the deepspeed adapter"


class EngineLayout(Layout):
    part = PART

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._stage = int(engine.zero_optimization_stage())
        self._offloaded = self._stage > 0 and engine.zero_use_cpu_optimizer()
        self._partitions = Partitions(engine.optimizer)
        self._data_ranks = ranks_of(engine.seq_data_parallel_group)
        self._expert_ranks = {
            name: ranks_of(group) for name, group in engine.expert_data_parallel_group.items()
        }
        # 0/1 Adam lets ranks take several steps on their own.
        self._updates_alike = type(engine.basic_optimizer).__name__ != "ZeroOneAdam"
        self._axes = _axes(engine)
        self.gathers_weights = self._stage == 3 or not self._axes.keys() <= {"data", "pipeline"}
        # The unfused fp16 optimizer keeps an fp32 copy of each parameter: by id, the group and the index.
        copied = engine.optimizer.fp16_groups if hasattr(engine.optimizer, "fp32_groups") else ()
        self._copies = {
            id(each): (at, index) for at, group in enumerate(copied) for index, each in enumerate(group)
        }

    def replica_ranks(self, place: Place, parameter: Any) -> Ranks:
        # `ds_optim_param` marks the sharded base weights of LoRA.
        if hasattr(parameter, "ds_tensor") or hasattr(parameter, "ds_optim_param") or not self._updates_alike:
            return ()
        if not getattr(parameter, "allreduce", True):
            return self._expert_ranks.get(getattr(parameter, "group_name", None), ())
        return self._data_ranks

    def data_ranks(self) -> Ranks:
        return self._data_ranks

    def is_shard(self, place: Place, parameter: Any) -> bool:
        return "tensor" in self._axes and getattr(parameter, "tensor_model_parallel", False)

    def weight(self, place: Place, parameter: Any) -> Watched | None:
        if not hasattr(parameter, "ds_tensor"):
            # Detached: the parameter's hooks refer to the engine, which whoever holds it would keep alive.
            return describe(place.name, parameter.detach(), place.spread)
        own = own_slice(parameter)
        # A slice that is swapped out to NVMe leaves an empty tensor.
        return own.watched(place.name, parameter.ds_tensor) if own and parameter.ds_tensor.numel() else None

    def gradient(self, place: Place, parameter: Any) -> Watched | None:
        optimizer = getattr(self.wrapper, "optimizer", None)
        is_partitioned = hasattr(optimizer, "real_dp_process_group") or self._stage == 3
        if not is_partitioned or id(parameter) not in self._partitions.pieces:
            return super().gradient(place, parameter)
        piece = self._partitions.pieces[id(parameter)]
        if piece is None or self._offloaded or optimizer is None:
            return None
        gradient = self._partitions.gradient(optimizer, piece)
        return None if gradient is None else piece.fragment._replace(start=0).watched(place.name, gradient)

    def is_optimized(self, parameter: torch.Tensor, holders: Mapping[int, Holder]) -> bool:
        return any(id(parameter) in known for known in (self._partitions.pieces, self._copies, holders))

    def optimized(self, place: Place, parameter: Any, holders: Mapping[int, Holder]) -> Optimized | None:
        engine = self.wrapper
        if engine is None or getattr(engine, "optimizer", None) is None:
            return None
        optimizer, inner = engine.optimizer, engine.basic_optimizer
        if id(parameter) in self._copies:
            group, index = self._copies[id(parameter)]
            master = optimizer.fp32_groups[group][index]
            state = {**inner.state.get(master, {}), MASTER: master.detach()}
            return TorchOptimized(describe(place.name, master).info, state, inner.param_groups[group], inner)
        if (piece := self._partitions.pieces.get(id(parameter))) is None:
            return super().optimized(place, parameter, holders)
        master = self._partitions.master(optimizer, piece)
        if not master.numel():
            return None
        group = optimizer.sub_group_to_group_id[piece.group] if self._stage == 3 else piece.group
        holder = Holder(inner, inner.param_groups[group])
        # In fp32, stage 3 may update the very memory that the slices are views of.
        is_copy = self._stage < 3 or not _share_memory(master, parameter.ds_tensor)
        return piece.fragment.optimized(place.name, master, holder, is_copy)

    def accumulator(self, place: Place, parameter: Any) -> Accumulator | None:
        return Accumulator(place.name, parameter, getattr(parameter, "ds_numel", parameter.numel()))

    def axes(self) -> dict[str, Axis]:
        return self._axes

    def framework(self) -> Framework:
        engine = self.wrapper
        zero = engine._config.zero_config
        # The optimizer's own count, which differs from the number of ranks under model parallelism.
        counts = getattr(engine.optimizer, "partition_count", 1)
        config = {
            "zero_stage": self._stage,
            "offload_optimizer": plain_setting(getattr(zero.offload_optimizer, "device", "none")),
            "offload_parameters": plain_setting(getattr(zero.offload_param, "device", "none")),
            "communication_dtype": plain_setting(engine.communication_data_type),
            "dtype": plain_setting(engine.get_data_types()[0]),
            **settings_of(zero, "overlap_comm reduce_scatter contiguous_gradients zero_hpz_partition_size"),
            "partition_count": max(counts) if isinstance(counts, list) else counts,
            "train_batch_size": engine.train_batch_size(),
            "micro_batch_size": engine.train_micro_batch_size_per_gpu(),
            "gradient_accumulation_steps": engine.gradient_accumulation_steps(),
            "gradient_clipping": engine.gradient_clipping(),
            "optimizer": type(engine.basic_optimizer).__name__,
        }
        return Framework("deepspeed", deepspeed.__version__, config)


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _axes(engine: Any) -> dict[str, Axis]:
    mpu = engine.mpu
    found = {"data": engine.data_parallel_group}
    if bwc.bwc_tensor_model_parallel_world_size(mpu) > 1:
        found["tensor"] = bwc.bwc_tensor_model_parallel_group(mpu)
    if bwc.bwc_pipeline_parallel_world_size(mpu) > 1:
        found["pipeline"] = bwc.bwc_pipeline_parallel_group(mpu)
    if engine.sequence_parallel_size > 1:
        found["context"] = groups._get_sequence_parallel_group()
    if engine.has_moe_layers and engine.expert_parallel_group:
        found["expert"] = max(engine.expert_parallel_group.values(), key=lambda group: group.size())
    return {name: axis_of(ranks_of(group)) for name, group in found.items()}
