"""Reads the files of one save or load, and gives the verdict."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from rankwatch.checkpoint.examination import Examination, Options
from rankwatch.checkpoint.manifest import remove_seal
from rankwatch.checkpoint.names import owner_of
from rankwatch.checkpoint.report import CheckpointError, Fault, Report
from rankwatch.checkpoint.storage import Target
from rankwatch.safety.scrub import scrub_text
from rankwatch.safety.user_text import packable
from rankwatch.schema.checkpoints import UNCHECKED, CheckpointChecked, CheckpointFault
from rankwatch_agent.node.saves.ledger import Ledger
from rankwatch_agent.node.saves.memory import MemoryCheck, looks_like_damage
from rankwatch_agent.node.saves.transfers import Transfer

_MAX_FAULTS = 20
_SEAL_ALGORITHM = "xxh3_128"


@dataclass(frozen=True)
class Auditor:
    ledger: Ledger
    quick: bool
    seals: bool
    # On several nodes, each agent reads its own ranks' shards, and the leader checks that all are there.
    spans_nodes: bool
    leads: bool
    progress: Callable[[int, int], None]

    def audit(self, transfer: Transfer, target: Target, was_touched: bool) -> CheckpointChecked:
        """`was_touched`: something that we do not watch has written to it since the save ended."""
        options = self._options(transfer, target)
        if options.algorithm and not any(part.error for part in transfer.parts.values()):
            # Were the agent ended before it seals, the seal of what this save replaced would condemn it.
            with contextlib.suppress(CheckpointError, OSError):
                remove_seal(target)
        examination = Examination(target, options)
        report = examination.run()
        if report.verdict == "in_progress":
            return verdict_on(transfer, "in_progress", note=str(report.problems[0]))
        faults = [fault for fault in examination.survey.faults if self._counts(fault, transfer, options)]
        with examination.survey.reader() as reader:
            memory = MemoryCheck(examination, reader)
            if not self.quick:
                memory.compare(transfer)
                if not transfer.is_save:
                    memory.compare_with_saved(self.ledger)
        if was_touched and not faults and not looks_like_damage(memory.faults, memory.compared):
            return verdict_on(transfer, UNCHECKED, note="something else wrote over it before it was read")

        note = ""
        if memory.faults or any(fault.verdict == "corrupt" for fault in faults):
            verdict = "corrupt"
        elif faults:
            verdict = "incomplete"
        else:
            verdict = "valid" if report.verdict == "valid" or memory.covers_all_unguarded() else "unverified"
            if transfer.is_save and report.ok:
                note = self._record_and_seal(transfer, examination, report, memory)
        # What memory shows comes first, since it can name the element.
        found = [*memory.faults, *map(_as_reported, faults)]
        return replace(
            verdict_on(transfer, verdict, found, note),
            format=report.format,
            size_bytes=sum(entry.size_bytes for entry in examination.survey.entries.values()),
            compared_tensors=memory.compared,
            can_resume=examination.survey.has_training_state,
        )

    def _options(self, transfer: Transfer, target: Target) -> Options:
        is_split = self.spans_nodes and target.file is None
        seals = self.seals and transfer.is_save and transfer.holds_weights
        seals = seals and (not is_split or (self.leads and transfer.shared_storage))
        files = {file for part in transfer.parts.values() for file in part.files}
        writers = {
            held.writer for part in transfer.parts.values() for record in part.held for held in record.tensors
        }
        owners = {str(rank) for rank in writers - {None} or transfer.ranks}

        def selects(name: str) -> bool:
            owner = owner_of(name)
            return not is_split or seals or name in files or owner in owners or (self.leads and owner is None)

        return Options(
            quick=self.quick and not seals,
            node_local=is_split and not transfer.shared_storage,
            progress=self.progress,
            algorithm=_SEAL_ALGORITHM if seals else None,
            # A seal that is there already is of whatever this save replaced.
            ignores_seal=transfer.is_save,
            selects=selects,
            fingerprints=not self.quick and any(part.held for part in transfer.parts.values()),
            expects_weights=transfer.holds_weights,
        )

    def _counts(self, fault: Fault, transfer: Transfer, options: Options) -> bool:
        if not transfer.is_save and fault.verdict == "incomplete":
            # A load that succeeded found all that it needed.
            return any(part.error for part in transfer.parts.values())
        return self.leads or options.selects(fault.problem.file or "")

    def _record_and_seal(
        self, transfer: Transfer, examination: Examination, report: Report, memory: MemoryCheck
    ) -> str:
        survey = examination.survey
        for file, tensors in memory.matched.items():
            if transfer.holds_weights and file in survey.contents and not survey.contents[file].checksummed:
                self.ledger.keep(survey.target.folder.join(file), tensors)
        if examination.options.algorithm:
            owners = {
                file or survey.target.file or "": str(part.rank)
                for part in transfer.parts.values()
                for file in part.files
                if part.rank is not None
            }
            try:
                examination.seal(report, owners)
            except CheckpointError as error:
                return f"it is not sealed: {error}"
        return ""


def verdict_on(
    transfer: Transfer, verdict: str, faults: list[CheckpointFault] | None = None, note: str = ""
) -> CheckpointChecked:
    return CheckpointChecked(
        operation=transfer.operation,
        path=transfer.path,
        step=transfer.step,
        ranks=transfer.ranks,
        start_ns=transfer.start_ns,
        time_ns=time.time_ns(),
        verdict=verdict,
        faults=(faults or [])[:_MAX_FAULTS],
        note=_text(note),
        holds_weights=transfer.holds_weights,
        steps_during_save=max(part.steps_meanwhile for part in transfer.parts.values()),
    )


def _as_reported(fault: Fault) -> CheckpointFault:
    cause = "non_finite" if fault.non_finite else "changed" if fault.by_manifest else "file"
    problem = fault.problem
    return CheckpointFault(
        cause,
        _text(problem.message),
        problem.file and _text(problem.file),
        problem.tensor and _text(problem.tensor),
    )


def _text(text: str) -> str:
    return packable(scrub_text(text[:1000]))
