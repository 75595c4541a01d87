"""Keeps count of every rank's replays, and says which differences accuse a device.

Only a kernel that repeats exactly may accuse. It shows that by agreeing, before or after the difference, on
this rank or on its peers.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.schema.integrity import Difference, Replays
from rankwatch_agent.detect.differences import Discrepancy, discrepancy

# Agreements of an operator and dtype before a difference beyond rounding counts.
AGREEMENTS = 3
# Agreements of the very shape before one that rounding could explain counts: in one element, and in several.
# Each further such difference quadruples them.
_AGREEMENTS_FOR_ONE_ELEMENT, _AGREEMENTS_FOR_NOISE = 8, 64
_CONFIRMING = 2
# Of a kernel that is as unrepeatable on every rank giving all its differences on one.
_CHANCE = 1e-6
# They write every element and keep no state, so gross differences need no agreement to compare with.
_PLAIN_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
# With three expected differences, none shows one time in twenty.
_EXPECTED_TO_CLEAR = 3
_MAX_SHAPES, _MAX_KEPT, _MAX_STEPS = 4096, 256, 4096

Rank = int | None
Shapes = tuple[tuple[int, ...], ...]


class Seen(NamedTuple):
    step: int
    operator: str
    dtype: str
    shapes: Shapes
    difference: Difference
    how: Discrepancy


class Verdict(NamedTuple):
    # In order of step. Only the first few hundred are kept, and `differed` counts them all.
    accusing: list[Seen]
    differed: int
    replayed: int
    is_confirmed: bool
    first_step_in_doubt: int


@dataclass
class _Tally:
    agreed: Counter[Rank] = field(default_factory=Counter)
    differed: Counter[Rank] = field(default_factory=Counter)
    # Of the differences that came with details, on any rank.
    within_rounding: int = 0
    beyond_rounding: int = 0

    def is_clean_on_peers_of(self, rank: Rank) -> bool:
        return self.differed.total() == self.differed[rank]


class _Step(NamedTuple):
    step: int
    replayed: int
    is_whole: bool


class ReplayLedger:
    def __init__(self) -> None:
        self._families: dict[tuple[str, str], _Tally] = defaultdict(_Tally)
        self._kernels: dict[tuple[str, str, Shapes], _Tally] = {}
        self._seen: dict[Rank, list[Seen]] = defaultdict(list)
        self._steps: dict[Rank, deque[_Step]] = defaultdict(lambda: deque(maxlen=_MAX_STEPS))
        self._replayed: Counter[Rank] = Counter()

    @property
    def ranks_with_differences(self) -> list[Rank]:
        return list(self._seen)

    def add(self, rank: Rank, record: Replays) -> None:
        replayed = sum(kernel.agreed + kernel.differed for kernel in record.kernels)
        self._replayed[rank] += replayed
        self._steps[rank].append(_Step(record.step, replayed, record.is_whole))
        for kernel in record.kernels:
            key = kernel.operator, kernel.dtype, kernel.shapes
            # The most recent come last.
            self._kernels[key] = self._kernels.pop(key, _Tally())
            seen = [
                Seen(record.step, *key, each, discrepancy(each.first, each.second, each.dtype))
                for each in kernel.differences
            ]
            for tally in (self._kernels[key], self._families[key[:2]]):
                tally.agreed[rank] += kernel.agreed
                tally.differed[rank] += kernel.differed
                tally.beyond_rounding += sum(each.how.is_beyond_rounding for each in seen)
                tally.within_rounding += sum(not each.how.is_beyond_rounding for each in seen)
            for each in seen:
                self._keep(self._seen[rank], each)
        while len(self._kernels) > _MAX_SHAPES:
            del self._kernels[next(iter(self._kernels))]

    def _keep(self, kept: list[Seen], new: Seen) -> None:
        """A kernel that never repeats must not crowd out a later fault."""
        if len(kept) >= _MAX_KEPT:
            commonest, _ = Counter(_sort_of(each) for each in kept).most_common(1)[0]
            del kept[max(index for index, each in enumerate(kept) if _sort_of(each) == commonest)]
        kept.append(new)

    def verdict(self, rank: Rank, first_step: int) -> Verdict | None:
        """`first_step` is where the rank's training began in this attempt."""
        kept = self._seen[rank]
        alone = [each for each in kept if self._families[each[1:3]].is_clean_on_peers_of(rank)]
        is_odd_one_out = self._chance(rank, {each[1:4] for each in alone}) < _CHANCE
        gross = [each for each in alone if each.how.is_beyond_rounding and each.operator in _PLAIN_PRODUCTS]
        proven = set(map(id, alone if is_odd_one_out else gross if len(gross) >= _CONFIRMING else ()))
        accusing = [each for each in kept if id(each) in proven or self._accuses(rank, each)]
        if not accusing:
            return None
        is_confirmed = is_odd_one_out or sum(each.how.is_beyond_rounding for each in accusing) >= _CONFIRMING
        kernels = {each[1:4] for each in accusing}
        differed = max(sum(self._kernel(key).differed[rank] for key in kernels), len(accusing))
        in_doubt = self._first_step_in_doubt(rank, accusing[0].step, differed, first_step)
        return Verdict(accusing, differed, self._replayed[rank], is_confirmed, in_doubt)

    def _kernel(self, key: tuple[str, str, Shapes]) -> _Tally:
        return self._kernels.get(key) or _Tally()

    def _accuses(self, rank: Rank, seen: Seen) -> bool:
        family, kernel = self._families[seen[1:3]], self._kernel(seen[1:4])
        if seen.how.is_beyond_rounding:
            return family.agreed.total() >= AGREEMENTS and kernel.within_rounding <= kernel.beyond_rounding
        needed = _AGREEMENTS_FOR_ONE_ELEMENT if seen.how.is_one_element else _AGREEMENTS_FOR_NOISE
        needed <<= 2 * min(family.within_rounding - 1, 32)
        return family.is_clean_on_peers_of(rank) and kernel.agreed.total() >= needed

    def _chance(self, rank: Rank, keys: set[tuple[str, str, Shapes]]) -> float:
        """Fisher's exact test, shape by shape: that every difference falls on this rank."""
        log_chance = 0.0
        for kernel in map(self._kernel, keys):
            differed, own = kernel.differed[rank], kernel.differed[rank] + kernel.agreed[rank]
            everyone = differed + kernel.agreed.total()
            log_chance += _log_arrangements(own, differed) - _log_arrangements(everyone, differed)
        return math.exp(log_chance)

    def _first_step_in_doubt(self, rank: Rank, first_difference: int, differed: int, first_step: int) -> int:
        """Replay samples, so a device that errs again and again did so before it was first seen to.

        This goes back until enough replays agreed to show, at the rate seen since, that it was sound then.
        """
        if differed < _CONFIRMING:
            return first_difference
        steps = self._steps[rank]
        since = sum(each.replayed for each in steps if each.step >= first_difference)
        needed = _EXPECTED_TO_CLEAR * since / (differed - 1)
        in_doubt = first_difference
        for earlier in (each for each in reversed(steps) if each.step < first_difference):
            if earlier.is_whole and earlier.step == in_doubt - 1:
                return in_doubt
            in_doubt, needed = earlier.step, needed - earlier.replayed
            if needed <= 0:
                return in_doubt
        return min(first_step, in_doubt)


def _sort_of(seen: Seen) -> tuple[str, str, bool]:
    return seen.operator, seen.dtype, seen.how.is_beyond_rounding


def _log_arrangements(among: int, chosen: int) -> float:
    return math.lgamma(among + 1) - math.lgamma(among - chosen + 1)
