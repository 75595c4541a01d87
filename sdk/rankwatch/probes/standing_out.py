"""Picks the steps whose samples are worth sending. Its bars are below the agent's, which alone judges."""

import math
from collections import deque
from typing import Literal

from rankwatch.schema.steps import StepRecord

Height = Literal["", "rise", "leap"]

_WEIGHT = 1 / 32
_LEAST_HISTORY, _LATEST = 8, 16
# In mean deviations of the logarithm.
_RISE, _LEAP = 2.5, 6.0


class _Level:
    def __init__(self, least_leap: float) -> None:
        self._least = math.log(least_leap)
        self._count = 0
        self._mean = self._deviation = 0.0

    def height(self, value: float | None) -> Height:
        if value is None or not 0 < value < math.inf:
            return ""
        self._count += 1
        rise, usual = math.log(value) - self._mean, self._deviation
        leap = max(self._least, _LEAP * usual)
        is_known = self._count > _LEAST_HISTORY
        # One leap must not hide the next.
        counted, weight = min(rise, leap) if is_known else rise, max(_WEIGHT, 1 / self._count)
        self._mean += weight * counted
        self._deviation += weight * (abs(counted) - usual) if self._count > 1 else 0.0
        if not is_known or rise < max(self._least / 2, _RISE * usual):
            return ""
        return "leap" if rise >= leap else "rise"


class StandingOut:
    """Runs on the export thread."""

    def __init__(self) -> None:
        self._begin(0)

    def _begin(self, training: int) -> None:
        self._training = training
        self._levels = _Level(1.15), _Level(4.0), _Level(20.0)
        self._losses: deque[float] = deque(maxlen=_LATEST)
        self._was_finite = True

    def judge(self, training: int, record: StepRecord) -> Height:
        if training != self._training:
            self._begin(training)
        if record.skipped:
            return ""
        values = record.loss, record.gradient_norm, record.local_gradient_norm
        is_finite = not record.non_finite_local_gradient and math.isfinite(sum(filter(None, values)))
        was_finite, self._was_finite = self._was_finite, is_finite
        if not is_finite:
            return "leap" if was_finite else ""
        heights = set(map(_Level.height, self._levels, values))
        # While the loss falls, its mean lags far above it.
        loss, latest = record.loss or 0.0, self._losses
        has_doubled = latest and loss >= max(1.8 * latest[-1], latest[-1] + 0.8) and loss > max(latest)
        latest.append(loss)
        if "leap" in heights or has_doubled:
            return "leap"
        return "rise" if "rise" in heights else ""
