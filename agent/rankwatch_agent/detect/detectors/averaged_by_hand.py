"""Ranks that apply the same gradients are replicas, though no wrapper says so, and hold the same weights."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import LoneTensors
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import GRADIENT
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known
from rankwatch_agent.detect.rules import Rule
from rankwatch_agent.detect.vote import vote
from rankwatch_agent.detect.wording import and_more_tensors

_STEPS_ALIKE = 3

# Rank -> tensor -> digest.
_Digests = dict[int, dict[str, int]]


class AveragedByHand(Detector):
    wants = (LoneTensors,)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rule = Rule(self, "replica_divergence", "averaged_by_hand")
        # Step -> its weights and its gradients.
        self._open: dict[int, tuple[_Digests, _Digests]] = defaultdict(lambda: ({}, {}))
        # A group of ranks -> its steps in a row with the same gradients, and what these last were.
        self._alike: Counter[tuple[int, ...]] = Counter()
        self._latest: dict[tuple[int, ...], dict[str, int]] = {}
        self._agreed: dict[tuple[int, ...], int] = {}

    def observe(self, source: Source, record: LoneTensors) -> tuple[()]:
        for rank in known(source.rank):
            self._open[record.step][record.scope == GRADIENT].setdefault(rank, {}).update(record.digests)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for number in sorted(each for each in self._open if each <= step):
            weights, gradients = self._open.pop(number)
            if len(gradients) < 2:
                continue
            groups: dict[frozenset[tuple[str, int]], list[int]] = defaultdict(list)
            for rank in sorted(gradients):
                groups[frozenset(gradients[rank].items())].append(rank)
            shared = {tuple(ranks): gradients[ranks[0]] for ranks in groups.values() if len(ranks) > 1}
            # Gradients that are constant or zero are equal whatever the weights.
            self._alike = Counter(
                {
                    group: self._alike[group] + (now != self._latest.get(group))
                    for group, now in shared.items()
                }
            )
            self._latest = shared
            for group, applied in shared.items():
                yield from self._vote(number, group, weights, applied)

    def _vote(
        self, step: int, group: tuple[int, ...], weights: _Digests, gradients: dict[str, int]
    ) -> Iterator[Finding]:
        found = vote(
            (name, digest.to_bytes(8, "little"), [rank])
            for rank in group
            for name, digest in weights.get(rank, {}).items()
            if gradients.get(name)
        )
        if not found and all(rank in weights for rank in group):
            self._agreed[group] = step
        elif found and self._alike[group] >= _STEPS_ALIKE:
            names, agreed = list(found), self._agreed.get(group)
            what = f"{and_more_tensors(names[0], len(names))} differ{'' if len(names) > 1 else 's'}"
            when = "from the start" if agreed is None else f"(still equal at step {agreed})"
            yield from self._rule.broken(
                sorted(set().union(*(each.suspects for each in found.values()))),
                step,
                f"{what} between ranks that apply the same gradients {when}",
                "Broadcast the weights from one rank before training, with dist.broadcast()"
                if agreed is None
                else "Look for scheduling or writes that differ by rank, or test that device's memory",
                tensor=names[0],
                tensors=names[:20],
                last_agreed_step=agreed,
            )
