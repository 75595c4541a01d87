"""Chooses which calls are replayed. It draws no random numbers.

Every kind of call gets the same share of the time, so cheap ones are replayed often and dear ones seldom.
"""

import heapq
import math
from collections.abc import Hashable

# Multiples of it spread evenly over any period, so no layer is always passed over.
_GOLDEN = (math.sqrt(5) - 1) / 2
_BLOCK_S, _LEAST_COST_S = 150e-6, 10e-6
# Blocks cost little and test the device often; only whole replays test the job's own results.
_BLOCK_WEIGHT = 0.5
_MAX_KINDS = 4096


class Lane:
    """One way to replay one kind of call."""

    def __init__(self, cost_s: float, weight: float = 1.0) -> None:
        self.cost_s = cost_s
        self.weight = weight
        # The time that it has had, divided by its weight.
        self.served_s = 0.0
        self.left: float = 0
        self._share = self._phase = self._start = 0.0

    def plan(self, share: float, most: float) -> None:
        self._phase = self._start = (self._start + _GOLDEN) % 1
        self._share, self.left = share, most

    def is_next(self) -> bool:
        return self._phase + self._share >= 1 and self.left > 0

    def takes_call(self) -> bool:
        self._phase += self._share
        if self._phase < 1 or self.left <= 0:
            return False
        self._phase -= 1
        self.left -= 1
        return True

    def note_cost(self, seconds: float) -> None:
        # A busy machine only ever adds time.
        self.cost_s = max(min(seconds, 2 * self.cost_s), _LEAST_COST_S)


class Kind:
    """Calls of one operator and dtype whose sizes are within a factor of two."""

    def __init__(self, whole_s: float | None, has_blocks: bool) -> None:
        self.calls = 0
        self.whole = None if whole_s is None else Lane(whole_s)
        self.block = Lane(_BLOCK_S, _BLOCK_WEIGHT) if has_blocks else None


class Sampler:
    def __init__(self) -> None:
        self._kinds: dict[Hashable, Kind] = {}
        self._share: float | None = None
        self._clock_s = 0.0

    def kind(self, key: Hashable, whole_s: float | None, has_blocks: bool) -> Kind:
        """`whole_s` is a first guess of a replay's cost; None where only blocks can be replayed."""
        if (kind := self._kinds.get(key)) is None:
            kind = Kind(whole_s, has_blocks)
            if len(self._kinds) < _MAX_KINDS:
                self._kinds[key] = kind
            self._plan_share(kind)
        return kind

    def may_take(self, kind: Kind | None) -> bool:
        """Whether the next call of this kind, or of one not seen yet, could be replayed whole."""
        if kind is None:
            return self._share is not None
        return kind.whole is not None and kind.whole.is_next()

    def take_share(self, share: float) -> None:
        """Of the next step's calls, whatever that costs."""
        self._share = share
        for kind in self._kinds.values():
            self._plan_share(kind)

    def _plan_share(self, kind: Kind) -> None:
        kind.calls = 0
        for lane in filter(None, (kind.block, kind.whole)):
            is_used = self._share is not None and lane is (kind.whole or kind.block)
            lane.plan(self._share or 0.0, math.inf if is_used else 0)

    def take_time(self, seconds: float) -> None:
        """Plans the next step from the calls of the last. The last replay may overdraw."""
        self._share = None
        lanes = []
        for kind in self._kinds.values():
            for lane in filter(None, (kind.block, kind.whole)):
                lane.left = 0
                if kind.calls:
                    # One that has been away has no claim to the time that it missed.
                    lane.served_s = max(lane.served_s, self._clock_s - lane.cost_s / lane.weight)
                    lanes.append((lane, kind.calls))
            kind.calls = 0
        due = [(lane.served_s + lane.cost_s / lane.weight, index) for index, (lane, _) in enumerate(lanes)]
        heapq.heapify(due)
        while due and seconds > 0:
            served_s, index = heapq.heappop(due)
            lane, calls = lanes[index]
            lane.served_s, self._clock_s = served_s, max(self._clock_s, served_s)
            lane.left += 1
            seconds -= lane.cost_s
            if lane.left < calls:
                heapq.heappush(due, (served_s + lane.cost_s / lane.weight, index))
        for lane, calls in lanes:
            lane.plan(lane.left / calls, lane.left)
