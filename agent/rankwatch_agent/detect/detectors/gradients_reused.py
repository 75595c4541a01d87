"""A batch's gradients reach one update only."""

from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Backward, LoopEvents, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Round, Rounds, Rule, Tally, at, optimizer_in

_TIMES, _OF_UPDATES = 6, 24


class GradientsReused(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rounds = Rounds(self)
        self._never_cleared = Rule(self, "training_loop", "gradients_not_cleared")
        self._twice = Rule(self, "training_loop", "stepped_twice")
        self._kept, self._repeated, self._shared = (Tally(_OF_UPDATES) for _ in range(3))
        # The update that last followed a backward pass. Gradients set by hand may stay the same.
        self._fresh: Recent[tuple[int | None, int], Updated] = Recent(1024)

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        for round_ in self._rounds.of(source, record):
            previous, events, update = round_
            name = optimizer_in(record, update.optimizer)
            if self._kept.add(source, round_, _adds_to_applied(round_)) >= _TIMES:
                yield from self._never_cleared.broken(
                    [source.rank],
                    record.step,
                    f"backward{at(record, Backward)} has {_TIMES} times added to gradients that {name} had "
                    "already applied, so each batch counts in later updates too",
                    "Call optimizer.zero_grad() after each optimizer.step()",
                )
            has_backward = any(isinstance(event, Backward) for event in events)
            key = source.rank, update.optimizer
            is_repeat = not has_backward and self._fresh.get(key) is previous and _is_same(round_)
            if has_backward:
                self._fresh[key] = update
            if self._repeated.add(source, round_, is_repeat) >= _TIMES:
                yield from self._twice.broken(
                    [source.rank],
                    record.step,
                    f"{name} has {_TIMES} times stepped again on the same gradients{at(record, Updated)}",
                    "Call either optimizer.step() or scaler.step(optimizer), once for each backward pass",
                )
            if self._shared.add(source, round_, _is_shared(round_)) >= _TIMES:
                yield from self._twice.broken(
                    [source.rank],
                    record.step,
                    f"{name} has {_TIMES} times applied a gradient that another optimizer had just applied"
                    f"{at(record, Updated)}",
                    "Give each parameter, also a tied one, to one optimizer only",
                )


def _adds_to_applied(round_: Round) -> bool:
    """For any parameter: `model.zero_grad()` misses those that the optimizer holds beside the model's."""
    previous, events, update = round_
    if not (previous.after and update.before):
        return False
    applied = latest = previous.after.each
    for event in events:
        if isinstance(event, Backward):
            before, after = event.before.get(update.optimizer), event.after.get(update.optimizer)
            if not (before and after):
                return False
            latest = {key: after.each.get(key, 0) for key, _ in latest.items() & before.each.items()}
    return any(digest != applied[key] and key in update.before.each for key, digest in latest.items())


def _is_shared(round_: Round) -> bool:
    """Another optimizer has just applied one of these gradients."""
    now = round_.update.before
    for event in reversed(round_.events):
        if isinstance(event, Backward):
            break
        if isinstance(event, Updated) and now and event.after and event.after.each.items() & now.each.items():
            return True
    return False


def _is_same(round_: Round) -> bool:
    applied, now = round_.previous.after, round_.update.before
    return bool(applied and now and now.norm and applied.gradients == now.gradients)
