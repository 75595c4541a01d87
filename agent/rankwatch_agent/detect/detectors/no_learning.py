"""Weights move: the rate, the loss and the gradients do not stay exactly zero on every step for long."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import LoopEvents, StepDigests, Updated
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Rule

_STEPS = 32
# Where rewards are sparse, zero gradients come in runs. A first one needs more, and a later one far more.
_FIRST_STEPS, _LATER_STEPS, _TIMES_THE_LONGEST = 48, 200, 10
# A schedule may reach zero a little before the end: this share of the steps so far, up to a limit.
_END_OF_A_DECAY, _LONGEST_END = 0.25, 1000
# A step's record tells of the first group and the first layers only, so this many updates must confirm it.
_CONFIRMED = 3
_CONVERGED = 0.05
# A job too short for those counts is judged at its end, if it had this many such steps.
_STEPS_BY_THE_END = 16
# A model that runs without gradients in this share of the steps makes rollouts, whose rewards may be sparse.
_ROLLOUTS = 0.25


@dataclass
class _Rank:
    steps: int = 0
    # Steps in a row, and how many updates among them were seen whole.
    zero_rate: int = 0
    zero_rate_seen: int = 0
    zero_gradients: int = 0
    zero_gradients_seen: int = 0
    longest_before: int = 0
    first_loss: float | None = None
    last_loss: float = 0.0
    # An update of the step under way had a rate, or gradients.
    has_rate: bool = False
    has_gradients: bool = False
    # A policy's loss can be zero while its gradients are not.
    loss_is_telling: bool = True
    steps_seen_whole: int = 0
    steps_with_inference: int = 0
    # By optimizer, at its latest update.
    weights: Recent[int, int] = field(default_factory=Recent)
    latest: StepRecord | None = None

    @property
    def makes_rollouts(self) -> bool:
        return self.steps_with_inference >= _ROLLOUTS * max(self.steps_seen_whole, _STEPS_BY_THE_END)


class NoLearning(Detector):
    wants = (StepRecord, LoopEvents, StepDigests)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ranks: dict[int | None, _Rank] = defaultdict(_Rank)
        self._rate = Rule(self, "no_learning", "zero_rate")
        self._loss = Rule(self, "no_learning", "zero_loss")
        self._gradients = Rule(self, "no_learning", "zero_gradients")

    def observe(self, source: Source, record: StepRecord | LoopEvents | StepDigests) -> Iterator[Finding]:
        if not is_first_replica(self.job, source.rank):
            return
        state = self._ranks[source.rank]
        if isinstance(record, StepDigests):
            state.steps_seen_whole += 1
            state.steps_with_inference += record.has_inference
            return
        if isinstance(record, LoopEvents):
            for update in (event for event in record.events if isinstance(event, Updated)):
                state.has_rate |= update.rates != (0, 0)
                if before := update.before:
                    # Some optimizers find a step size of their own.
                    state.has_rate |= state.weights.get(update.optimizer, before.weights) != before.weights
                    state.weights[update.optimizer] = before.weights
                state.has_gradients |= bool(before and before.norm)
                state.zero_rate_seen += 1
            return
        if not record.skipped:
            state.steps, state.latest = state.steps + 1, record
            yield from self._judge_rate(source.rank, record, state)
            yield from self._judge_gradients(source.rank, record, state)
        state.has_rate = state.has_gradients = False

    def finish(self) -> Iterator[Finding]:
        for rank, state in self._ranks.items():
            if (latest := state.latest) is None:
                continue
            # After a resume, the steps before it count too.
            is_most = state.zero_rate >= max(_STEPS_BY_THE_END, latest.step / 2)
            if is_most and state.zero_rate_seen >= _CONFIRMED:
                yield from self._report_rate(rank, latest, state)
            fewest = _FIRST_STEPS if state.makes_rollouts else _STEPS_BY_THE_END
            if state.zero_gradients == state.steps >= fewest and state.zero_gradients_seen >= _CONFIRMED:
                yield from self._report_gradients(rank, latest, state)

    def _judge_rate(self, rank: int | None, record: StepRecord, state: _Rank) -> Iterator[Finding]:
        if record.learning_rate != 0 or state.has_rate:
            state.zero_rate = state.zero_rate_seen = 0
            return
        state.zero_rate += 1
        since = record.step - state.zero_rate + 1
        patience = max(_STEPS, min(_END_OF_A_DECAY * since, _LONGEST_END))
        if state.zero_rate >= patience and state.zero_rate_seen >= _CONFIRMED:
            yield from self._report_rate(rank, record, state)

    def _report_rate(self, rank: int | None, record: StepRecord, state: _Rank) -> Iterator[Finding]:
        since = record.step - state.zero_rate + 1
        return self._rate.broken(
            [rank],
            record.step,
            f"the learning rate has been exactly zero on every step since step {since}",
            "Check that scheduler.step() is called once for each update, and the schedule's total steps",
            since_step=since,
        )

    def _judge_gradients(self, rank: int | None, record: StepRecord, state: _Rank) -> Iterator[Finding]:
        norms = [norm for norm in (record.gradient_norm, record.local_gradient_norm) if norm is not None]
        loss = record.loss
        state.loss_is_telling &= not (loss == 0 and (state.has_gradients or any(norms)))
        is_empty = loss == 0 and state.loss_is_telling
        if state.has_gradients or any(norms) or not (norms or is_empty):
            state.longest_before = max(state.longest_before, state.zero_gradients)
            state.zero_gradients = state.zero_gradients_seen = 0
            state.last_loss = abs(loss or 0.0)
            state.first_loss = state.first_loss or state.last_loss
            return
        state.zero_gradients += 1
        state.zero_gradients_seen += record.gradient_norm == 0 or is_empty
        if state.longest_before or state.makes_rollouts:
            patience = max(_LATER_STEPS, _TIMES_THE_LONGEST * state.longest_before)
        else:
            patience = _STEPS if state.steps - state.zero_gradients >= _STEPS // 4 else _FIRST_STEPS
        if state.zero_gradients >= patience and state.zero_gradients_seen >= _CONFIRMED:
            yield from self._report_gradients(rank, record, state)

    def _report_gradients(self, rank: int | None, record: StepRecord, state: _Rank) -> Iterator[Finding]:
        loss, since = record.loss, record.step - state.zero_gradients + 1
        has_converged = state.last_loss < _CONVERGED * (state.first_loss or 0)
        what = "the loss and all gradients have" if loss == 0 else "all gradients have"
        is_empty = loss is not None and (loss == 0 or math.isnan(loss))
        yield from (self._loss if loss == 0 else self._gradients).broken(
            [rank],
            record.step,
            f"{what} been exactly zero on every step since step {since}",
            "Check that masking or truncation leaves some labels, and that rewards differ"
            if is_empty
            else "Look for a factor of zero, a clamp or a saturated activation on the way to the loss",
            "info" if has_converged else "warning",
            since_step=since,
        )
