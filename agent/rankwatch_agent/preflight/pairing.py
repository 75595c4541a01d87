"""Finds the node that spoils an all-reduce, by testing nodes in pairs and pairing the suspects anew."""

import itertools
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from rankwatch_agent.preflight.results import Check
from rankwatch_agent.preflight.speed import Reference, judged, references

ALL_REDUCE = "all-reduce between nodes"
MAX_ROUNDS = 6
_NO_WITNESS = "no good partner was left to tell which side is at fault"
_EITHER_SIDE = "so suspect both or their link"

Pair = tuple[int, int]


def blames_either_side(check: Check) -> bool:
    """By its words, which are all that a stored history has of it."""
    return check.name == ALL_REDUCE and (_NO_WITNESS in check.detail or _EITHER_SIDE in check.detail)


class Pairing:
    """One good pairing clears a node. Two bad ones, one of them with a cleared node, convict it."""

    def __init__(self, names: dict[int, str], baseline: dict[str, Reference]) -> None:
        self._names = names
        self._baseline = baseline
        self._results: list[tuple[Pair, Check]] = []
        self._rounds = 0
        # Node -> (partner, result), judged anew after each round, since the peers' typical time moves.
        self._met: dict[int, list[tuple[int, Check]]] = defaultdict(list)

    def next_round(self, present: Collection[int]) -> list[Pair]:
        """Empty when there is no more to learn."""
        nodes = [node for node in self._names if node in present]
        self._rounds += 1
        if self._rounds > MAX_ROUNDS:
            return []
        if len(nodes) == 3 and self._rounds <= 3:
            # Two pairs of three nodes share a node, so they would be equally slow if it were the culprit.
            return [list(itertools.combinations(nodes, 2))[self._rounds - 1]]
        undecided = [node for node in nodes if not self._cleared(node) and not self._is_faulty(node)]
        undecided.sort(key=lambda node: len(self._met[node]))
        witnesses = {node for node in nodes if self._cleared(node)}
        unpaired = set(undecided)
        pairs = []
        for node in undecided:
            if node not in unpaired:
                continue
            unpaired.remove(node)
            partners = [partner for partner, _ in self._met[node]]
            # A neighbour by rank is likely to share a switch, which keeps the times comparable.
            choices = witnesses or {other for other in unpaired if partners.count(other) < 2}
            if choices:
                partner = min(choices, key=lambda other: (partners.count(other), abs(other - node), other))
                witnesses.discard(partner)
                unpaired.discard(partner)
                pairs.append((node, partner))
        return pairs

    def record(self, results: dict[Pair, Check]) -> None:
        self._results += results.items()
        # Each node's best counts once, or the repeats of a slow node would become the norm.
        timed = sorted(self._results, key=lambda result: -(result[1].seconds or 0))
        best = {node: check for pair, check in timed if check.seconds for node in pair}
        peers = references(best.values(), at_least=3)
        self._met = defaultdict(list)
        for (one, other), check in self._results:
            against = {"other pairs": peers.get(check.kind), "the baseline": self._baseline.get(check.kind)}
            verdict = judged(check, against)
            self._met[one].append((other, verdict))
            self._met[other].append((one, verdict))

    def verdict(self, node: int) -> Check:
        met = self._met[node]
        if not met:
            return Check(name=ALL_REDUCE, status="not_checked", detail="no other node to pair it with")
        failed = [(partner, check) for partner, check in met if check.status == "fail"]
        if not self._cleared(node):
            partners = " and ".join(dict.fromkeys(self._names[partner] for partner, _ in failed))
            sure = any(self._cleared(partner) for partner, _ in failed)
            doubt = "" if sure else f"; {_NO_WITNESS}"
            return replace(failed[-1][1], detail=f"with {partners}: {failed[-1][1].detail}{doubt}")
        for partner, check in failed:
            # A slow turn that does not repeat is noise. A wrong sum or a broken link never is.
            if check.fault != "slow" and self._cleared(partner):
                detail = f"only with {self._names[partner]}, {_EITHER_SIDE}: {check.detail}"
                return replace(check, detail=detail)
        partner, check = next((partner, check) for partner, check in met if check.status == "pass")
        return replace(check, detail=f"with {self._names[partner]}: {check.detail}")

    def _cleared(self, node: int) -> bool:
        return any(check.status == "pass" for _, check in self._met[node])

    def _is_faulty(self, node: int) -> bool:
        met = self._met[node]
        return len(met) >= 2 and any(self._cleared(partner) for partner, _ in met)
