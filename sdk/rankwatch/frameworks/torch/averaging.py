"""Follows whether DistributedDataParallel averages the gradients that an update applies."""

from typing import Any

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.loop.samples import Sampler
from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.safety.patching import when_imported
from rankwatch.schema.loop import Unaveraged
from rankwatch.schema.records import Record
from rankwatch.schema.tensors import Replicas, UnusedWrapper
from rankwatch.session.recorder import Recorder

_PART = "the check of averaging"
# Module -> its class that averages the replicas' weights now and then.
_AVERAGERS = {
    "torch.distributed.algorithms.model_averaging.averagers": "ModelAverager",
    "accelerate.local_sgd": "LocalSGD",
}
# Replicas that meet again do so for one step only, so each is read, for this long.
_STEPS_FOLLOWED = 1024


class Averaging:
    def __init__(self, recorder: Recorder, source: TorchSource, sampler: Sampler) -> None:
        self._recorder = recorder
        self._source = source
        self._sampler = sampler
        self._has_averager = False
        # The training, the step and the replicas of the first update without averaging.
        self._since: tuple[int, int, Replicas] | None = None
        self._read_at = -1
        for module, name in _AVERAGERS.items():
            self._look_for(module, name)

    def _look_for(self, module: str, name: str) -> None:
        def note(*_: Any, **__: Any) -> None:
            self._has_averager = True

        when_imported(module, _PART, lambda found: observe(getattr(found, name), "__init__", _PART, note))

    def before_update(self, optimizer: Any) -> None:
        recorder, source = self._recorder, self._source
        is_first = not recorder.steps_in_training
        for layout in source.ddp_layouts:
            wrapper = layout.wrapper
            if wrapper is None or (wrapper.require_backward_grad_sync and not is_first):
                continue
            replicas = source.replicas_under(wrapper)
            if replicas and not wrapper.require_backward_grad_sync:
                source.ranks_update_alike = False
                self._since = recorder.training, recorder.step.number, replicas
            elif replicas and is_first and not getattr(wrapper, "_lazy_init_ran", True):
                recorder.emit(UnusedWrapper(replicas=replicas), ("unused wrapper", replicas))
        if self._since and self._read_at != recorder.steps_done:
            self._read_weights(optimizer, *self._since)

    def _read_weights(self, optimizer: Any, training: int, since_step: int, replicas: Replicas) -> None:
        recorder, step = self._recorder, self._recorder.step.number
        if self._has_averager or training != recorder.training or step - since_step > _STEPS_FOLLOWED:
            self._since = None
            return
        self._read_at, reading = recorder.steps_done, self._sampler.read(self._sampler.number(optimizer))

        def build() -> list[Record]:
            return [
                Unaveraged(step=step, since_step=since_step, replicas=replicas, weights=sample.weights)
                for sample in reading.samples().values()
            ]

        recorder.queue.put(Deferred(reading.measurement.ready, build))
