"""Figures by step, folded over ranks and thinned for a chart."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from rankwatch.schema.records import RankInfo
from rankwatch.schema.steps import StepRecord

Curve = list[list[float]]

# Each bucket keeps its lowest and its highest point, so no spike is lost.
BUCKETS = 1000
LOGGED = "logged:"
_MAX_LOGGED = 24
_ROWS_PER_CHUNK = 20_000


class _ByStep:
    """For each step and column: the sum, the count and the highest of the finite values."""

    def __init__(self) -> None:
        self._rows: list[tuple[float | None, ...]] = []
        self._chunks: list[tuple[np.ndarray, ...]] = []

    def add(self, rows: Sequence[tuple[float | None, ...]]) -> None:
        """Each row starts with its step."""
        self._rows += rows
        if len(self._rows) >= _ROWS_PER_CHUNK:
            self._close_chunk()
            if sum(len(chunk[0]) for chunk in self._chunks) > 2 * len(self._chunks[0][0]):
                self.folded()

    def folded(self) -> tuple[np.ndarray, ...]:
        """Steps, sums, counts and highest values."""
        self._close_chunk()
        self._chunks = [_fold(*map(np.concatenate, zip(*self._chunks, strict=True)))]
        return self._chunks[0]

    def _close_chunk(self) -> None:
        if self._rows:
            rows, self._rows = np.array(self._rows, float), []
            known, values = np.isfinite(rows[:, 1:]), rows[:, 1:]
            sums, highest = np.where(known, values, 0), np.where(known, values, np.nan)
            self._chunks.append(_fold(rows[:, 0].astype(np.int64), sums, known.astype(np.int32), highest))


def _fold(
    steps: np.ndarray, sums: np.ndarray, counts: np.ndarray, highest: np.ndarray
) -> tuple[np.ndarray, ...]:
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    starts = np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
    with np.errstate(over="ignore"):
        totals = [np.add.reduceat(each[order], starts) for each in (sums, counts)]
    return steps[starts], *totals, np.fmax.reduceat(highest[order], starts)


class RankWork(NamedTuple):
    """How a rank's work counts towards the job's. Ranks that split a model share their batch."""

    has_own_samples: bool
    has_own_tokens: bool
    peak_flops: float | None

    @classmethod
    def of(cls, info: RankInfo | None, peak_flops: float | None) -> "RankWork":
        follows = {name for name, axis in info.mesh.items() if axis.rank} if info else set()
        shares_batch = bool(follows & {"tensor", "pipeline"})
        return cls(not shares_batch and "context" not in follows, not shares_batch, peak_flops)


class Curves:
    """Of one training in one attempt."""

    def __init__(self) -> None:
        self._steps = _ByStep()
        self._logged: dict[str, _ByStep] = defaultdict(_ByStep)

    def add(self, records: list[StepRecord], flops: list[float | None], work: RankWork) -> None:
        """Steps of one rank, and the FLOPs of each."""
        self._steps.add(
            [
                (
                    one.step,
                    one.loss,
                    one.gradient_norm,
                    seconds := (one.end_ns - one.start_ns) / 1e9,
                    one.learning_rate,
                    None if one.loss is None or math.isfinite(one.loss) else 0,
                    one.samples / seconds if one.samples and seconds and work.has_own_samples else None,
                    one.tokens / seconds if one.tokens and seconds and work.has_own_tokens else None,
                    rate := done / seconds if done and seconds else None,
                    100 * rate / work.peak_flops if rate and work.peak_flops else None,
                    one.host_bytes,
                    one.device_bytes,
                )
                for one, done in zip(records, flops, strict=True)
            ]
        )
        for one in records:
            for name, value in one.logged.items():
                if name in self._logged or len(self._logged) < _MAX_LOGGED:
                    self._logged[name].add([(one.step, value)])

    def typical_and_slowest(self) -> tuple[int, int]:
        """Not the first, which holds the warm-up. The typical one is recent, so its phases are stored."""
        steps, _, _, highest = self._steps.folded()
        steps, seconds = steps[len(steps) > 1 :], highest[len(steps) > 1 :, 2]
        recent = np.argsort(seconds[-200:])
        return int(steps[-200:][recent[len(recent) // 2]]), int(steps[seconds.argmax()])

    def series(self, buckets: int, kept_steps: Collection[int]) -> dict[str, Curve]:
        """Each curve that has a point, as [steps, values]. `kept_steps` survive the thinning."""
        steps, sums, counts, highest = self._steps.folded()
        whole = {
            "loss": _mean(sums[:, 0], counts[:, 0]),
            "highestLoss": np.where(counts[:, 0] > 1, highest[:, 0], np.nan),
            "gradientNorm": highest[:, 1],
            "seconds": highest[:, 2],
            "notFinite": highest[:, 4],
        }
        totals = np.where(counts, sums, np.nan)
        vitals = {
            "learningRate": highest[:, 3],
            "samples": totals[:, 5],
            "tokens": totals[:, 6],
            "flops": totals[:, 7],
            "utilisation": _mean(sums[:, 8], counts[:, 8]),
            "hostBytes": highest[:, 9],
            "deviceBytes": highest[:, 10],
        }
        curves = {name: thinned(steps, values, buckets, kept_steps) for name, values in whole.items()}
        curves |= {
            name: thinned(steps, values, buckets // 4 + 1, kept_steps) for name, values in vitals.items()
        }
        for name, logged in self._logged.items():
            steps, sums, counts, _ = logged.folded()
            curves[LOGGED + name[:200]] = thinned(
                steps, _mean(sums, counts)[:, 0], buckets // 4 + 1, kept_steps
            )
        return {name: curve for name, curve in curves.items() if curve[0]}


def is_vital(name: str) -> bool:
    return name not in ("loss", "highestLoss", "notFinite", "gradientNorm", "appliedNorm", "seconds")


def _mean(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return sums / np.where(counts, counts, np.nan)


def thinned(steps: np.ndarray, values: np.ndarray, buckets: int, kept_steps: Collection[int]) -> Curve:
    known = np.isfinite(values)
    steps, values = steps[known], values[known]
    if len(steps) > 2 * buckets:
        kept = np.isin(steps, list(kept_steps))
        kept[[0, -1]] = True
        for part in np.array_split(np.arange(len(steps)), buckets):
            kept[[part[values[part].argmin()], part[values[part].argmax()]]] = True
        steps, values = steps[kept], values[kept]
    return [steps.tolist(), [float(f"{value:.6g}") for value in values.tolist()]]
