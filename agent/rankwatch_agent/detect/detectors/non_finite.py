"""NaN and infinity, traced to the rank and step on which they first appeared."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rankwatch.schema.causes import NonFiniteOrigin
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.integrity import LOCAL_GRADIENT
from rankwatch.schema.monitors import (
    GRADIENT_UNREDUCED,
    MODULE,
    MODULE_INPUT,
    MODULE_INPUT_GRADIENT,
    MODULE_OUTPUT,
    MODULE_OUTPUT_GRADIENT,
    SCOPES,
    module_of,
)
from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import (
    GRADIENT,
    STATE_AFTER,
    STATE_BEFORE,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    WEIGHT_FINAL,
    WEIGHT_SAVED,
    NonFiniteTensors,
)
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known
from rankwatch_agent.detect.origin_wording import account
from rankwatch_agent.detect.samples import samples_of

_LOSS = "loss"

# Where it was seen, earliest in the step first: the first with evidence names the origin. Past the
# reduction every rank has it, so the later ones cannot choose between ranks.
_SITES = {
    WEIGHT_BEFORE: ("the weight {} is not finite", "Resume from a checkpoint saved before this step."),
    WEIGHT_SAVED: ("the weight {} is not finite at a save", "Resume from the checkpoint before it."),
    MODULE_OUTPUT: ("{} is not finite", "Look at that module's arithmetic and its weights."),
    _LOSS: ("the loss is not finite", "Look at the model's arithmetic, the loss function and the batch."),
    LOCAL_GRADIENT: (
        "the gradient of {} is not finite before any reduction, though the loss is",
        "It arose in backward: look for a root, logarithm or division at zero, or an overflow.",
    ),
    STATE_BEFORE: (
        "the optimizer state {} is not finite",
        "Resume from a checkpoint saved before this step.",
    ),
    GRADIENT: ("the gradient of {} is not finite", "Resume from a checkpoint saved before this step."),
    WEIGHT_AFTER: ("the weight {} is not finite after the update", "Check the learning rate and epsilon."),
    STATE_AFTER: ("the optimizer state {} is not finite after the update", "Look for a huge gradient."),
    WEIGHT_FINAL: ("the final weight {} is not finite", "Use a checkpoint saved before the end."),
}
# A loss scaler provokes overflows and then skips the update, so these are no fault on such a step.
_EXCUSED_BY_SKIP = (MODULE_OUTPUT, _LOSS, LOCAL_GRADIENT, GRADIENT)
# These alone may belong to a batch that the user's code then left out, or masked.
_HARMLESS_ALONE = {MODULE_OUTPUT, _LOSS}
# Site -> the scopes of what goes into a module and of what comes out, in that pass.
_PASSES = {
    MODULE_OUTPUT: (MODULE_INPUT, MODULE_OUTPUT),
    LOCAL_GRADIENT: (MODULE_OUTPUT_GRADIENT, MODULE_INPUT_GRADIENT),
}
# By site, and by whether the module produced the NaN.
_WORDING = {
    (MODULE_OUTPUT, True): ("{} is the first module to produce a NaN", _SITES[MODULE_OUTPUT][1]),
    (MODULE_OUTPUT, False): (
        "{} is the first watched module to be given a NaN",
        "Look at that rank's batch, and at the code that runs before the module.",
    ),
    (LOCAL_GRADIENT, True): ("the backward of {} is the first to produce a NaN", _SITES[LOCAL_GRADIENT][1]),
    (LOCAL_GRADIENT, False): (
        "backward first brings a NaN to the output of {}",
        "Look at the code that runs after the module, such as the loss.",
    ),
}
# An incident is over after this many steps without evidence, and never before a clean check.
_QUIET_STEPS = 100


@dataclass
class _Sightings:
    # Site -> rank -> the first tensor there.
    sites: dict[str, dict[int | None, str | None]] = field(default_factory=lambda: defaultdict(dict))
    # Rank -> scope -> the activations that hold NaN, in the order in which they arose.
    activations: dict[int | None, dict[str, list[str]]] = field(default_factory=lambda: defaultdict(dict))
    # Those that tell of an origin or of samples.
    records: dict[int | None, StepRecord] = field(default_factory=dict)
    skipped: bool = False


class NonFinite(Detector):
    wants = (StepRecord, NonFiniteTensors)
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._pending: dict[int, _Sightings] = defaultdict(_Sightings)
        self._last_seen_step: int | None = None
        self._open: Severity | None = None
        # Masks kept as parameters hold -inf from the start.
        self._infinite_by_design: set[str] = set()

    def observe(self, source: Source, record: StepRecord | NonFiniteTensors) -> tuple[()]:
        if isinstance(record, NonFiniteTensors):
            self._observe_tensors(source, record)
            return ()
        if record.loss is not None and not math.isfinite(record.loss):
            self._pending[record.step].sites[_LOSS][source.rank] = None
        if record.non_finite_local_gradient:
            self._pending[record.step].sites[LOCAL_GRADIENT].setdefault(
                source.rank, record.non_finite_local_gradient
            )
        if record.non_finite_origin or record.micro_batches:
            self._pending[record.step].records[source.rank] = record
        if record.skipped:
            self._pending[record.step].skipped = True
        return ()

    def _observe_tensors(self, source: Source, record: NonFiniteTensors) -> None:
        if record.scope in SCOPES[MODULE]:
            # Infinities are at home in activations: attention masks are made of them.
            if record.with_nans:
                sightings = self._pending[record.step]
                sightings.activations[source.rank].setdefault(record.scope, record.with_nans)
                if record.scope == MODULE_OUTPUT:
                    sightings.sites[MODULE_OUTPUT].setdefault(source.rank, record.with_nans[0])
            return
        if record.scope in (WEIGHT_BEFORE, WEIGHT_SAVED) and source.rank not in self.job.latest:
            self._infinite_by_design.update(record.with_only_infinities)
        unexpected = [name for name in record.with_only_infinities if name not in self._infinite_by_design]
        site = LOCAL_GRADIENT if record.scope == GRADIENT_UNREDUCED else record.scope
        if site in _SITES and (names := record.with_nans + unexpected):
            self._pending[record.step].sites[site].setdefault(source.rank, names[0])

    def settle(self, step: int) -> Iterator[Finding]:
        for due in sorted(pending for pending in self._pending if pending <= step):
            sightings = self._pending.pop(due)
            # The check before a save asks for a verdict before the step has said whether it was skipped.
            latest = self.job.latest.values()
            has_scaler = any(one.loss_scale for one in latest)
            excused = sightings.skipped or (has_scaler and all(one.step < due for one in latest))
            sites = {
                site: sightings.sites[site]
                for site in _SITES
                if site in sightings.sites and not (excused and site in _EXCUSED_BY_SKIP)
            }
            # A scaler sees every gradient that is applied, so one that it let pass belongs to no update.
            if not sites or (has_scaler and list(sites) == [LOCAL_GRADIENT]):
                continue
            severity: Severity = "warning" if sites.keys() <= _HARMLESS_ALONE else "critical"
            if self._is_new_incident(due, severity):
                self._open = severity
                yield self._finding(due, severity, sites, sightings)
            self._last_seen_step = due

    def _is_new_incident(self, step: int, severity: Severity) -> bool:
        if self._last_seen_step is None or (self._open, severity) == ("warning", "critical"):
            return True
        return step - self._last_seen_step > max(_QUIET_STEPS, 2 * self.job.longest_interval())

    def _finding(
        self,
        step: int,
        severity: Severity,
        sites: dict[str, dict[int | None, str | None]],
        sightings: _Sightings,
    ) -> Finding:
        site, tensors = next(iter(sites.items()))
        tensor = next(iter(tensors.values()))
        what, advice = _SITES[site]
        what, ranks = what.format(tensor), known(*tensors)
        evidence: dict[str, Any] = {
            "first_seen_in": site,
            "seen_in": {name: known(*seen) for name, seen in sites.items()},
        }
        if site in _PASSES and (
            origin := _origin(sightings.activations[next(iter(tensors))], *_PASSES[site])
        ):
            tensor, produced = origin
            evidence |= {"module": tensor, "produced_there": produced}
            what, advice = _WORDING[site, produced][0].format(tensor), _WORDING[site, produced][1]
        elif traced := _traced(site, tensors, sightings):
            record, found = traced
            what, advice = account(found, True if record.checked else None)
            evidence |= {
                key: value for key, value in msgspec.structs.asdict(found).items() if value is not None
            }
            tensor = (
                evidence.pop("tensor", None)
                or evidence.pop("gradient", None)
                or found.module
                or found.block
                or tensor
            )
            ranks = _first_to_have_it(ranks, found, sightings)
        if site in (MODULE_OUTPUT, _LOSS, LOCAL_GRADIENT, GRADIENT):
            samples = samples_of(
                {rank: record for rank, record in sightings.records.items() if rank is None or rank in ranks}
            )
            advice, evidence = advice + samples.sentence, evidence | samples.evidence
        if severity == "warning":
            advice += " The watched gradients stayed finite."
        return self.finding("non_finite", severity, ranks, step, f"{what}. {advice}", evidence, tensor)


def _traced(
    site: str, ranks: Iterable[int | None], sightings: _Sightings
) -> tuple[StepRecord, NonFiniteOrigin] | None:
    """The earliest origin that one of these ranks has found."""
    found = [
        (record, record.non_finite_origin)
        for rank in (ranks if site in (_LOSS, LOCAL_GRADIENT, GRADIENT) else ())
        if (record := sightings.records.get(rank)) and record.non_finite_origin
    ]
    # A rank's gradients may hold a peer's NaN, and so do its activations under tensor parallelism.
    return min(found, key=lambda each: (each[1].micro_batch, each[1].arose_in != "batch"), default=None)


def _first_to_have_it(ranks: list[int], first: NonFiniteOrigin, sightings: _Sightings) -> list[int]:
    """A rank with a NaN in its batch is the only suspect. A reduction after each micro-batch puts a NaN into
    the gradients to which the peers add their next."""
    origins = {rank: record.non_finite_origin for rank, record in sightings.records.items()}
    if first.arose_in == "batch":
        return [rank for rank in ranks if (own := origins.get(rank)) and own.arose_in == "batch"]
    infected = {
        rank
        for rank, own in origins.items()
        if own and own.arose_in == "backward" and own.micro_batch > first.micro_batch
    }
    return [rank for rank in ranks if rank not in infected]


def _origin(activations: dict[str, list[str]], going_in: str, coming_out: str) -> tuple[str, bool] | None:
    """The first module with a NaN, and whether it produced it rather than was given it."""
    given = [module_of(name) for name in activations.get(going_in, ())]
    gave = [module_of(name) for name in activations.get(coming_out, ())]
    if going_in == MODULE_INPUT:
        # A module returns after those inside it, so the first to return a NaN is the innermost.
        return (gave[0], True) if gave[0] not in given else (given[0], False)
    # One gradient is both a module's result and the next one's argument, so look for a result alone.
    producers = [module for module in gave if module not in given]
    if producers:
        return max((name for name in producers if name.startswith(producers[0])), key=len), True
    return (given[0], False) if given else None
