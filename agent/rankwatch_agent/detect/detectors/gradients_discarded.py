"""A batch's gradients reach an update before they are cleared."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Backward, Called, Clipped, Fetched, LoopEvents, Sample, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Round, Rounds, Rule, at, optimizer_in

# A long accumulation makes few updates, and loses many batches in each.
_BATCHES, _FEWEST_UPDATES = 12, 4


class _Pass(NamedTuple):
    inputs: frozenset[int]
    fetches_before: int
    rows: frozenset[int | None]
    # As in adversarial training, or where another model's output is the input.
    is_for_inputs: bool


class GradientsDiscarded(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rounds = Rounds(self)
        # By rank and optimizer: the updates in a row that lost batches.
        self._in_a_row: Recent[tuple[int | None, int], int] = Recent(1024)
        # And the batches that loaders gave for the latest update.
        self._batches: Recent[tuple[int | None, int], int] = Recent(1024)
        self._rule = Rule(self, "training_loop", "gradients_discarded")

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        for round_ in self._rounds.of(source, record):
            key = source.rank, round_.update.optimizer
            batches = [event for event in round_.events if isinstance(event, Fetched)]
            # A loader that fetches ahead gives one batch less at the end of an epoch.
            is_single = len(batches) == 1 and self._batches.get(key, 1) <= 1
            self._batches[key] = len(batches)
            lost, kept = _lost_and_kept(round_, batches[0] if is_single else None)
            updates = self._in_a_row[key] = self._in_a_row.get(key, 0) + 1 if lost else 0
            if updates >= _FEWEST_UPDATES and updates * lost >= _BATCHES:
                yield from self._rule.broken(
                    [source.rank],
                    record.step,
                    f"the gradients of {f'{lost} of {lost + kept} batches' if kept else 'every batch'} were "
                    f"cleared between backward{at(record, Backward)} and the step of "
                    f"{optimizer_in(record, round_.update.optimizer)}, {updates} updates in a row",
                    "Call zero_grad() only after optimizer.step()",
                    batches_lost=lost,
                    batches_kept=kept,
                )


def _lost_and_kept(round_: Round, only_batch: Fetched | None) -> tuple[int, int]:
    """The backward passes whose batch had no part in the update, and those whose batch had."""
    _, events, update = round_
    number, fetches = update.optimizer, 0
    calls: list[Called] = []
    held: list[_Pass] = []
    cleared: list[_Pass] = []
    # As the last backward pass left them, and as clipping or the update found them.
    left: Sample | None = None
    found: Sample | None = None
    for event in events:
        if isinstance(event, Fetched):
            fetches += 1
        elif isinstance(event, Called):
            calls.append(event)
        elif isinstance(event, Clipped):
            found = found or event.before.get(number)
        elif isinstance(event, Updated):
            # The passes so far were for another optimizer, as a generator's are that cross its critic.
            held = [] if event.before is None or event.before.norm else held
        elif (before := event.before.get(number)) and (left := event.after.get(number)):
            # Sharpness-aware training and meta-learning use gradients to move the weights for a while.
            if not update.before or left.weights != update.before.weights:
                return 0, 0
            if not before.norm:
                cleared += () if any(other.norm for other in event.before.values()) else held
                held = []
            if left.norm and left.gradients != before.gradients:
                inputs = frozenset(call.inputs for call in calls if call.inputs is not None)
                rows = frozenset(call.rows for call in calls)
                held.append(_Pass(inputs, fetches, rows, any(call.inputs_need_gradient for call in calls)))
            calls, found = [], None
    if not (left and (found := found or update.before)):
        return 0, 0
    if not found.norm:
        others_learn = any(isinstance(each, Updated) and each.before and each.before.norm for each in events)
        return 0 if others_learn else len(held), 0
    # Otherwise the job has put gradients of its own making there, and may have saved those that it cleared.
    is_unscaled = update.loss_scale and math.isclose(found.norm * update.loss_scale, left.norm, rel_tol=1e-3)
    if not held or not (found.gradients == left.gradients or is_unscaled):
        return 0, 0
    # Passes over the whole of the one batch are over views of it, as with an attack on its embeddings.
    whole = {shape[0] for _, shape in only_batch.tensors if shape} if only_batch else set()
    cleared = [one for one in cleared if whole.isdisjoint(one.rows)]
    return sum(all(_differ(one, other) for other in held) for one in cleared), len(held)


def _differ(cleared: _Pass, held: _Pass) -> bool:
    if cleared.is_for_inputs:
        return False
    if cleared.inputs and held.inputs:
        return cleared.inputs.isdisjoint(held.inputs)
    return cleared.fetches_before != held.fetches_before
