"""Measures the gradients that each optimizer is about to apply."""

import math
from typing import Any

from rankwatch.schema.steps import GRADIENTS, StepRecord
from rankwatch.schema.tensors import GRADIENT
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step
from rankwatch.tensors import read_later


class Gradients(Probe):
    name = "gradient"
    work = GRADIENTS
    _counted_step: int | None = None
    # Read in that step, over all its optimizers.
    _tensors: dict[int, int]

    def before_update(self, step: Step, optimizer: Any) -> None:
        source = self.recorder.source
        listing, measurement = source.read_gradients(optimizer)
        unread_scale = source.gradient_scale(optimizer)
        scale = None if unread_scale is None else read_later(unread_scale)
        self.recorder.tables.put_listed(GRADIENT, step.number, listing, measurement, scale=scale)
        if not listing.infos:
            self.recorder.coverage.miss("gradients", source.why_no_gradients)
            return
        coverage = self.recorder.coverage
        if self._counted_step != self.recorder.steps_done:
            self._counted_step, self._tensors = self.recorder.steps_done, {}
            coverage.count("gradients")
        self._tensors[id(optimizer)] = len(listing.infos)
        coverage.tensors["gradients"] = max(coverage.tensors.get("gradients", 0), sum(self._tensors.values()))

        def add_to_norm(record: StepRecord) -> None:
            stats = measurement.stats()
            norm = math.hypot(*stats["norm"].tolist()) / (scale.value() if scale else 1)
            finite = not (stats["nans"].any() or stats["infs"].any())
            record.gradient_norm = math.hypot(record.gradient_norm or 0, norm) if finite else math.nan

        # A shard's norm is not the model's, and the user's own figure from before clipping is better.
        if step.gradient_norm is None and not listing.has_shards:
            step.defer(measurement, add_to_norm)
