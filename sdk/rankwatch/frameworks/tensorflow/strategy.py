"""What a distribution strategy says about this worker, and about who holds copies of its variables."""

from typing import Any

import tensorflow as tf

from rankwatch.identity.replicas import replicas_of
from rankwatch.schema.copies import copy_name
from rankwatch.schema.tensors import TensorInfo
from rankwatch.tensors.watched import Watched


def worker_position(strategy: Any) -> tuple[int, int] | None:
    """The rank and the number of workers that train in step with each other. A chief is rank 0."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return None
    resolver = strategy.cluster_resolver
    tasks = resolver.cluster_spec().as_dict()
    chiefs, workers = len(tasks.get("chief", ())), len(tasks.get("worker", ()))
    if resolver.task_type not in ("chief", "worker"):
        return None
    return resolver.task_id + (chiefs if resolver.task_type == "worker" else 0), chiefs + workers


def strategy_config(strategy: Any) -> dict[str, Any]:
    extended = strategy.extended
    reducer = getattr(extended, "_cross_device_ops", None) or getattr(
        extended, "_inferred_cross_device_ops", None
    )
    options = getattr(extended, "_communication_options", None)
    is_default = type(strategy).__name__.startswith("_Default")
    return {
        "strategy": "default" if is_default else type(strategy).__name__,
        "num_replicas_in_sync": strategy.num_replicas_in_sync,
        "cross_device_ops": reducer and type(reducer).__name__,
        "communication": options and options.implementation.name,
        "xla_auto_clustering": bool(tf.config.optimizer.get_jit()),
        "tensor_float_32": tf.config.experimental.tensor_float_32_execution_enabled(),
    }


def describe(name: str, tensor: Any) -> list[Watched]:
    if isinstance(tensor, tf.IndexedSlices):
        # The number of rows varies with the batch, and each shape would take an id.
        return [Watched(TensorInfo(name, tensor.dtype.name, ()), tensor.values)]
    copies, replicas = [tensor], None
    if isinstance(tensor, tf.distribute.DistributedValues):
        copies = list(tensor.values)
        strategy = getattr(tensor, "distribute_strategy", None)
        if position := worker_position(strategy):
            replicas = replicas_of(range(position[1]))
    return [
        Watched(TensorInfo(copy_name(name, copy), each.dtype.name, tuple(each.shape), replicas), each)
        for copy, each in enumerate(copies)
    ]
