"""Figures by step, folded over ranks and thinned for a chart."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from rankwatch.schema.records import RankInfo
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.step_columns import StepColumns

Curve = list[list[float]]

# Each bucket keeps its lowest and its highest point, so no spike is lost.
BUCKETS = 1000
LOGGED = "logged:"
_MAX_LOGGED = 24
_ROWS_PER_CHUNK = 20_000
_FIELDS = (
    "step",
    "loss",
    "gradient_norm",
    "learning_rate",
    "host_bytes",
    "device_bytes",
    "samples",
    "tokens",
)
_fields_of = operator.attrgetter(*_FIELDS)
_LOSS, _NORM, _SECONDS, _RATE, _NOT_FINITE, _SAMPLES, _TOKENS, _FLOPS, _UTILISATION, _HOST, _DEVICE = range(
    11
)


class _ByStep:
    """For each step and figure: the sum, the count and the highest of the finite values."""

    def __init__(self, figures: Callable[[np.ndarray], np.ndarray] = lambda rows: rows) -> None:
        """Each row starts with its step, and `figures` turns the rest of many rows into what is kept."""
        self._figures = figures
        self._rows: list[tuple[float | None, ...]] = []
        self._arrays: list[np.ndarray] = []
        self._waiting = 0
        self._chunks: list[tuple[np.ndarray, ...]] = []

    def add(self, rows: list[tuple[float | None, ...]] | np.ndarray) -> None:
        if isinstance(rows, list):
            self._rows += rows
        else:
            self._arrays.append(rows)
        self._waiting += len(rows)
        if self._waiting >= _ROWS_PER_CHUNK:
            self._close_chunk()
            if sum(len(chunk[0]) for chunk in self._chunks) > 2 * len(self._chunks[0][0]):
                self.folded()

    def folded(self) -> tuple[np.ndarray, ...]:
        """Steps, sums, counts and highest values."""
        self._close_chunk()
        if len(self._chunks) > 1:
            self._chunks = [_fold(*map(np.concatenate, zip(*self._chunks, strict=True)))]
        return self._chunks[0]

    def _close_chunk(self) -> None:
        if not self._waiting:
            return
        rows = np.concatenate(self._arrays + [np.array(self._rows, float)] * bool(self._rows))
        self._rows, self._arrays, self._waiting = [], [], 0
        values = self._figures(rows[:, 1:])
        known = np.isfinite(values)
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


def _figures(rows: np.ndarray) -> np.ndarray:
    """From _LOSS to _DEVICE."""
    loss, norm, rate, host, device, samples, tokens, has_loss, duration_ns, flops, *work = rows.T
    has_own_samples, has_own_tokens, peak_flops = work
    seconds = duration_ns / 1e9
    with np.errstate(all="ignore"):
        counts = [np.where(has_own_samples, samples, np.nan), np.where(has_own_tokens, tokens, np.nan), flops]
        speeds = [count / seconds for count in (*counts, 100 * flops / peak_flops)]
    not_finite = np.where((has_loss > 0) & ~np.isfinite(loss), 0, np.nan)
    return np.stack([loss, norm, seconds, rate, not_finite, *speeds, host, device], axis=1)


class Curves:
    """Of one training in one attempt."""

    def __init__(self) -> None:
        self._steps = _ByStep(_figures)
        self._logged: dict[str, _ByStep] = defaultdict(_ByStep)

    def add(self, records: list[StepRecord], flops: list[float | None], work: RankWork) -> None:
        """Steps of one rank, and the FLOPs of each."""
        self._steps.add(
            [
                (*_fields_of(one), one.loss is not None, one.end_ns - one.start_ns, done, *work)
                for one, done in zip(records, flops, strict=True)
            ]
        )
        for one in records:
            for name, value in one.logged.items():
                if self._keeps(name):
                    self._logged[name].add([(one.step, value)])

    def add_packed(self, columns: StepColumns, flops: np.ndarray, work: RankWork) -> None:
        fields = list(map(columns.values, _FIELDS))
        shared = np.tile(np.array(work, float), (columns.count, 1))
        self._steps.add(
            np.column_stack([*fields, columns.has("loss"), columns.values("end_ns"), flops, shared])
        )
        for name in filter(self._keeps, columns.keys("logged")):
            rows = np.column_stack([fields[0], columns.values("logged", name)])
            self._logged[name].add(rows[columns.has("logged", name)])

    def _keeps(self, logged: str) -> bool:
        return logged in self._logged or len(self._logged) < _MAX_LOGGED

    def typical_and_slowest(self) -> tuple[int, int]:
        """Not the first, which holds the warm-up. The typical one is recent, so its phases are stored."""
        steps, _, _, highest = self._steps.folded()
        steps, seconds = steps[len(steps) > 1 :], highest[len(steps) > 1 :, _SECONDS]
        recent = np.argsort(seconds[-200:])
        return int(steps[-200:][recent[len(recent) // 2]]), int(steps[seconds.argmax()])

    def series(self, buckets: int, kept_steps: Collection[int]) -> dict[str, Curve]:
        """Each curve that has a point, as [steps, values]. `kept_steps` survive the thinning."""
        steps, sums, counts, highest = self._steps.folded()
        whole = {
            "loss": _mean(sums[:, _LOSS], counts[:, _LOSS]),
            "highestLoss": np.where(counts[:, _LOSS] > 1, highest[:, _LOSS], np.nan),
            "gradientNorm": highest[:, _NORM],
            "seconds": highest[:, _SECONDS],
            "notFinite": highest[:, _NOT_FINITE],
        }
        totals = np.where(counts, sums, np.nan)
        vitals = {
            "learningRate": highest[:, _RATE],
            "samples": totals[:, _SAMPLES],
            "tokens": totals[:, _TOKENS],
            "flops": totals[:, _FLOPS],
            "utilisation": _mean(sums[:, _UTILISATION], counts[:, _UTILISATION]),
            "hostBytes": highest[:, _HOST],
            "deviceBytes": highest[:, _DEVICE],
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
