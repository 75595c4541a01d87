"""The one model of a run's history: its trainings, what each went on from, and which steps are spoilt.

The state "at step N" is that after N updates: what a save at step N holds, and what a check at step N reads.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from rankwatch.schema.checkpoints import SAVE
from rankwatch.schema.findings import Finding
from rankwatch.schema.history import Restored, SaveId
from rankwatch.schema.liveness import RankEnd
from rankwatch.schema.records import Record, Source
from rankwatch.schema.steps import DETAILS, REPLAY, STATE, WEIGHTS, StepRecord
from rankwatch.schema.tensors import STATE_BEFORE, WEIGHT_BEFORE, WEIGHT_FINAL, WEIGHT_SAVED
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import Run

# These stop a job and leave its weights as they were.
_HARMLESS_KINDS = ("hang", "rank_failure")
# Where a step finds the state that it was handed, before it computes anything.
_BEFORE_THE_STEP = (WEIGHT_BEFORE, WEIGHT_SAVED, WEIGHT_FINAL, STATE_BEFORE)
# For a finding that does not say when all was last well: the work that would have shown it earlier.
_SHOWN_BY = {"recompute_mismatch": REPLAY, "optimizer_state": DETAILS, "loss_scale": STATE}
_NON_FINITE_SAVE = ("non_finite", "last_good_lost")
# The evidence in which a finding says when all was last well, and the kinds that need none.
_STATED = ("last_agreed_step", "first_step_in_doubt")
_FOUND_AT_ONCE = ("non_finite", "weight_corruption", "checkpoint")
_MAX_RUNS_FOLLOWED = 50
_NO_WORK: frozenset[str] = frozenset()


class TrainingKey(NamedTuple):
    attempt: int
    training: int


# A week's run asks for the same few keys millions of times.
_key = functools.lru_cache(maxsize=256)(TrainingKey)


class Standing(NamedTuple):
    """Of the state that a save holds, however intact its files are."""

    word: Literal["good", "in doubt", "spoilt"]
    reason: str | None = None


GOOD = Standing("good")


def worst(*standings: Standing) -> Standing:
    return max(standings, key=lambda one: ("good", "in doubt", "spoilt").index(one.word), default=GOOD)


@dataclass
class Training:
    """One training, as far as one attempt took it."""

    start_ns: int
    first_step: int
    # Rank -> the last step that it finished.
    last_steps: dict[int | None, int] = field(default_factory=dict)
    restores: list[Restored] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        return max(self.last_steps.values(), default=self.first_step)

    def steps(self, rank: int | None) -> int:
        return self.last_steps[rank] - self.first_step + 1 if rank in self.last_steps else 0


class Timeline:
    """A run's trainings. It takes records as they come, in any order of ranks."""

    wants = (StepRecord, RankEnd, Restored)

    def __init__(self, run: str = "") -> None:
        self.run = run
        self.trainings: dict[TrainingKey, Training] = {}
        self._under_way: dict[tuple[int, int | None], TrainingKey] = {}

    def add(self, source: Source, record: Record) -> None:
        self.run = source.run
        key = _key(source.attempt, source.training)
        if isinstance(record, StepRecord):
            self._under_way[source.attempt, source.rank] = key
            self._add_step(key, source.rank, record.step, record.start_ns)
        elif isinstance(record, Restored):
            self._training(key, record.step, record.time_ns).restores.append(record)
        elif isinstance(record, RankEnd):
            # A rank that was killed has finished more steps than it could send.
            for brief in record.last_steps:
                key = self.under_way(source)
                if key not in self.trainings or brief.start_ns >= self.trainings[key].start_ns:
                    self._add_step(key, source.rank, brief.step, brief.start_ns)

    def under_way(self, source: Source) -> TrainingKey:
        return self._under_way.get((source.attempt, source.rank), TrainingKey(source.attempt, 0))

    def repeated_from(self, key: TrainingKey) -> float:
        """The step from which a later attempt did this training's work again."""
        later = (other for other in self.trainings if other.attempt > key.attempt)
        return min(
            (self.trainings[other].first_step for other in later if self.line(other) == self.line(key)),
            default=math.inf,
        )

    def line(self, key: TrainingKey) -> int:
        """The number that a training had when it first began, which a resume in another attempt keeps."""
        training = self.trainings.get(key)
        for restored in training.restores if training else ():
            save = restored.saved.save
            if restored.is_resume and save.run == self.run and save.attempt < key.attempt:
                return self.line(TrainingKey(save.attempt, save.training))
        return key.training

    def _add_step(self, key: TrainingKey, rank: int | None, step: int, start_ns: int) -> None:
        training = self._training(key, step, start_ns)
        if step >= training.last_steps.get(rank, step):
            training.last_steps[rank] = step

    def _training(self, key: TrainingKey, step: int, time_ns: int) -> Training:
        training = self.trainings.get(key) or self.trainings.setdefault(key, Training(time_ns, step))
        if time_ns < training.start_ns:
            training.start_ns = time_ns
        if step < training.first_step:
            training.first_step = step
        return training


@dataclass
class Spoilt:
    """What one finding says of its training: good up to `good_step`, spoilt from `spoilt_step`."""

    finding: Finding
    good_step: int
    spoilt_step: float
    # When the state moved on from `good_step`: for files of which the record knows only the time.
    good_ns: int = 0

    def standing(self, step: int) -> Standing:
        finding = self.finding
        fault = finding.kind + ("" if finding.step is None else f" at step {finding.step}")
        if step <= self.good_step:
            return GOOD
        if step >= self.spoilt_step:
            return Standing("spoilt", f"it was saved after {fault}")
        if self.good_step < 0:
            return Standing("in doubt", f"no clean check came between it and {fault}")
        return Standing(
            "in doubt", f"it was saved after step {self.good_step}, the last clean check before {fault}"
        )


class History:
    def __init__(
        self,
        run: Run,
        descendants: tuple[Path, ...] = (),
        records: Iterable[tuple[Source, Record]] | None = None,
    ) -> None:
        """`descendants`: the runs whose ancestry has led here.

        `records`: all that `Timeline` wants, from a caller that reads them anyway.
        """
        self.run = run
        self.timeline = Timeline(run.name)
        self.gaps = run.gaps()
        self.spoilt: dict[TrainingKey, list[Spoilt]] = defaultdict(list)
        self._descendants = (*descendants, run.path.resolve())
        self._others: dict[str, History | None] = {}
        self._inherited: dict[SaveId, Standing] = {}
        findings = list(filter(_harms_training, run.findings()))
        # Step -> when it ended, and the kinds of work that some rank left out of it.
        steps: dict[TrainingKey, dict[int, tuple[int, frozenset[str]]]] = {
            TrainingKey(finding.attempt, finding.training): {} for finding in findings
        }
        works = {_SHOWN_BY.get(finding.kind, WEIGHTS) for finding in findings}
        for source, record in run.records(*Timeline.wants) if records is None else records:
            self.timeline.add(source, record)
            own = steps.get(_key(source.attempt, source.training)) if steps else None
            if own is not None and isinstance(record, StepRecord):
                end_ns, left_out = own.get(record.step) or (record.end_ns, _NO_WORK)
                for work in works:
                    if work not in left_out and not record.planned(work):
                        left_out = left_out | {work}
                own[record.step] = end_ns, left_out
        for finding in findings:
            key = TrainingKey(finding.attempt, finding.training)
            self.spoilt[key].append(_spoilt_by(finding, steps[key]))

    def standing(self, key: TrainingKey, step: int, time_ns: int) -> Standing:
        """Of what this training held at that step and time."""
        training = self.timeline.trainings.get(key)
        restores = [one for one in (training.restores if training else ()) if one.time_ns <= time_ns]
        return worst(
            *(spoilt.standing(step) for spoilt in self.spoilt.get(key, ())),
            *(self._inherited_from(restored.saved.save) for restored in restores),
            self._in_gap(key.attempt, time_ns),
        )

    def standing_at(self, time_ns: int) -> Standing:
        """Of a file that the record does not know: that of the training which was under way then."""
        begun = {key: one.start_ns for key, one in self.timeline.trainings.items() if one.start_ns <= time_ns}
        key = max(begun, key=begun.__getitem__, default=TrainingKey(0, 0))
        found = [
            spoilt.standing(spoilt.good_step + 1)._replace(word="in doubt")
            for spoilt in self.spoilt.get(key, ())
            if begun and spoilt.good_ns < time_ns
        ]
        # An attempt that stored nothing at all has no training to go by.
        attempts = {gap.attempt for gap in self.gaps if gap.attempt >= key.attempt}
        return worst(*found, self.standing(key, -1, time_ns), *(self._in_gap(of, time_ns) for of in attempts))

    def _in_gap(self, attempt: int, time_ns: int) -> Standing:
        for gap in self.gaps:
            if gap.attempt == attempt and gap.since_ns <= time_ns:
                return Standing("in doubt", f"it was saved after the run's record broke off: {gap.why}")
        return GOOD

    def standing_of(self, save: SaveId) -> Standing:
        """By the record of the run that made it: this one, or one beside it."""
        history = self if save.run == self.timeline.run else self._other(save.run)
        key = TrainingKey(save.attempt, save.training)
        return history.standing(key, save.step, save.start_ns) if history else GOOD

    def _inherited_from(self, save: SaveId) -> Standing:
        if save not in self._inherited:
            # Stands while the ancestors are looked at, so that a record that names itself ends the search.
            self._inherited[save] = GOOD
            if (found := self.standing_of(save)) != GOOD:
                self._inherited[save] = inherited(found, save.path)
        return self._inherited[save]

    def _other(self, name: str) -> "History | None":
        if name not in self._others:
            path, self._others[name] = self.run.path.resolve().parent / Path(name).name, None
            if (
                path.is_dir()
                and path not in self._descendants
                and len(self._descendants) < _MAX_RUNS_FOLLOWED
            ):
                try:
                    self._others[name] = History(Run(path), self._descendants)
                except CommandError:
                    return None
        return self._others[name]


def inherited(ancestor: Standing, path: str) -> Standing:
    return Standing(ancestor.word, f"its training went on from {path}, which is {ancestor.word}")


def _harms_training(finding: Finding) -> bool:
    if finding.kind == "checkpoint" and finding.evidence.get("operation") == SAVE:
        # A damaged file says nothing of the weights that it was made from.
        return finding.severity == "critical" and finding.evidence.get("cause") in _NON_FINITE_SAVE
    return finding.severity == "critical" and finding.kind not in _HARMLESS_KINDS


def needs_every_step(findings: list[Finding]) -> bool:
    """Whether a save's standing rests on which steps each rank checked."""
    return not all(map(_dates_itself, filter(_harms_training, findings)))


def _dates_itself(finding: Finding) -> bool:
    is_stated = any(name in finding.evidence for name in _STATED)
    return finding.step is not None and (is_stated or finding.kind in _FOUND_AT_ONCE)


def _spoilt_by(finding: Finding, steps: dict[int, tuple[int, frozenset[str]]]) -> Spoilt:
    """Each kind on its own evidence."""
    evidence, step = finding.evidence, finding.step
    stated = [evidence[name] for name in _STATED if name in evidence]
    if step is not None and stated:
        good_step, spoilt_step = -1 if stated[0] is None else stated[0], float(step)
        # Wrong arithmetic in a step reaches the state after it.
        spoilt_step += "last_agreed_step" not in evidence
    elif step is not None and finding.kind in _FOUND_AT_ONCE:
        # A NaN does not hide, and a flip is found between the two readings on either side of it.
        in_the_step = finding.kind == "non_finite" and evidence.get("first_seen_in") not in _BEFORE_THE_STEP
        good_step, spoilt_step = step - 1 + in_the_step, step + in_the_step
    else:
        work = _SHOWN_BY.get(finding.kind, WEIGHTS)
        clean = (
            number
            for number, (end_ns, left_out) in steps.items()
            if work not in left_out and (end_ns < finding.time_ns if step is None else number < step)
        )
        good_step, spoilt_step = max(clean, default=-1), math.inf if step is None else step + 1
    ends = (end_ns for number, (end_ns, _) in steps.items() if number <= good_step)
    return Spoilt(finding, good_step, spoilt_step, max(ends, default=0))
