"""What runs after a resume is what was saved: weights, optimizer state, rate, data and random streams."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.schema.environment import StepInputs
from rankwatch.schema.findings import Finding
from rankwatch.schema.history import Restored, StepTrace, weight_name
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.wording import abridged, and_more_tensors

_STEPS_WATCHED = 8
# One equal batch or state can be chance, as where a job looks at a sample before it trains.
_FEWEST_REPEATS = 2
# From one step to the next: a change of rate that a lost scheduler explains, and one that needs explaining.
_SMALL_JUMP, _LARGE_JUMP = 1.1, 1.5
# Before this step, a warm-up makes such jumps by itself.
_EARLY_STEPS = 4


class _Loss(NamedTuple):
    rule: str
    what: str
    advice: str


@dataclass
class _Watch:
    restored: Restored
    rates: list[float | None] = field(default_factory=list)
    steps: list[StepTrace] = field(default_factory=list)


class BadResume(Detector):
    wants = (Restored, StepRecord, StepInputs)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._watches: dict[int | None, _Watch] = {}
        self._has_reported = False

    def observe(self, source: Source, record: Restored | StepRecord | StepInputs) -> Iterator[Finding]:
        if isinstance(record, Restored):
            if record.is_resume and not self._has_reported:
                self._watches[source.rank] = _Watch(record)
        elif watch := self._watches.get(source.rank):
            if isinstance(record, StepInputs):
                watch.steps.append(StepTrace.of(record))
                return
            watch.rates.append(record.learning_rate)
            if len(watch.rates) >= _STEPS_WATCHED:
                yield from self._judge(source.rank)

    def finish(self) -> Iterator[Finding]:
        for rank in list(self._watches):
            yield from self._judge(rank)

    def _judge(self, rank: int | None) -> Iterator[Finding]:
        watch = self._watches.pop(rank)
        restored, save = watch.restored, watch.restored.saved.save
        same_layout = (restored.saved.world_size or 1) == self.job.world_size
        weights = list(_weights(restored)) if same_layout else []
        losses = [*weights, *_optimizer(restored), *_rate(watch), *_data(watch), *_random_streams(watch)]
        if not losses or self._has_reported:
            return
        self._has_reported = True
        seen = [loss.what for loss in losses]
        listed = seen[0] if len(seen) == 1 else f"{', '.join(seen[:-1])}, and {seen[-1]}"
        what = (
            f"{'the job resumes' if weights else 'weights continue'} from step {save.step} ({save.path}), but"
            f" {listed}. {' '.join(dict.fromkeys(loss.advice for loss in losses))}"
            " If this is meant, RANKWATCH_IGNORE=resume silences it."
        )
        rules = list(dict.fromkeys(loss.rule for loss in losses))
        evidence = {
            "rule": rules[0],
            "rules": rules,
            "path": save.path,
            "saved_step": save.step,
            "run": save.run,
        }
        yield self.finding("resume", "warning", [rank], restored.step, what, evidence)


def _weights(restored: Restored) -> Iterator[_Loss]:
    saved, now = restored.saved.state.weights, restored.state.weights
    shared = [key for key in now if key in saved]
    differing = [key for key in shared if now[key] != saved[key]]
    # Where all were loaded and most differ, the file held a cast or an average of them.
    not_loaded = set(restored.not_loaded)
    lost = differing if 2 * len(differing) <= len(shared) else [key for key in differing if key in not_loaded]
    if lost:
        names = and_more_tensors(weight_name(lost[0]), len(lost))
        yield _Loss(
            "weights_not_restored",
            f"{names} {'are' if len(lost) > 1 else 'is'} not as saved",
            "Look for load_state_dict(..., strict=False) with other names, or an initialisation after it.",
        )


def _optimizer(restored: Restored) -> Iterator[_Loss]:
    for name, count in restored.saved.state.optimizer_states.items():
        if count and restored.state.optimizer_states.get(name) == 0:
            yield _Loss(
                "optimizer_state_lost",
                f"{name}'s state is new",
                "Save optimizer.state_dict() and call optimizer.load_state_dict(); a distributed checkpoint"
                " fills only the state that exists, so take it from get_state_dict().",
            )


def _rate(watch: _Watch) -> Iterator[_Loss]:
    saved, now = watch.restored.saved.state, watch.restored.state
    rates = [rate for rate in watch.rates if rate is not None]
    if saved.learning_rate is None or not rates or watch.restored.saved.save.step < _EARLY_STEPS:
        return
    counts = saved.schedule_step, now.schedule_step
    began_again = counts[0] is not None and counts[1] is not None and counts[1] < counts[0] - 1
    if counts[1] and not began_again:
        # The schedule goes on, so any jump is its own.
        return
    # A loaded optimizer brings its rate for one step, and then a new schedule takes over.
    for at, (before, after) in enumerate(itertools.pairwise([saved.learning_rate, *rates[:2]])):
        later = rates[at : at + 3]
        warms_up = len(later) == 3 and later[0] < later[1] < later[2]
        if began_again:
            is_lost = after > _SMALL_JUMP * before or before > _SMALL_JUMP * after
        else:
            # A drop alone may be a decay that is due at this very step.
            is_lost = after > _LARGE_JUMP * before or (before > _LARGE_JUMP * after and warms_up)
        if is_lost:
            yield _Loss(
                "schedule_restarted",
                f"the rate went from {before:.3g} to {after:.3g}",
                "Call scheduler.load_state_dict(), or restore the step that the rate is computed from.",
            )
            return


def _data(watch: _Watch) -> Iterator[_Loss]:
    note = watch.restored.saved
    earlier = {one.batch: one.step for one in note.first_steps if one.batch is not None}
    repeats = [(one.step, earlier[one.batch]) for one in watch.steps if one.batch in earlier]
    if len({old for _, old in repeats}) >= _FEWEST_REPEATS and not note.batches_recur:
        yield _Loss(
            "data_repeated",
            "{} repeat the batches of {}".format(*_ranges(repeats)),
            "Save the position in the data, or skip the batches that were used.",
        )


def _random_streams(watch: _Watch) -> Iterator[_Loss]:
    note = watch.restored.saved
    earlier = {state: one.step for one in note.first_steps for state in one.random_states.items()}
    found = [
        (one.step, state) for one in watch.steps for state in one.random_states.items() if state in earlier
    ]
    repeats = [(step, earlier[state]) for step, state in found]
    if len({old for _, old in repeats}) >= _FEWEST_REPEATS and not note.random_states_recur:
        names = abridged(sorted({name for _, (name, _) in found}))
        yield _Loss(
            "random_stream_repeated",
            "{} draw the same random numbers ({names}) as {}".format(*_ranges(repeats), names=names),
            "Save and restore the generators' states, or add the step to the seed.",
        )


def _ranges(repeats: list[tuple[int, int]]) -> list[str]:
    return [f"steps {min(steps)} to {max(steps)}" for steps in zip(*repeats, strict=True)]
