"""Follows whether DistributedDataParallel averages the gradients that an update applies."""

from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.schema.tensors import UnusedWrapper
from rankwatch.session.recorder import Recorder


def follow_averaging(recorder: Recorder, source: TorchSource) -> None:
    """Before an update."""
    is_first = not recorder.steps_in_training
    for layout in source.ddp_layouts:
        wrapper = layout.wrapper
        if wrapper is None or (wrapper.require_backward_grad_sync and not is_first):
            continue
        replicas = source.replicas_under(wrapper)
        if replicas and not wrapper.require_backward_grad_sync:
            source.ranks_update_alike = False
        elif replicas and is_first and not getattr(wrapper, "_lazy_init_ran", True):
            recorder.emit(UnusedWrapper(replicas=replicas), ("unused wrapper", replicas))
