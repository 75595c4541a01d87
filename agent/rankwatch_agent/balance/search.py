"""Finds a good plan quickly, without proof. The solver starts from it, so a time limit costs little."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwatch_agent.balance.costs import KIND_ORDER, NONE, RIVAL_KINDS, Layer
from rankwatch_agent.balance.plan import Plan, Problem, spans_of

_MOVES_PER_ROUND = 128
_ROUNDS_WITHOUT_GAIN = 30
_SIMULATED_TASKS_PER_ROUND = 1 << 21

# For each chunk of a stage, the run that each of its layers belongs to.
_Contents = tuple[tuple[int, ...], ...]


class _Stage(NamedTuple):
    excess_mb: float
    # These have an entry for each chunk.
    forward: list[float]
    backward: list[float]
    kinds: list[list[str]]


class Search:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._layers = [layer for layer, _ in problem.costs.runs]
        self._known: dict[tuple[int, _Contents], _Stage] = {}

    def plan_for(self, sizes: Sequence[int]) -> Plan:
        """These sizes, with recomputation added where it saves most for its time until each stage fits."""
        stages = self._stages(sizes)
        chunks = range(self._problem.schedule.chunks)
        return Plan(
            self._problem, sizes, [kind for c in chunks for stage in stages for kind in stage.kinds[c]]
        )

    def improve(self, sizes: Sequence[int], deadline: float) -> Plan:
        """Move layers from one slot to another for as long as that helps."""
        chance = random.Random(0)
        tasks = len(self._problem.schedule.tasks)
        per_round = min(_MOVES_PER_ROUND, _SIMULATED_TASKS_PER_ROUND // tasks)
        best = min(self._rate([tuple(sizes), self._sizes_of_equal_time()]))
        rounds_left = _ROUNDS_WITHOUT_GAIN
        while rounds_left and time.monotonic() < deadline:
            found = min(self._rate(sorted({_moved(best[-1], chance) for _ in range(per_round)})))
            rounds_left = _ROUNDS_WITHOUT_GAIN if found[:-1] < best[:-1] else rounds_left - 1
            best = min(best, found)
        return self.plan_for(best[-1])

    def _sizes_of_equal_time(self) -> tuple[int, ...]:
        costs, slots = self._problem.costs, self._problem.schedule.slots
        times = np.array([layer.forward + layer.backward for layer in (costs.head, *costs.body, costs.tail)])
        middles = (np.cumsum(times) - times / 2)[1:-1]
        edges = [0]
        for slot in range(1, slots):
            edge = int(np.searchsorted(middles, times.sum() * slot / slots))
            edges.append(min(max(edge, edges[-1] + 1), len(costs.body) - slots + slot))
        return tuple(np.diff([*edges, len(costs.body)]).tolist())

    def _rate(self, candidates: list[tuple[int, ...]]) -> list[tuple[float, float, float, tuple[int, ...]]]:
        staged = [self._stages(sizes) for sizes in candidates]
        times = np.array([[(stage.forward, stage.backward) for stage in stages] for stages in staged])
        durations = times.transpose(2, 3, 1, 0).reshape(-1, len(candidates))
        # Single precision lets equal times tie. Then the evener split wins, which leads off a plateau.
        step_times = self._problem.schedule.end_times(durations)[-1].astype(np.float32)
        unevenness = (times.sum(axis=(2, 3)) ** 2).sum(axis=1).astype(np.float32)
        excess = [sum(stage.excess_mb for stage in stages) for stages in staged]
        return list(zip(excess, step_times, unevenness, candidates, strict=True))

    def _stages(self, sizes: Sequence[int]) -> list[_Stage]:
        count = self._problem.schedule.stages
        slots = [self._problem.costs.run_of[span.start : span.stop] for span in spans_of(sizes)]
        keys = [(stage, tuple(slots[stage::count])) for stage in range(count)]
        for key in keys:
            if key not in self._known:
                self._known[key] = self._fit(*key)
        return [self._known[key] for key in keys]

    def _fit(self, stage: int, contents: _Contents) -> _Stage:
        chosen = Counter((chunk, run, NONE) for chunk, runs in enumerate(contents) for run in runs)
        excess, held = self._excess(stage, chosen)
        while excess and (change := self._best_change(chosen, held, excess)):
            chunk, run, old, new = change
            chosen[chunk, run, new] += 1
            chosen -= Counter([(chunk, run, old)])
            excess, held = self._excess(stage, chosen)
        if excess:
            leanest = [
                (c, run, self._layers[run].leanest_kind) for c, runs in enumerate(contents) for run in runs
            ]
            chosen = Counter(leanest)
            excess, _ = self._excess(stage, chosen)
        fitted = _Stage(excess, [], [], [])
        ordered = sorted(chosen.elements(), key=lambda entry: (entry[1], KIND_ORDER.index(entry[2])))
        for chunk, slot in enumerate(self._problem.schedule.slots_of(stage)):
            body = [(self._layers[run], kind) for c, run, kind in ordered if c == chunk]
            layers: list[tuple[Layer, str]] = body + [(end, NONE) for end in self._problem.ends_in(slot)]
            fitted.forward.append(sum(layer.forward for layer, _ in layers))
            fitted.backward.append(sum(layer.backward_with(kind) for layer, kind in layers))
            fitted.kinds.append([kind for _, kind in body])
        return fitted

    def _excess(self, stage: int, chosen: Counter[tuple[int, int, str]]) -> tuple[float, tuple[int, ...]]:
        """By how much the stage's peak is over the limit, and the micro-batches that it holds then."""
        parameters, activations = 0.0, [0.0] * self._problem.schedule.chunks
        for (chunk, run, kind), count in chosen.items():
            parameters += count * self._layers[run].parameter_mb
            activations[chunk] += count * self._layers[run].activation_mb[kind]
        peak, held = max(
            (self._problem.fixed_mb(stage, held) + sum(map(float.__mul__, activations, held)), held)
            for held in self._problem.schedule.peaks[stage]
        )
        return self._problem.excess_mb(parameters + peak), held

    def _best_change(
        self, chosen: Counter[tuple[int, int, str]], held: tuple[int, ...], excess_mb: float
    ) -> tuple[int, int, str, str] | None:
        changes = []
        for chunk, run, old in chosen:
            layer = self._layers[run]
            for new, activation_mb in layer.activation_mb.items():
                saved = min(excess_mb, held[chunk] * (layer.activation_mb[old] - activation_mb))
                if saved > 0 and (chunk, run, RIVAL_KINDS.get(new)) not in chosen:
                    added = layer.backward_with(new) - layer.backward_with(old)
                    changes.append((added / saved, (chunk, run, old, new)))
        return min(changes)[1] if changes else None


def _moved(sizes: Sequence[int], chance: random.Random) -> tuple[int, ...]:
    moved = list(sizes)
    giver, taker = chance.randrange(len(moved)), chance.randrange(len(moved))
    amount = min(moved[giver] - 1, chance.choice([1, 1, 1, 1 + chance.randrange(moved[giver]) // 3]))
    moved[giver] -= amount
    moved[taker] += amount
    return tuple(moved)
