"""Runs the detectors over one attempt of a run, each training apart."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal

from rankwatch.schema.environment import Environment
from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import CheckBeforeSave, Limits
from rankwatch.schema.records import FrameworkInfo, RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord, TrainingSwitch
from rankwatch.schema.tensors import TensorTable
from rankwatch.settings.core import STRICT
from rankwatch.settings.load import Settings
from rankwatch_agent.detect.detector import Detector, registered
from rankwatch_agent.detect.digests import digests
from rankwatch_agent.detect.incidents import Incidents
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.provisional import Provisional, is_same_incident
from rankwatch_agent.detect.stamp import stamped
from rankwatch_agent.detect.training import GRACE_S, Panel, Training
from rankwatch_agent.detect.whereabouts import Whereabouts

__all__ = ["GRACE_S", "Engine"]

# Past this many, the training that was heard of longest ago gets its last verdict and is forgotten.
MAX_TRAININGS = 16
# These hold for a rank's later trainings too, whose detectors are therefore given them first.
_STANDING = (RankInfo, FrameworkInfo, Environment, Limits)

# An agent that replaces a dead one meets these conditions anew, and for this long takes them for the old.
_LASTING_KINDS = (
    "config_drift",
    "loss_scale",
    "non_finite",
    "optimizer_state",
    "outside_write",
    "replica_divergence",
    "stalled_parameter",
    "straggler",
)
_RESUMING_S = 120.0

# job: it sees every rank. node: it sees one node's ranks, and a gateway compares them with the others.
Role = Literal["job", "node", "gateway"]

_log = logging.getLogger(__name__)


class Engine:
    """Findings about a step are held until all ranks have reported it, so that a cause precedes its
    symptoms whichever rank's batch came first."""

    def __init__(
        self, settings: Settings, attempt: int = 0, earlier: Iterable[Finding] = (), role: Role = "job"
    ) -> None:
        self.job = Job(settings)
        # Detector name -> the error that switched it off.
        self.failed: dict[str, str] = {}
        self.provisional = Provisional()
        self._attempt = attempt
        self._role = role
        self._incidents = Incidents(earlier)
        self._lasting = [finding for finding in self.findings if finding.kind in _LASTING_KINDS]
        self._started_s: float | None = None
        kinds = [kind for kind in registered() if kind.compares_ranks or role != "gateway"]
        self._whole = Panel(self.job, (kind for kind in kinds if kind.spans_trainings))
        self._kinds = [kind for kind in kinds if not kind.spans_trainings]
        self._about_steps = {StepRecord, TrainingSwitch, CheckBeforeSave, TensorTable}.union(
            *(kind.wants for kind in self._kinds)
        )
        self._trainings: dict[int, Training] = {}
        self._whereabouts = Whereabouts()
        self._standing: dict[Hashable, tuple[Source, Record]] = {}
        self._node_sizes: dict[str, int] = {}
        # What the nodes have reported themselves, for a gateway not to report again.
        self._from_nodes: dict[str, Finding] = {}
        self._of_forgotten: list[Finding] = []

    @property
    def findings(self) -> list[Finding]:
        return self._incidents.findings

    @property
    def training(self) -> int:
        """The current one."""
        return self._whereabouts.current

    @property
    def settled_step(self) -> int:
        return self.settled_in(self.training)

    def settled_in(self, training: int) -> int:
        return self._trainings[training].settled_step if training in self._trainings else -1

    def observe(self, source: Source, record: Record, now_s: float) -> list[Record]:
        """Returns the digests that were made of the record, and judged with it."""
        if isinstance(record, Finding):
            if not record.id:
                record = stamped(record, self.job, self._attempt, record.training or source.training)
            elif self._role == "gateway":
                self._from_nodes[record.id] = record
            self._hold([record], now_s)
            return []
        if isinstance(record, RankInfo):
            self._node_sizes[source.node] = record.local_world_size or 1
        if (left := self._whereabouts.observe(source, record)) is not None:
            self.job.first_step.pop(source.rank, None)
            if left in self._trainings:
                self._trainings[left].left.add(source.rank)
            self._training(source.training, now_s).left.discard(source.rank)
        self.job.update(source, record)
        self._show(self._whole, source, record, now_s)
        if type(record) not in self._about_steps:
            return []
        training = self._training(source.training, now_s)
        if isinstance(record, StepRecord):
            training.note_step(source.rank, record.step, now_s)
            training.job.update(source, record)
        elif isinstance(record, _STANDING):
            self._standing[source.rank, type(record), getattr(record, "name", "")] = source, record
        training.save_checks.observe(source, record, now_s)
        self._show(training, source, record, now_s)
        made = list(digests(training.job, source, record)) if isinstance(record, TensorTable) else []
        for digest in made:
            self.observe(source, digest, now_s)
        return made

    def tick(self, now_s: float, up_to: Mapping[int, int] | None = None) -> list[Finding]:
        """The findings that are new or have changed. Steps above a training's `up_to` wait, until overdue."""
        found, ranks = [], self._expected_ranks()
        for number, training in self._trainings.items():
            if training.is_dormant:
                continue
            if now_s - training.last_seen_s > GRACE_S and training.is_deserted(ranks):
                found += self._finish(training)
                continue
            training.settled_step = training.due_step(now_s, ranks, (up_to or {}).get(number))
            found += self._ask(training, "settle", training.settled_step)
            found += training.release(now_s) + self._ask(training, "tick", now_s)
        found += self._ask(self._whole, "settle", self.settled_step) + self._ask(self._whole, "tick", now_s)
        return self._conclude(found, now_s)

    def finish(self, now_s: float) -> list[Finding]:
        found = [finding for training in self._trainings.values() for finding in self._finish(training)]
        found += self._ask(self._whole, "settle", self.settled_step) + self._ask(self._whole, "finish")
        return self._conclude(found, now_s)

    def has_all_ranks(self) -> bool:
        return len(self.job.ranks) >= self._expected_ranks()

    def _expected_ranks(self) -> int:
        return sum(self._node_sizes.values()) if self._role == "node" else self.job.world_size

    def _training(self, number: int, now_s: float) -> Training:
        training = self._trainings.get(number)
        if training is None:
            if len(self._trainings) >= MAX_TRAININGS:
                stalest = min(self._trainings, key=lambda each: self._trainings[each].last_seen_s)
                self._of_forgotten += self._finish(self._trainings.pop(stalest))
            # A gateway also waits for the nodes to have waited.
            patience_s = 1.0 if self._role == "gateway" else 0.4
            training = self._trainings[number] = Training(self.job.view(number), self._kinds, patience_s)
            for source, record in self._standing.values():
                self._show(training, source, record, now_s)
        training.last_seen_s, training.is_dormant = now_s, False
        return training

    def _finish(self, training: Training) -> list[Finding]:
        # The final weights are reported as of the step after the last.
        training.settled_step, training.is_dormant = training.newest_step + 1, True
        held, training.held = [finding for _, finding in training.held], []
        return self._ask(training, "settle", training.settled_step) + held + self._ask(training, "finish")

    def _show(self, panel: Panel, source: Source, record: Record, now_s: float) -> None:
        for detector in panel.by_record.get(type(record), ()):
            if self.failed and type(detector).__name__ in self.failed:
                continue
            # A gateway passes here for every rank on every step, so this spares the call to `_run`.
            try:
                found = [*detector.observe(source, record)]
            except Exception as error:
                self._switch_off(detector, error)
            else:
                if found:
                    self._hold(self._completed(detector, found), now_s)

    def _hold(self, found: list[Finding], now_s: float) -> None:
        for finding in found:
            self._training(finding.training, now_s).held.append((now_s, finding))

    def _ask(self, panel: Panel, method: str, *arguments: Any) -> list[Finding]:
        return [
            finding
            for detector in panel.detectors
            for finding in self._run(detector, getattr(detector, method), *arguments)
        ]

    def _conclude(self, found: list[Finding], now_s: float) -> list[Finding]:
        self._started_s = self._started_s or now_s
        if now_s - self._started_s > _RESUMING_S:
            self._lasting = []
        found, self._of_forgotten = self._of_forgotten + found, []
        new = [finding for finding in found if not self._is_reported(finding)]
        return self.provisional.hold_back(self._incidents.add(new, now_s))

    def _is_reported(self, finding: Finding) -> bool:
        """Under another id, by another agent."""
        if finding.id in self._from_nodes or finding.id in self._incidents:
            return False
        return any(is_same_incident(finding, other) for other in self._from_nodes.values()) or any(
            (finding.kind, finding.severity, finding.training) == (other.kind, other.severity, other.training)
            and (not finding.ranks or set(finding.ranks) & set(other.ranks))
            for other in self._lasting
        )

    def _run(
        self, detector: Detector, method: Callable[..., Iterable[Finding]], *arguments: Any
    ) -> list[Finding]:
        if type(detector).__name__ in self.failed:
            return []
        try:
            found = list(method(*arguments))
        except Exception as error:
            self._switch_off(detector, error)
            return []
        return self._completed(detector, found)

    def _switch_off(self, detector: Detector, error: Exception) -> None:
        if self.job.settings[STRICT]:
            raise error
        name = type(detector).__name__
        _log.error("detector %s failed and is switched off", name, exc_info=error)
        self.failed[name] = repr(error)

    def _completed(self, detector: Detector, found: list[Finding]) -> list[Finding]:
        found = [stamped(one, self.job, self._attempt, self._training_of(one, detector)) for one in found]
        if detector.compares_ranks and self._role == "node":
            self.provisional.mark(found)
        return found

    def _training_of(self, finding: Finding, detector: Detector) -> int:
        if finding.training or not detector.spans_trainings:
            return finding.training or detector.job.training
        return 0 if finding.step is None else self._whereabouts.of(next(iter(finding.ranks), None))
