"""Chooses the steps on which every tensor is checked."""

import math
from collections import deque
from typing import Literal

# Part of a check's cost is not seen: the caches that it empties, and the garbage that it leaves.
_LARGEST_SHARE = 0.7
# About what an unchecked step costs, export included. It comes out of the budget first.
_EVERY_STEP_S = 0.0008
# Steps that are too short to pay for that are still checked.
_SMALLEST_SHARE = 0.1
# Charges arrive in lumps, about once a second, so they are averaged over the checks of a few seconds.
_CHARGE_MEMORY_S = 5.0


class Schedule:
    """Automatic intervals are powers of two, so a rank that checks less often still shares its checked
    steps with the others."""

    def __init__(self, interval: int | Literal["auto"], budget_percent: float) -> None:
        self.configure(interval, budget_percent)
        # The longest interval that any rank of the job asks for, as the agent last said.
        self.job_interval = 1
        # Their medians count: a save, an evaluation or a kernel's build says nothing of what is to come.
        self._step_times_s: deque[float] = deque(maxlen=15)
        self._check_costs_s: deque[float] = deque(maxlen=3)
        self._unbilled_s: deque[float] = deque(maxlen=4096)
        self._charged_s = self._charged_checks = self._since_check_s = 0.0

    def configure(self, interval: int | Literal["auto"], budget_percent: float) -> None:
        self.automatic = interval == "auto"
        self.wanted = 1 if interval == "auto" else interval
        self._budget = budget_percent / 100

    def is_checked(self, step: int) -> bool:
        return step % (max(self.wanted, self.job_interval) if self.automatic else self.wanted) == 0

    def charge(self, seconds: float) -> None:
        """Bill work that the training thread did not wait for (device, export) to the checks. Any thread."""
        self._unbilled_s.append(seconds)

    def note_step(self, training_s: float) -> None:
        self._since_check_s += training_s
        self._step_times_s.append(training_s)

    def note_check(self, cost_s: float) -> None:
        kept = math.exp(-self._since_check_s / _CHARGE_MEMORY_S)
        self._since_check_s = 0.0
        self._charged_checks = self._charged_checks * kept + 1
        self._charged_s *= kept
        while self._unbilled_s:
            self._charged_s += self._unbilled_s.popleft()
        self._check_costs_s.append(cost_s)
        if not self.automatic or not self._step_times_s:
            return
        usual_s = _lower_median(self._check_costs_s) + self._charged_s / self._charged_checks
        budget_s = self._budget * _lower_median(self._step_times_s)
        needed = usual_s / max(_LARGEST_SHARE * budget_s - _EVERY_STEP_S, _SMALLEST_SHARE * budget_s)
        # One doubling at a time: a check that was slow once must not put the next one out of sight.
        if needed > self.wanted:
            self.wanted *= 2
        # The margin keeps a cost near a power of two from flipping the interval at each check.
        while self.wanted > 1 and needed < 0.4 * self.wanted:
            self.wanted //= 2


def _lower_median(values: deque[float]) -> float:
    # The statistics module would add its imports to the job's start.
    return sorted(values)[(len(values) - 1) // 2]
