"""Ranks that must hold the same weights, or receive the same gradients, and do not."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import CheckBeforeSave
from rankwatch.schema.records import Source
from rankwatch.schema.tensors import (
    GRADIENT,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    ReplicaReport,
    Replicas,
    TensorInfo,
    UnusedWrapper,
)
from rankwatch_agent.detect.ballot import Ballot
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.gradient_vote import Fault, GradientVote
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.vote import Disagreement
from rankwatch_agent.detect.wording import and_more_tensors

# Votes are kept after the count, so that a node which reports late is still compared with the others.
_KEPT_BALLOTS = 128
_MOST_VARIANTS_KEPT = 8

# The moments of a step, in order: after the update that led to it, before its own, at a save or the exit,
# and after the reduction.
_AFTER, _BEFORE, _FINAL, _REDUCED = range(4)
_MOMENTS = {WEIGHT_AFTER: _AFTER, WEIGHT_BEFORE: _BEFORE, GRADIENT: _REDUCED}

_Disagreements = dict[TensorInfo, Disagreement]


@dataclass
class _GroupHistory:
    last_agreed_step: int | None = None
    last_differed_step: int = -1
    # The step that the latest update led to, if the replicas were equal right after it.
    updated_alike: int | None = None
    # Suspects of the divergence that is still going on: it is reported once.
    reported: set[int] = field(default_factory=set)
    # Its step, moment and key, while it is a tie that the ranks which did not vote may yet break.
    tie: tuple[int, int, str] | None = None
    # By step and moment.
    counted: Recent[tuple[int, int], Ballot] = field(default_factory=lambda: Recent(_KEPT_BALLOTS))
    gradients: GradientVote = field(default_factory=GradientVote)


class ReplicaDivergence(Detector):
    wants = (ReplicaReport, UnusedWrapper, CheckBeforeSave)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # (step, moment) -> group -> its ballot.
        self._open: dict[tuple[int, int], dict[Replicas, Ballot]] = defaultdict(dict)
        self._history: dict[Replicas, _GroupHistory] = defaultdict(_GroupHistory)
        self._bypassed: set[Replicas] = set()
        self._save_step: int | None = None

    def observe(self, source: Source, record: ReplicaReport | UnusedWrapper | CheckBeforeSave) -> tuple[()]:
        if isinstance(record, UnusedWrapper):
            self._bypassed.add(record.replicas)
        elif isinstance(record, CheckBeforeSave):
            self._save_step = record.step
        elif record.scope in _MOMENTS:
            due = (record.step, _FINAL if record.final else _MOMENTS[record.scope])
            ballots = self._open[due]
            if record.replicas not in ballots:
                counted = self._history[record.replicas].counted.pop(due, None)
                # A rank that reports a step again has restarted its count, and has other weights by now.
                is_late = counted and counted.voters.isdisjoint(record.ranks)
                ballots[record.replicas] = counted if counted and is_late else Ballot()
            ballots[record.replicas].add(record)
        return ()

    def settle(self, step: int) -> Iterator[Finding]:
        for due in sorted(key for key in self._open if key[0] <= step):
            for replicas, ballot in self._open.pop(due).items():
                if len(ballot.voters) > 1:
                    yield from self._count(*due, replicas, ballot)
                # One step can have several final votes, at a save and at the exit, which must not mix.
                is_awaited = due[1] in (_BEFORE, _REDUCED) or due == (self._save_step, _AFTER)
                has_room = len(ballot.voters) < replicas.size or due[1] == _BEFORE
                if is_awaited and has_room and ballot.most_versions() <= _MOST_VARIANTS_KEPT:
                    self._history[replicas].counted[due] = ballot

    def _count(self, step: int, moment: int, replicas: Replicas, ballot: Ballot) -> Iterator[Finding]:
        history = self._history[replicas]
        if moment == _REDUCED:
            for fault in history.gradients.count(step, ballot):
                yield self._gradient_finding(replicas, fault)
        elif moment == _AFTER:
            # Some optimizers share their results only later. The next step's vote can wait for that, but a
            # rank that saves alone has no other peers than these.
            was_alike = history.updated_alike is not None
            history.updated_alike = step if ballot.is_unanimous() else None
            if was_alike and step == self._save_step and history.updated_alike is None:
                yield from self._vote(step, moment, replicas, ballot)
        else:
            yield from self._vote(step, moment, replicas, ballot)

    def _vote(self, step: int, moment: int, replicas: Replicas, ballot: Ballot) -> Iterator[Finding]:
        history, voters = self._history[replicas], ballot.voters
        cause, history.gradients.unconfirmed = history.gradients.unconfirmed, None
        # What has been said is costly to work out again on every step.
        dissenters = ballot.dissenters(history.reported) if history.reported else None
        if dissenters and dissenters <= history.reported:
            history.last_differed_step = step
            if history.tie and history.reported <= voters:
                yield from self._break_tie(replicas, ballot, *history.tie)
            return
        disagreements = ballot.disagreements()
        if not disagreements:
            if history.reported <= voters and step >= history.last_differed_step:
                history.last_agreed_step, history.reported, history.tie = step, set(), None
            return
        history.last_differed_step = step
        unreported = {
            tensor: found for tensor, found in disagreements.items() if not found.suspects <= history.reported
        }
        if unreported:
            if cause:
                yield self._gradient_finding(replicas, cause)
            finding = self._finding(step, moment, replicas, unreported, ballot)
            history.tie = None
            if not (history.reported or finding.evidence["majority"]) and len(voters) < replicas.size:
                finding.id = f"{replicas} {step} {moment}"
                history.tie = step, moment, finding.id
            history.reported.update(finding.ranks)
            yield finding

    def _break_tie(
        self, replicas: Replicas, ballot: Ballot, step: int, moment: int, key: str
    ) -> Iterator[Finding]:
        """Ranks do not all check the same steps, and a later vote may have more of them."""
        history = self._history[replicas]
        if (outvoted := ballot.dissenters()) and outvoted < history.reported:
            finding = self._finding(step, moment, replicas, ballot.disagreements(), ballot)
            finding.id, history.reported, history.tie = key, outvoted, None
            yield finding

    def _gradient_finding(self, replicas: Replicas, fault: Fault) -> Finding:
        what, located = fault.in_words()
        agreed = self._history[replicas].last_agreed_step
        evidence = {
            "rule": "gradient",
            "group": replicas.name,
            "group_size": replicas.size,
            "ranks_compared": fault.voters,
            "majority": fault.found.has_majority,
            "last_agreed_step": None if agreed is None else min(agreed, fault.step),
            "tensors": [fault.tensor.name],
            "tensor_count": 1,
            **located,
        }
        what += (
            f" differs {_among(fault.found)}. Test the memory and links of "
            f"{'that device' if fault.found.has_majority else 'those devices'}, and resume from before it."
        )
        suspects = sorted(fault.found.suspects)
        return self.finding(
            "replica_divergence", "critical", suspects, fault.step, what, evidence, fault.tensor.name
        )

    def _finding(
        self, step: int, moment: int, replicas: Replicas, found: _Disagreements, ballot: Ballot
    ) -> Finding:
        final = moment == _FINAL
        total = len({tensor.name for one, *_ in ballot.layouts() for tensor in one.report.tensors})
        tensor, first = next(iter(found.items()))
        suspects = sorted(set().union(*(disagreement.suspects for disagreement in found.values())))
        agreed = self._history[replicas].last_agreed_step
        if agreed is not None and agreed > step:
            # The others agreed at a later step, while this report was still on its way.
            agreed = None
        from_start = agreed is None and step <= min(self.job.first_step.values(), default=step)
        evidence: dict[str, Any] = {
            "rule": "weights",
            "group": replicas.name,
            "group_size": replicas.size,
            "ranks_compared": len(ballot.voters),
            "majority": first.has_majority,
            "from_start": from_start,
            "last_agreed_step": agreed,
            "tensors": [each.name for each in found][:20],
            "tensor_count": len(found),
        }
        what = tensor.name
        if change := first.locate(tensor):
            evidence["element"] = change.element
            what += f"[{change.element}]"
            # An update since the fault would have blurred its bits.
            if self._history[replicas].updated_alike == step and len(change.bits) == len(found) == 1:
                evidence["bit"] = change.bits[0]
                what += f", bit {change.bits[0]},"
        what = and_more_tensors(what, len(found))
        when = "from the start" if from_start else "" if agreed is None else f"(still equal at step {agreed})"
        differs = f"differ{'' if len(found) > 1 else 's'}"
        among = _among(first)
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
            return (
                "Nothing to do if your code replaces the weights on some ranks after training; "
                "otherwise resume from a step at which they were equal."
            )
        if one_element:
            return "One element points to corruption: test that device's memory, and resume from before it."
        return "Look for clipping, scheduling or writes that differ by rank, and resume from before it."


def _among(found: Disagreement) -> str:
    return "from the other replicas" if found.has_majority else "between replicas, with no majority"
