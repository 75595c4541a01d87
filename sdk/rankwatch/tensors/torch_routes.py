"""Which kernel reads which torch tensor."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from rankwatch.tensors import native
from rankwatch.tensors.device_routes import start_batch
from rankwatch.tensors.rows import TimedBatch, Unreadable
from rankwatch.tensors.torch_tensors import (
    INTERFACE,
    NATIVE_FORMATS,
    native_item,
    plain,
    unobserved,
)


def read_usual(tensors: Sequence[Any]) -> tuple[bytearray, bytes, bytes, dict[int, Any], list[int]]:
    """See `measure_torch` in c/module.c."""
    # Under a mode such as `torch.set_default_device`, each question to a tensor would run Python code.
    with torch._C.DisableTorchFunction():
        return native.measure_torch(tuple(tensors), INTERFACE, NATIVE_FORMATS, torch.get_num_threads())


def route(
    tensors: Sequence[Any],
    on_gpu: dict[int, Any],
    rest: Sequence[int],
    items: list[native.Item | None],
    owners: list[Any],
    pending: list[tuple[list[int], TimedBatch]],
    skipped: dict[int, str],
) -> list[int]:
    """Puts each torch tensor that `read_usual` left in `items`, `pending` or `skipped`. Returns the indices
    of the other inputs."""
    others = [index for index in rest if not isinstance(tensors[index], torch.Tensor)]
    unusual = [index for index in rest if isinstance(tensors[index], torch.Tensor)]
    if not (unusual or on_gpu):
        return others

    usual_on_gpu: dict[int, dict[int, Any]] = defaultdict(dict)
    by_device: dict[Any, dict[int, Any]] = defaultdict(dict)
    with unobserved():
        for index, tensor in on_gpu.items():
            usual_on_gpu[tensor.get_device()][index] = tensor
        for index in unusual:
            try:
                tensor = plain(tensors[index])
            except Unreadable as reason:
                skipped[index] = str(reason)
                continue
            items[index] = native_item(tensor)
            if items[index] is None:
                by_device[tensor.device][index] = tensor
            else:
                owners.append(tensor.untyped_storage())
        for groups, are_dense in ((usual_on_gpu, True), (by_device, False)):
            for group in groups.values():
                try:
                    pending.append((list(group), start_batch(list(group.values()), are_dense)))
                except Unreadable as reason:
                    skipped.update(dict.fromkeys(group, str(reason)))
    return others
