"""A run's history as the report tells it: each training in each attempt, and the save to go on from."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch_agent.analysis.history import GOOD, History, TrainingKey
from rankwatch_agent.analysis.saves import Save, last_good, where_to_resume
from rankwatch_agent.analysis.wording import counted

_MAX_WAYS_BACK = 6


@dataclass(frozen=True)
class Part:
    """One training, as far as one attempt took it."""

    key: TrainingKey
    line: int
    # Empty where the run has one attempt and one training.
    label: str
    first_step: int
    last_step: int
    start_ns: int
    origin: str
    # "critical", "warning" or "clean", and the same in words.
    tone: str
    state: str
    # The first step whose state is not known to be good.
    bad_from: int | None


class WayBack(NamedTuple):
    line: int
    save: Save | None
    why: str


class Labels:
    """Names a training of an attempt by what tells it from the run's others."""

    def __init__(self, history: History) -> None:
        self.line = history.timeline.line
        keys = history.timeline.trainings
        self.lines = sorted({self.line(key) for key in keys})
        self._has_attempts = any(key.attempt for key in keys)

    def __call__(self, key: TrainingKey) -> str:
        words = [f"attempt {key.attempt}"] * (self._has_attempts or key.attempt > 0)
        return ", ".join(words + [f"training {self.line(key)}"] * (len(self.lines) > 1))


def key_of(finding: Finding) -> TrainingKey:
    return TrainingKey(finding.attempt, finding.training)


def parts_of(history: History, labels: Labels, findings: list[Finding]) -> list[Part]:
    kinds: dict[TrainingKey, dict[str, str]] = {}
    for finding in findings:
        if finding.severity != "info":
            kinds.setdefault(key_of(finding), {}).setdefault(finding.kind, finding.severity)
    parts = []
    for key, training in sorted(history.timeline.trainings.items()):
        alarms = kinds.get(key, {})
        tone = "critical" if "critical" in alarms.values() else "warning" if alarms else "clean"
        state, bad_from = _state(history, key)
        state = "; ".join(filter(None, (", ".join(alarms), state))) or "no alarm"
        tone = "warning" if tone == "clean" and bad_from is not None else tone
        steps = training.first_step, training.last_step
        origin = _origin(history, key)
        parts.append(
            Part(key, labels.line(key), labels(key), *steps, training.start_ns, origin, tone, state, bad_from)
        )
    return parts


def _origin(history: History, key: TrainingKey) -> str:
    training = history.timeline.trainings[key]
    if not training.restores:
        return "a save that is not known" if training.first_step else "step 0"
    restored = training.restores[0]
    save = restored.saved.save
    whose = f"attempt {save.attempt}" if save.run == history.timeline.run else f"run {save.run}"
    return f"{save.path} (step {save.step} of {whose}{'' if restored.is_resume else ', weights only'})"


def _state(history: History, key: TrainingKey) -> tuple[str, int | None]:
    training = history.timeline.trainings[key]
    loaded_ns = max((one.time_ns for one in training.restores[:1]), default=training.start_ns)
    if (inherited := history.standing(key, -1, loaded_ns)) != GOOD:
        return f"{inherited.word} from the start: {inherited.reason}", training.first_step
    if not (spoilt := history.spoilt.get(key)):
        return "", None
    good, bad = min(one.good_step for one in spoilt), min(one.spoilt_step for one in spoilt)
    words = [f"good to step {good}"] * (good >= training.first_step)
    words += [f"in doubt from {good + 1}"] * (good + 1 < bad)
    words += [f"spoilt from {bad:.0f}"] * (bad < math.inf)
    return ", ".join(words), max(good + 1, training.first_step)


def ways_back(history: History, parts: list[Part], saves: list[Save]) -> list[WayBack]:
    """For each training that saved or went wrong. Of a long sweep, those that went wrong come first."""
    broken = {part.line for part in parts if part.tone == "critical"}
    lines = sorted(broken | {save.line for save in saves}, key=lambda line: (line not in broken, line))
    ways = []
    for line in lines[:_MAX_WAYS_BACK]:
        own = [save for save in saves if save.line == line]
        good = last_good(own)
        ways.append(WayBack(line, good, _why(history, good, own) if good else where_to_resume(own)))
    return ways


def _why(history: History, good: Save, saves: list[Save]) -> str:
    files = "Its files were verified" if good.verdict == "valid" else "Its files are complete"
    faults = [spoilt.finding for spoilt in history.spoilt.get(good.key, ())]
    if faults:
        fault = faults[0].kind + ("" if faults[0].step is None else f" at step {faults[0].step}")
        sentences = [f"{files}, and it holds the state from before {fault}."]
    else:
        sentences = [f"{files}, and no finding has spoilt the steps that led to it."]
    later = Counter(
        save_state(save)[0]
        for save in saves
        if save.holds_weights
        and save.start_ns > good.start_ns
        and (save.key, save.step) != (good.key, good.step)
    )
    if later:
        counts = ", ".join(f"{count:,} {word}" for word, count in later.items())
        sentences.append(f"Passed over: {counted(later.total(), 'later save')} ({counts}).")
    else:
        sentences.append("No save is newer.")
    if not good.can_resume:
        sentences.append("It does not hold all that a resume needs, and no good save does.")
    return " ".join(sentences)


def save_state(save: Save) -> tuple[str, str, str]:
    """A word, its tone and the reason. A save that is gone gets no verdict: its path may hold another now."""
    word = save.verdict if save.problems else save.standing.word
    reason = next(iter(save.problems), save.standing.reason) or ""
    if save.location is None:
        gone = "not visible from here" if save.is_out_of_sight else "written over"
        return gone, "", f"it was {word}: {reason}" if reason else ""
    if reason:
        return word, "warning" if word == "in doubt" else "critical", f"do not resume: {reason}"
    if not save.good:
        return save.verdict, "warning", "its files were not found to be complete"
    return "good", "clean", "" if save.holds_weights else "it holds no weights"
