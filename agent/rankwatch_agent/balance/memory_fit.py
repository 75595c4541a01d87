"""Fits the memory of one layer to the peaks of whole stages, and proposes dry runs if they are too few."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwatch_agent.balance.costs import BOTH, COMMUNICATION, FULL, KIND_ORDER, NONE, SELECTIVE

CONSTANT, PARAMETERS, HEAD, TAIL = "constant", "parameters", "head", "tail"

_CANDIDATES = 40
_MAX_PROPOSED_RUNS = 8


class DryRun(NamedTuple):
    """For each stage: its layers, and how many of its first layers each list of settings covers."""

    layers: list[int]
    recompute: list[int]
    select_recompute: list[int]
    select_comm_recompute: list[int]

    def kinds(self, stage: int) -> dict[str, int]:
        layers, full, selective, communication = (counts[stage] for counts in self)
        return {
            FULL: full,
            BOTH: max(0, min(selective, communication) - full),
            COMMUNICATION: max(0, communication - max(selective, full)),
            SELECTIVE: max(0, selective - max(communication, full)),
            NONE: layers - max(full, selective, communication),
        }


class Peak(NamedTuple):
    run: DryRun
    stage: int
    memory_mb: float


class MemoryModel:
    """A stage's peak, as a linear function of the unknowns."""

    def __init__(self, runs: Sequence[DryRun], micro_batches: int) -> None:
        self._stages, self._micro_batches = len(runs[0].layers), micro_batches
        self._layers = sum(runs[0].layers)
        used = {
            kind for run in runs for stage in range(self._stages) for kind, n in run.kinds(stage).items() if n
        }
        self.kinds = [kind for kind in KIND_ORDER if kind in used or kind == NONE]
        # With only the two end stages, what all stages share cannot be told from the head and the tail.
        self.unknowns = [*[CONSTANT] * (self._stages > 2), PARAMETERS, *self.kinds, HEAD, TAIL]

    def undetermined(self, peaks: Sequence[Peak]) -> list[str]:
        rows = self._rows(peaks)
        rank = _rank(rows)
        # An unknown is determined if knowing it outright would add nothing.
        units = zip(self.unknowns, np.eye(len(self.unknowns)), strict=True)
        return [name for name, unit in units if _rank(np.vstack([rows, unit])) > rank]

    def fit(self, peaks: Sequence[Peak]) -> tuple[dict[str, float], float]:
        """The least-squares value of each unknown, and the largest error on a measured stage."""
        rows, measured = self._rows(peaks), np.array([peak.memory_mb for peak in peaks])
        values = np.linalg.lstsq(rows, measured, rcond=None)[0]
        return dict(zip(self.unknowns, values.round(6).tolist(), strict=True)), np.abs(
            rows @ values - measured
        ).max()

    def propose(self, peaks: Sequence[Peak]) -> list[DryRun]:
        """Few further runs whose peaks on all stages would determine everything; none if no runs can."""
        chance, rows = random.Random(0), self._rows(peaks)
        proposed: list[DryRun] = []
        while _rank(rows) < len(self.unknowns):
            if len(proposed) == _MAX_PROPOSED_RUNS:
                return []
            options = [self._some_run(chance) for _ in range(_CANDIDATES)]
            extended = [
                np.vstack([rows, self._rows([Peak(run, stage, 0) for stage in range(self._stages)])])
                for run in options
            ]
            best = max(range(_CANDIDATES), key=lambda at: _information(extended[at]))
            rows = extended[best]
            proposed.append(options[best])
        return proposed

    def _rows(self, peaks: Sequence[Peak]) -> np.ndarray:
        def row(run: DryRun, stage: int) -> list[int]:
            held = min(self._stages - stage, self._micro_batches)
            factors = {kind: held * count for kind, count in run.kinds(stage).items()}
            factors |= {
                CONSTANT: 1,
                PARAMETERS: run.layers[stage],
                HEAD: stage == 0,
                TAIL: stage == self._stages - 1,
            }
            return [factors[name] for name in self.unknowns]

        return np.array([row(peak.run, peak.stage) for peak in peaks], float).reshape(-1, len(self.unknowns))

    def _some_run(self, chance: random.Random) -> DryRun:
        share, rest = divmod(self._layers, self._stages)
        layers = [share + (stage < rest) for stage in range(self._stages)]
        for _ in layers:
            giver, taker = chance.randrange(self._stages), chance.randrange(self._stages)
            moved = min(layers[giver] - 1, chance.randint(1, max(1, share // 4)))
            layers[giver] -= moved
            layers[taker] += moved
        run = DryRun(layers, [], [], [])
        for count in layers:
            # A stage cannot have both of the kinds that only one list covers.
            left_out = (
                chance.choice([SELECTIVE, COMMUNICATION])
                if {SELECTIVE, COMMUNICATION} <= {*self.kinds}
                else None
            )
            allowed = [kind for kind in self.kinds if kind != left_out]
            kinds = chance.choices(allowed, [chance.random() ** 2 for _ in allowed], k=count)
            full = kinds.count(FULL)
            run.recompute.append(full)
            for counts, kind in (
                (run.select_recompute, SELECTIVE),
                (run.select_comm_recompute, COMMUNICATION),
            ):
                own = kinds.count(BOTH) + kinds.count(kind)
                counts.append(own and full + own)
        return run


def _rank(rows: np.ndarray) -> int:
    return int(np.linalg.matrix_rank(rows)) if len(rows) else 0


def _information(rows: np.ndarray) -> tuple[int, float]:
    """The rank, and then how little noise in the peaks would move the fit."""
    rank = _rank(rows)
    return rank, float(np.linalg.svd(rows, compute_uv=False)[rank - 1])
