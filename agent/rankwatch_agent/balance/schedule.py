"""The 1F1B schedule, plain or interleaved, and its simulation.

A *slot* is one chunk of one stage, numbered in the order in which a micro-batch passes through them:
chunk * stages + stage. *Durations* are the forward times of all slots, followed by their backward times.
The simulation takes many sets of durations at once, one in each column.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

MAX_TASKS = 1 << 18


class Task(NamedTuple):
    slot: int
    micro_batch: int
    backward: bool


class Schedule:
    def __init__(self, stages: int, micro_batches: int, chunks: int = 1) -> None:
        self.stages, self.micro_batches, self.chunks = stages, micro_batches, chunks
        self.slots = stages * chunks
        orders = [self._order(stage) for stage in range(stages)]
        # For each stage: the micro-batches held in each of its chunks, whenever its memory can be highest.
        self.peaks = [self._peaks(order) for order in orders]
        self.tasks: list[Task] = []
        # Tasks of one wave wait only for those of earlier waves.
        self._waves: list[slice] = []
        # A task waits for its stage's previous one, and for the one that makes its input. -1 is no task.
        self._previous, self._input = np.array(self._sort_into_waves(orders)).T
        self.duration_rows = np.array([task.slot + self.slots * task.backward for task in self.tasks])

    def slots_of(self, stage: int) -> range:
        return range(stage, self.slots, self.stages)

    def end_times(self, durations: np.ndarray) -> np.ndarray:
        """When each of `tasks` ends. The last one ends the step. Sending between stages takes no time."""
        return self._simulate(durations)[:-1]

    def critical_paths(self, durations: np.ndarray) -> np.ndarray:
        """How often each duration occurs along the chain of tasks that sets the step time."""
        ends = self._simulate(durations)
        ends[-1] = -1
        counts = np.zeros(durations.shape)
        cases = np.arange(durations.shape[1])
        at = np.full(len(cases), len(self.tasks) - 1)
        while len(cases):
            counts[self.duration_rows[at], cases] += 1
            previous, source = self._previous[at], self._input[at]
            at = np.where(ends[previous, cases] >= ends[source, cases], previous, source)
            cases, at = cases[at >= 0], at[at >= 0]
        return counts

    def _simulate(self, durations: np.ndarray) -> np.ndarray:
        ends = np.zeros((len(self.tasks) + 1, *durations.shape[1:]))
        for wave in self._waves:
            starts = np.maximum(ends[self._previous[wave]], ends[self._input[wave]])
            ends[wave] = starts + durations[self.duration_rows[wave]]
        return ends

    def _order(self, stage: int) -> list[Task]:
        # Micro-batches pass through the chunks in rounds of about one for each stage.
        count = max(1, self.micro_batches // self.stages)
        edges = [self.micro_batches * index // count for index in range(count + 1)]
        rounds = [range(edges[index], edges[index + 1]) for index in range(count)]
        slots = self.slots_of(stage)
        forwards = [Task(slot, batch, False) for batches in rounds for slot in slots for batch in batches]
        backwards = [
            Task(slot, batch, True) for batches in rounds for slot in slots[::-1] for batch in batches
        ]
        warm_up = self.stages - 1 - stage
        if self.chunks > 1:
            warm_up = 2 * warm_up + (self.chunks - 1) * max(map(len, rounds))
        order = forwards[:warm_up]
        for index, backward in enumerate(backwards):
            order += [*forwards[warm_up + index : warm_up + index + 1], backward]
        return order

    def _input_of(self, task: Task) -> Task | None:
        slot, batch, backward = task
        if not backward:
            return Task(slot - 1, batch, False) if slot else None
        return Task(slot, batch, False) if slot == self.slots - 1 else Task(slot + 1, batch, True)

    def _sort_into_waves(self, orders: list[list[Task]]) -> list[tuple[int, int]]:
        placed: dict[Task | None, int] = {None: -1}
        queues = [deque((task, self._input_of(task)) for task in order) for order in orders]
        latest = [-1] * self.stages
        waits_for = []
        while ready := [stage for stage, queue in enumerate(queues) if queue and queue[0][1] in placed]:
            self._waves.append(slice(len(self.tasks), len(self.tasks) + len(ready)))
            for stage in ready:
                task, source = queues[stage].popleft()
                waits_for.append((latest[stage], placed[source]))
                latest[stage] = placed[task] = len(self.tasks)
                self.tasks.append(task)
        return waits_for

    def _peaks(self, order: list[Task]) -> list[tuple[int, ...]]:
        held = [0] * self.chunks
        seen = set()
        for task in order:
            held[task.slot // self.stages] += -1 if task.backward else 1
            seen.add(tuple(held))
        # Any moment with fewer in all holds a part of what one of these does.
        most = max(map(sum, seen))
        return sorted(counts for counts in seen if sum(counts) == most)
