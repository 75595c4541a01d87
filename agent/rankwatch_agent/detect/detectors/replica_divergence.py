"""Ranks that must hold the same weights and do not."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import ReplicaReport, Replicas, TensorInfo, UnusedWrapper
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.vote import Disagreement, vote
from rankwatch_agent.detect.wording import and_more_tensors

# Votes are kept after the count, so that a node which reports late is still compared with the others.
_KEPT_STEPS = 64
_MOST_VARIANTS_KEPT = 8

_Disagreements = dict[TensorInfo, Disagreement]


class _Variant(NamedTuple):
    report: ReplicaReport
    ranks: set[int]


@dataclass
class _Ballot:
    """The distinct reports of one group at one step."""

    # Keyed by their fingerprints.
    variants: dict[bytes, list[_Variant]] = field(default_factory=lambda: defaultdict(list))
    voters: set[int] = field(default_factory=set)

    def add(self, report: ReplicaReport) -> None:
        self.voters.update(report.ranks)
        alike = self.variants[report.packed_fingerprints]
        for other, ranks in alike:
            if other.tensors == report.tensors:
                ranks.update(report.ranks)
                return
        alike.append(_Variant(report, set(report.ranks)))


@dataclass
class _GroupHistory:
    last_agreed_step: int | None = None
    last_differed_step: int = -1
    # Suspects of the divergence that is still going on: it is reported once.
    reported: set[int] = field(default_factory=set)
    # (step, final) -> its ballot, the oldest first.
    counted: dict[tuple[int, bool], _Ballot] = field(default_factory=dict)


class ReplicaDivergence(Detector):
    wants = (ReplicaReport, UnusedWrapper)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # (step, final) -> group -> its ballot.
        self._open: dict[tuple[int, bool], dict[Replicas, _Ballot]] = defaultdict(dict)
        self._history: dict[Replicas, _GroupHistory] = defaultdict(_GroupHistory)
        self._bypassed: set[Replicas] = set()

    def observe(self, source: Source, record: ReplicaReport | UnusedWrapper) -> tuple[()]:
        if isinstance(record, UnusedWrapper):
            self._bypassed.add(record.replicas)
            return ()
        due = (record.step, record.final)
        ballots = self._open[due]
        if record.replicas not in ballots:
            counted = self._history[record.replicas].counted.pop(due, None)
            # A rank that reports a step again has restarted its count, and has other weights by now.
            is_late = counted and counted.voters.isdisjoint(record.ranks)
            ballots[record.replicas] = counted if counted and is_late else _Ballot()
        ballots[record.replicas].add(record)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for due in sorted(key for key in self._open if key[0] <= step):
            for replicas, ballot in self._open.pop(due).items():
                yield from self._vote(*due, replicas, ballot)
                counted = self._history[replicas].counted
                # One step can have several final votes, at a save and at the exit, which must not mix.
                if not due[1] and len(ballot.variants) <= _MOST_VARIANTS_KEPT:
                    counted[due] = ballot
                if len(counted) > _KEPT_STEPS:
                    del counted[next(iter(counted))]

    def _vote(self, step: int, final: bool, replicas: Replicas, ballot: _Ballot) -> Iterator[Finding]:
        history, voters = self._history[replicas], ballot.voters
        variants = [variant for alike in ballot.variants.values() for variant in alike]
        # When every rank differs from every other, that has been said, and is costly to work out again.
        if len(voters) < 2 or (
            len(variants) >= len(voters) > _MOST_VARIANTS_KEPT and voters <= history.reported
        ):
            return
        disagreements = vote(_copies(variants)) if len(variants) > 1 else {}
        if not disagreements:
            if history.reported <= voters and step >= history.last_differed_step:
                history.last_agreed_step, history.reported = step, set()
            return
        history.last_differed_step = step
        unreported = {
            tensor: found for tensor, found in disagreements.items() if not found.suspects <= history.reported
        }
        if unreported:
            history.reported.update(*(found.suspects for found in unreported.values()))
            total = len({tensor.name for variant in variants for tensor in variant.report.tensors})
            yield self._finding(step, final, replicas, unreported, len(voters), total)

    def _finding(
        self, step: int, final: bool, replicas: Replicas, found: _Disagreements, voters: int, total: int
    ) -> Finding:
        tensor, first = next(iter(found.items()))
        suspects = sorted(set().union(*(disagreement.suspects for disagreement in found.values())))
        agreed = self._history[replicas].last_agreed_step
        if agreed is not None and agreed > step:
            # The others agreed at a later step, while this report was still on its way.
            agreed = None
        from_start = agreed is None and step <= min(self.job.first_step.values(), default=step)
        evidence: dict[str, Any] = {
            "group": replicas.name,
            "group_size": replicas.size,
            "ranks_compared": voters,
            "majority": first.has_majority,
            "from_start": from_start,
            "last_agreed_step": agreed,
            "tensors": [each.name for each in found][:20],
            "tensor_count": len(found),
        }
        what = tensor.name
        # Updates since the fault have blurred its bits, so only the element can be trusted.
        if change := first.locate(tensor):
            evidence["element"] = change.element
            what += f"[{change.element}]"
        what = and_more_tensors(what, len(found))
        when = "from the start" if from_start else "" if agreed is None else f"(still equal at step {agreed})"
        differs = f"differ{'' if len(found) > 1 else 's'}"
        among = "from the other replicas" if first.has_majority else "between replicas, with no majority"
        # Code that swaps in averaged or best weights on one rank after training looks like this too.
        rewritten = final and 2 * len(found) > total
        return Finding(
            kind="replica_divergence",
            severity="warning" if rewritten else "critical",
            step=step,
            ranks=suspects,
            tensor=tensor.name,
            message=(
                f"{self.job.describe(suspects)}, {'final weights at ' if final else ''}step {step}, "
                f"{f'{what} {differs} {among} {when}'.strip()}. "
                f"{self._advice(replicas, from_start, rewritten, 'element' in evidence and len(found) == 1)}"
            ),
            evidence=evidence,
        )

    def _advice(self, replicas: Replicas, from_start: bool, rewritten: bool, one_element: bool) -> str:
        if replicas in self._bypassed:
            return (
                "The DistributedDataParallel wrapper never ran, so gradients are not averaged: "
                "call the wrapper, not the module inside it."
            )
        if from_start:
            return "Check that all ranks load the same weights, before the model is wrapped."
        if rewritten:
            return "Nothing to do if your code replaces the weights on some ranks after training."
        if one_element:
            return "One element points to corruption: test that device's memory, and resume from before it."
        return "Look for clipping, scheduling or writes that differ by rank, and resume from before it."


def _copies(variants: list[_Variant]) -> Iterator[tuple[TensorInfo, bytes, set[int]]]:
    for report, ranks in variants:
        for tensor, fingerprint in zip(report.tensors, report.fingerprints, strict=True):
            yield tensor, fingerprint.tobytes(), ranks
