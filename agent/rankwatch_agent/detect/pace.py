"""A job's steps in stretches, and where a stretch's time went."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.liveness import COMPILE, CPU_RUN, CPU_WAIT, EVALUATION, GC, Frame
from rankwatch.schema.steps import BACKWARD, COMPILED, DATA, FORWARD, OPTIMIZER, UNATTRIBUTED, StepRecord
from rankwatch_agent.detect.job import Job

# A step with one of these is not like the others.
ASIDES = (COMPILE, SAVE, LOAD, EVALUATION)
# How messages name the parts of a step.
PARTS = {
    DATA: "waiting for input",
    FORWARD: "in the forward pass",
    BACKWARD: "in the backward pass",
    OPTIMIZER: "in the optimizer",
    COMPILED: "in the compiled step",
    UNATTRIBUTED: "between the timed phases",
}
BEFORE_FORWARD = "before the forward pass"
_LEAST_SAMPLES = 5

# The step on which a straggler was last reported in a training, and its ranks.
straggler_reports: "weakref.WeakKeyDictionary[Job, tuple[int, list[int]]]" = weakref.WeakKeyDictionary()


class Pace(NamedTuple):
    """Per step."""

    seconds: float
    # Summed over the ranks, since each holds up the others.
    cpu_wait_s: float
    cpu_run_s: float
    gc_s: float
    # Grows at least as fast as the arithmetic does. Zero where the input is not seen.
    work: float
    # A row for each rank, and a column for each of PARTS.
    parts: NDArray[np.float64]

    @property
    def crowding(self) -> float:
        """How many times as long as on a free CPU the training threads took for their work."""
        return 1 + self.cpu_wait_s / self.cpu_run_s if self.cpu_run_s else 1.0

    @classmethod
    def of_step(cls, records: Sequence[StepRecord]) -> "Pace":
        parts = [
            [each.unattributed_s if part == UNATTRIBUTED else each.seconds.get(part, 0.0) for part in PARTS]
            for each in records
        ]
        # Attention grows with the square of the length.
        sizes = [(each.input_elements or 0) ** 2 / (each.samples or 1) for each in records]
        return cls(
            min(each.duration_s for each in records),
            sum(each.seconds.get(CPU_WAIT, 0.0) for each in records),
            sum(each.seconds.get(CPU_RUN, 0.0) for each in records),
            max(each.seconds.get(GC, 0.0) for each in records),
            max(sizes),
            np.array(parts),
        )

    @classmethod
    def mean(cls, paces: Sequence["Pace"]) -> "Pace":
        return cls._make(sum(values) / len(paces) for values in zip(*paces, strict=True))

    @classmethod
    def median(cls, paces: Iterable["Pace"]) -> "Pace":
        *numbers, parts = (np.median(values, axis=0) for values in zip(*paces, strict=True))
        return cls._make([*map(float, numbers), parts])


def busiest_line(profiles: Iterable[StackSamples], part: str | None) -> tuple[Frame, str, float] | None:
    """The line that most samples in that part of the step stood at, its phase, and its share of all."""
    phases: Mapping[str, tuple[str, ...]] = {DATA: (DATA, ""), UNATTRIBUTED: ("",)}
    counts: dict[tuple[Frame, str], int] = {}
    total = 0
    for profile in profiles:
        total += profile.samples
        for place in profile.places:
            if part is None or place.phase in phases.get(part, (part,)):
                counts[place.frame, place.phase] = counts.get((place.frame, place.phase), 0) + place.samples
    best = max(counts, key=counts.__getitem__, default=None)
    return (*best, counts[best] / total) if best and counts[best] >= _LEAST_SAMPLES else None


def spelt(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line} {frame.function}"
