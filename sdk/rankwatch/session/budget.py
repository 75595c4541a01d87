"""Divides the budget among the kinds of work, from what each has been measured to cost."""

from collections import deque
from collections.abc import Collection, Mapping

from rankwatch.schema.steps import DETAILS, GRADIENTS, STATE, WEIGHTS

PERIODIC = (WEIGHTS, STATE, GRADIENTS, DETAILS)

# Part of a check's cost is not seen: the caches that it empties, and the garbage that it leaves.
_SPENDABLE = 0.95
# Steps that are too short to pay for what runs on each of them are still checked.
_SMALLEST_SHARE = 0.2
# After a long step every cache is cold, and hooks and export cost more than is set aside. Details make room.
_COLD_SHARE = 0.25
_REPLAY_SHARES = (0.1, 0.4)
# Kept back for each kind that comes later in the order, so that none starves.
_RESERVED_SHARE = 0.01
# A cost near a limit must not flip its interval. Work that runs on every step gets the margin on its side:
# its reading leaves in the caches what the update is about to need.
_MARGIN = 1.12
_SAMPLES = 7
_LONGEST_INTERVAL = 1 << 16


class Cost:
    """What one kind of work costs on a step that has it."""

    def __init__(self) -> None:
        self.host_s: deque[float] = deque(maxlen=_SAMPLES)
        # Since the interval was last chosen.
        self.new_samples = 0
        self._device_s: dict[int, float] = {}

    def charge(self, step: int, seconds: float) -> None:
        """On the export thread. A step's charge can come in parts."""
        self._device_s[step] = self._device_s.get(step, 0.0) + seconds
        if len(self._device_s) > _SAMPLES:
            del self._device_s[next(iter(self._device_s))]

    def usual_s(self) -> float:
        charged = list(self._device_s.values())
        return usual(self.host_s) + usual(charged[:-1] or charged)


def usual(seconds: Collection[float]) -> float:
    """A little below the median: a kernel's build, a save or a busy machine only ever adds time."""
    return sorted(seconds)[(len(seconds) - 1) // 3] if seconds else 0.0


def divide(
    budget_s: float, every_step_s: float, costs_s: Mapping[str, float], now: Mapping[str, int], replays: bool
) -> tuple[dict[str, int], float]:
    """The interval of each periodic kind, and the seconds that replay gets in a step.

    Rows that are read on every step see every flip, and replay only samples, so they come first.
    """
    left_s = max(_SPENDABLE * budget_s - every_step_s, _SMALLEST_SHARE * budget_s)
    least_s, most_s = (share * budget_s * replays for share in _REPLAY_SHARES)
    reading_s = costs_s[WEIGHTS] + costs_s[STATE] + costs_s[GRADIENTS]
    replay_s = min(max(left_s - reading_s - 3 * _RESERVED_SHARE * budget_s, least_s), most_s)
    left_s -= replay_s
    intervals: dict[str, int] = {}
    for position, work in enumerate(PERIODIC):
        allowed_s = left_s - _RESERVED_SHARE * budget_s * (len(PERIODIC) - 1 - position)
        if work == DETAILS:
            allowed_s = max(allowed_s - _COLD_SHARE * budget_s, allowed_s / 4)
        # Later kinds are judged together with earlier ones, so they run on some of the same steps.
        interval = intervals.get(GRADIENTS, intervals.get(WEIGHTS, 1))
        cost_s = costs_s[work] / (_MARGIN if now[work] == 1 else 1)
        while interval < _LONGEST_INTERVAL and (
            cost_s * (_MARGIN if 1 < interval < now[work] else 1) > allowed_s * interval
        ):
            interval *= 2
        intervals[work] = interval
        left_s -= cost_s / interval
    return intervals, replay_s
