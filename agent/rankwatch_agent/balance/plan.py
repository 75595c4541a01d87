"""A split of the body over a schedule's slots, and the time and memory that it comes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from rankwatch_agent.balance.costs import NONE, Costs, Layer
from rankwatch_agent.balance.schedule import Schedule

# The solver meets its constraints only to about this share.
_MEMORY_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Problem:
    costs: Costs
    schedule: Schedule
    limit_mb: float

    def ends_in(self, slot: int) -> list[Layer]:
        """What the slot holds besides body layers."""
        return [self.costs.head] * (slot == 0) + [self.costs.tail] * (slot == self.schedule.slots - 1)

    def fixed_mb(self, stage: int, held: Sequence[int]) -> float:
        """The stage's memory without body layers, while each of its chunks holds `held` micro-batches."""
        return self.costs.constant_mb + sum(
            layer.memory_mb(NONE, count)
            for slot, count in zip(self.schedule.slots_of(stage), held, strict=True)
            for layer in self.ends_in(slot)
        )

    def excess_mb(self, peak_mb: float) -> float:
        return max(0.0, peak_mb - self.limit_mb * (1 + _MEMORY_TOLERANCE))

    @property
    def even_sizes(self) -> list[int]:
        """The first slots take the remainder."""
        share, rest = divmod(len(self.costs.body), self.schedule.slots)
        return [share + (slot < rest) for slot in range(self.schedule.slots)]


@dataclass(frozen=True)
class Plan:
    problem: Problem
    # The number of body layers in each slot, and the kind of recomputation of each body layer.
    sizes: Sequence[int]
    kinds: Sequence[str]

    @cached_property
    def spans(self) -> list[range]:
        return spans_of(self.sizes)

    def _body_of(self, slot: int) -> list[tuple[Layer, str]]:
        return [(self.problem.costs.body[index], self.kinds[index]) for index in self.spans[slot]]

    @cached_property
    def durations(self) -> np.ndarray:
        slots = [
            self._body_of(slot) + [(layer, NONE) for layer in self.problem.ends_in(slot)]
            for slot in range(len(self.sizes))
        ]
        forward = [sum(layer.forward for layer, _ in slot) for slot in slots]
        return np.array(forward + [sum(layer.backward_with(kind) for layer, kind in slot) for slot in slots])

    @cached_property
    def step_time(self) -> float:
        return float(self.problem.schedule.end_times(self.durations)[-1])

    @cached_property
    def stage_times(self) -> list[float]:
        """Forward and backward of one micro-batch on each stage."""
        return self.durations.reshape(-1, self.problem.schedule.stages).sum(axis=0).tolist()

    @property
    def bubble(self) -> float:
        """The share of the step in which the average stage is idle."""
        busy = float(np.mean(self.stage_times)) * self.problem.schedule.micro_batches
        return max(0.0, 1 - busy / self.step_time)

    @cached_property
    def memory_mb(self) -> list[float]:
        """The peak of each stage."""
        return [
            max(self._memory_mb(stage, held) for held in moments)
            for stage, moments in enumerate(self.problem.schedule.peaks)
        ]

    def _memory_mb(self, stage: int, held: Sequence[int]) -> float:
        return self.problem.fixed_mb(stage, held) + sum(
            layer.memory_mb(kind, count)
            for slot, count in zip(self.problem.schedule.slots_of(stage), held, strict=True)
            for layer, kind in self._body_of(slot)
        )

    @property
    def fits(self) -> bool:
        return not self.problem.excess_mb(max(self.memory_mb))

    def count(self, *kinds: str) -> list[int]:
        """For each slot, its layers of these kinds."""
        return [sum(self.kinds[index] in kinds for index in span) for span in self.spans]

    def by_chunk(self, per_slot: Sequence[int]) -> list[list[int]]:
        return np.reshape(per_slot, (-1, self.problem.schedule.stages)).tolist()


def spans_of(sizes: Sequence[int]) -> list[range]:
    """The indices of the body layers in each slot."""
    return [range(start, end) for start, end in pairwise([0, *accumulate(sizes)])]
