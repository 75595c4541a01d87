"""Finds the rank that the others wait for inside their passes, as under FSDP or tensor parallelism.

All phases then take equally long on all ranks. But samples of their stacks show who stands in a collective.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median_high, median_low
from typing import NamedTuple

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.liveness import CPU_WAIT, Frame
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.detect.pace import ASIDES, busiest_line

_PROFILES, _LEAST_SAMPLES = 2, 30
# Of a step: how much longer its peers wait than it does, beyond any time that it had no core.
_LEAST_SHARE = 0.25
_WEIGHT = 1 / 8


class Awaited(NamedTuple):
    rank: int
    seconds: float
    step_seconds: float
    steps: int
    # Where it spends that time, if one line accounts for it.
    line: tuple[Frame, str] | None


class Waits:
    def __init__(self) -> None:
        self._profiles: dict[int, deque[StackSamples]] = defaultdict(lambda: deque(maxlen=_PROFILES))
        self._cpu_wait_s: dict[int, float] = defaultdict(float)
        self._step_s: dict[int, float] = {}
        self._last_aside = -1
        self._has_news = False

    def add_step(self, rank: int, record: StepRecord) -> None:
        seconds = record.seconds
        if not seconds.keys().isdisjoint(ASIDES):
            self._last_aside = record.step
            return
        usual_s = self._step_s.get(rank)
        # A first step is far longer than the others.
        step_s = record.duration_s
        self._step_s[rank] = (
            step_s if usual_s is None else min(usual_s + _WEIGHT * (step_s - usual_s), 2 * step_s)
        )
        self._cpu_wait_s[rank] += _WEIGHT * (seconds.get(CPU_WAIT, 0.0) - self._cpu_wait_s[rank])

    def add_profile(self, rank: int, profile: StackSamples) -> None:
        self._profiles[rank].append(profile)
        self._has_news = True

    def awaited(self, world_size: int) -> Iterator[Awaited]:
        has_news, self._has_news = self._has_news, False
        profiles = self._profiles
        if not has_news or len(profiles) < world_size or not profiles.keys() <= self._step_s.keys():
            return
        if any(
            len(each) < _PROFILES or min(one.samples for one in each) < _LEAST_SAMPLES
            for each in profiles.values()
        ):
            return
        first = max(each[0].first_step for each in profiles.values())
        last = min(each[-1].step for each in profiles.values())
        if last <= first or self._last_aside >= min(each[0].first_step for each in profiles.values()):
            return
        shares = {rank: [one.waiting / one.samples for one in each] for rank, each in profiles.items()}
        typical = [median_high(each) for each in zip(*shares.values(), strict=True)]
        common_s = median_low(self._cpu_wait_s.values())
        for rank, own in shares.items():
            share, step_s = (
                min(peers - each for peers, each in zip(typical, own, strict=True)),
                self._step_s[rank],
            )
            # What all ranks wait for a core mostly evens out.
            crowded_s = self._cpu_wait_s[rank] - min(self._cpu_wait_s[rank], common_s) / 2
            if step_s and share - crowded_s / step_s >= _LEAST_SHARE:
                line = busiest_line(profiles[rank], None)
                yield Awaited(
                    rank,
                    share * step_s,
                    step_s,
                    last - first,
                    line[:2] if line and line[2] >= share / 2 else None,
                )
