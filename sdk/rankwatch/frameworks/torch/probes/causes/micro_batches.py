"""Counts what each step trains on, and records its micro-batches where the step stands out."""

import functools
import itertools
import math
import operator
from collections import Counter

import torch

from rankwatch.frameworks.torch.probes.causes.kept_batches import Copies
from rankwatch.frameworks.torch.probes.causes.passes import Pass, passes
from rankwatch.frameworks.torch.probes.causes.values import Outline
from rankwatch.probes.standing_out import StandingOut
from rankwatch.schema.causes import MicroBatch
from rankwatch.schema.findings import Finding
from rankwatch.schema.steps import StepRecord
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

_MAX_INDICES = 4096
_TOKEN_TYPES = (torch.int64, torch.int32)


class MicroBatches(Probe):
    name = "micro-batch"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._passes = passes(recorder)
        self._passes.loaders.follow_samplers()
        self._kept = self._passes.kept
        self._standing_out = StandingOut()
        # By training.
        self._passes_done: Counter[int] = Counter()

    def step_end(self, step: Step) -> None:
        seen, copies = self._passes, self._kept.end_step() if self._kept else []
        complete = functools.partial(self._complete, self.recorder.training, seen.outlines, seen.done, copies)
        seen.outlines, seen.done = [], []
        step.defer(None, complete)

    def _complete(
        self, training: int, outlines: list[Outline], done: list[Pass], copies: Copies, record: StepRecord
    ) -> None:
        _count(outlines or [fetched.outline for fetched, _ in done if fetched and fetched.outline], record)
        first = self._passes_done[training]
        self._passes_done[training] += len(done)
        if self._kept:
            self._kept.release(copies)
        height = self._standing_out.judge(training, record)
        if height and done:
            room = _MAX_INDICES // len(done)
            record.micro_batches = [
                _describe(at, first + at, each, room, record) for at, each in enumerate(done)
            ]
        if self._kept and height == "leap":
            record.batch_file = self._kept.save(training, record.step, copies)

    def new_findings(self, findings: list[Finding]) -> None:
        if self._kept:
            self._kept.claim(findings)


def _count(outlines: list[Outline], record: StepRecord) -> None:
    if not outlines or not outlines[0][0]:
        return
    first, dtype = outlines[0]
    samples = elements = 0
    for shape, kind in outlines:
        # A second model's input, such as a generator's noise, is no further sample.
        if len(shape) == len(first) and kind == dtype:
            samples += shape[0]
            elements += math.prod(shape)
    record.samples, record.input_elements = samples, elements
    if dtype in _TOKEN_TYPES and len(first) == 2:
        record.tokens = elements


def _describe(number: int, position: int, one: Pass, room: int, record: StepRecord) -> MicroBatch:
    fetched, later = one
    loss = later.value() / (record.loss_scale or 1) if later else None
    if fetched is None:
        return MicroBatch(number, position, loss=loss)
    sampled = fetched.indices
    try:
        is_many = hasattr(sampled, "__len__")
        indices = list(map(operator.index, itertools.islice(sampled, room) if is_many else [sampled]))
    except TypeError:
        # A stream's sampler gives None, and a user's may give any keys.
        indices = []
    return MicroBatch(number, fetched.position, True, [each for each in indices if abs(each) < 2**63], loss)
