"""Fingerprints replicated weights one last time: when their model is dropped, or else at exit."""

import weakref
from typing import Any

from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety.guard import guarded
from rankwatch.schema.tensors import WEIGHT_FINAL
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.tensors.catalogue import Listing
from rankwatch.tensors.watched import Watched

_FINAL = "the final weights"


class FinalWeights(Probe):
    name = "final weight"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._source = torch_source(recorder)
        self._finalizer: weakref.finalize | None = None
        # A model made inside a function is gone by exit, so its replicated weights are held for exactly
        # as long as the model holds them too.
        self._held: list[Watched] = []
        self._listing: Listing | None = None
        self._written_at_last_update: Any = None

    def step_end(self, step: Step) -> None:
        if step.plan.weights and self.recorder.source is self._source:
            listing = self._source.weight_listing
            if listing is not self._listing or (listing is None and step.plan.details):
                self._listing = listing
                self._hold()
        if self._held:
            self._written_at_last_update = self._write_marks()

    def close(self) -> None:
        source = self.recorder.source
        if self._held:
            self._record()
        elif self.recorder.steps_done and self._finalizer is None:
            self._record_weights([weight for weight in source.weights() if weight.info.replicas])

    def _hold(self) -> None:
        if self._finalizer:
            self._finalizer.detach()
        self._held, self._finalizer = [], None
        holders = self._source.wrappers() or [root for _, root in self._source.roots]
        if not holders or (self.recorder.rank.placement.world_size or 1) == 1:
            return
        weights = [weight for weight in self._source.weights() if weight.info.replicas]
        # A hook of the user's may refer to the model, which would then never be freed.
        if weights and not any(weight.tensor._backward_hooks for weight in weights):
            self._held = weights
            self._finalizer = weakref.finalize(holders[0], guarded(self.part)(self._record))
            self._finalizer.atexit = False

    def _write_marks(self) -> Any:
        ends = (self._held[0], self._held[-1])
        return self._source.versions(ends), [(weight.tensor.dtype, weight.tensor.device) for weight in ends]

    def _record(self) -> None:
        rewritten = bool(self._held) and self._write_marks() != self._written_at_last_update
        held, self._held = self._held, []
        if rewritten:
            self.recorder.coverage.skip(_FINAL, "the job loaded or converted them after its last update")
        elif self._source.ranks_update_alike:
            self._record_weights(held)

    def _record_weights(self, weights: list[Watched]) -> None:
        if weights and self.recorder.is_open:
            self.recorder.tables.record(WEIGHT_FINAL, self.recorder.step.number, weights)
            self.recorder.coverage.count("final weights")
