"""One incident, one finding: attaches symptoms to their root cause."""

import math
from collections.abc import Iterable

import msgspec

from rankwatch.schema.findings import GRAVITY, Finding

# Past this many of one kind and severity, more become symptoms of the last: a fault that repeats on
# every step must not flood the terminal or the store.
MAX_FINDINGS_PER_KIND = 1000
MAX_SYMPTOMS = 20

_CORRUPTION = ("canary", "weight_corruption", "recompute_mismatch", "optimizer_state")

# Symptom -> (the kinds that can cause it, the most steps by which it can follow). Listed causes first.
_CAUSES: dict[str, tuple[tuple[str, ...], float]] = {
    "recompute_mismatch": (("weight_corruption",), 0),
    "optimizer_state": (("weight_corruption", "non_finite"), 10),
    "non_finite": (_CORRUPTION, 10),
    "replica_divergence": ((*_CORRUPTION, "non_finite"), math.inf),
    "loss_scale": ((*_CORRUPTION, "non_finite"), math.inf),
    "gradient_outlier": ((*_CORRUPTION, "non_finite"), 10),
    "spike": ((*_CORRUPTION, "non_finite", "gradient_outlier", "spike"), 10),
    "stalled_parameter": (("non_finite", "loss_scale", "no_learning"), math.inf),
    "rank_failure": ((*_CORRUPTION, "non_finite", "hardware"), 10),
    "checkpoint": ((*_CORRUPTION, "non_finite"), math.inf),
    "hang": (("rank_failure", "hardware"), 10),
}
# No reduction carries these from one rank to another.
_ON_THE_SAME_RANK = ("recompute_mismatch", "replica_divergence")
_DEPTH = {kind: depth for depth, kind in enumerate(_CAUSES, 1)}


class Incidents:
    def __init__(self, earlier: Iterable[Finding] = ()) -> None:
        self._by_id = {finding.id: finding for finding in earlier}

    def __contains__(self, finding_id: str) -> bool:
        return finding_id in self._by_id

    @property
    def findings(self) -> list[Finding]:
        return list(self._by_id.values())

    def add(self, candidates: list[Finding], now_s: float) -> list[Finding]:
        """Returns the findings that are new or have changed."""
        changed: dict[str, Finding] = {}
        for candidate in sorted(candidates, key=_causes_first):
            if earlier := self._by_id.get(candidate.id):
                finding = _revised(earlier, candidate)
            elif earlier := self._cause_of(candidate):
                finding = _with_symptom(earlier, candidate)
            else:
                finding = msgspec.structs.replace(candidate, time_ns=candidate.time_ns or int(now_s * 1e9))
            if finding is not earlier:
                self._by_id[finding.id] = changed[finding.id] = finding
        return list(changed.values())

    def _cause_of(self, symptom: Finding) -> Finding | None:
        alike = []
        for earlier in self._by_id.values():
            # A hang is one of the whole attempt.
            is_related = earlier.training == symptom.training or symptom.kind == "hang"
            may_explain = is_related and not earlier.evidence.get("ignored")
            if may_explain and (_explains(earlier, symptom) or _spread_from(earlier, symptom)):
                return earlier
            if (earlier.kind, earlier.severity) == (symptom.kind, symptom.severity):
                alike.append(earlier)
        return alike[-1] if len(alike) >= MAX_FINDINGS_PER_KIND else None


def _causes_first(finding: Finding) -> tuple[int, int, int]:
    return finding.training, finding.step or 0, _DEPTH.get(finding.kind, 0)


def _revised(earlier: Finding, later: Finding) -> Finding:
    # Only another agent's version has a time already, and that agent has counted it.
    is_stale = later.time_ns and later.revision <= earlier.revision
    if not later.revision or is_stale or GRAVITY[later.severity] < GRAVITY[earlier.severity]:
        return earlier
    kept = {"symptoms": earlier.evidence["symptoms"]} if "symptoms" in earlier.evidence else {}
    revised = msgspec.structs.replace(
        later, time_ns=earlier.time_ns, revision=earlier.revision, evidence={**later.evidence, **kept}
    )
    if revised == earlier:
        return earlier
    return msgspec.structs.replace(revised, revision=max(earlier.revision + 1, later.revision))


def _explains(cause: Finding, symptom: Finding) -> bool:
    kinds, most_steps = _CAUSES.get(symptom.kind, ((), 0))
    if symptom.kind == "no_learning":
        return _keeps_from_learning(cause, symptom)
    if _is_in_gradient(symptom):
        # The reduction makes gradients equal anew on each step, whatever went before.
        most_steps = 0
    kind = "weight_corruption" if _is_in_gradient(cause) and not _is_in_gradient(symptom) else cause.kind
    if kind not in kinds or GRAVITY[cause.severity] < GRAVITY[symptom.severity]:
        return False
    if symptom.kind in _ON_THE_SAME_RANK and not set(cause.ranks) & set(symptom.ranks):
        return False
    # A damaged file is a fault of the storage, whatever the weights in it.
    if symptom.kind == "checkpoint" and symptom.evidence.get("cause") != "non_finite":
        return False
    # A hot GPU or a full disk is a warning, and stops no job. A failed GPU's host may be steps ahead of it.
    if kind == "hardware":
        return cause.severity == "critical" and abs((symptom.step or 0) - (cause.step or 0)) <= most_steps
    if cause.step is None or symptom.step is None or symptom.kind == "hang":
        return True
    return 0 <= symptom.step - cause.step <= most_steps


def _keeps_from_learning(cause: Finding, symptom: Finding) -> bool:
    if symptom.evidence.get("rule") == "weights_still":
        return cause.kind in ("stalled_parameter", "non_finite", "loss_scale") and cause.severity != "info"
    return symptom.evidence.get("rule") == "zero_gradients" and (
        cause.evidence.get("rule") == "gradients_discarded"
        or (cause.kind, cause.severity) == ("loss_scale", "critical")
    )


def _is_in_gradient(finding: Finding) -> bool:
    return finding.kind == "replica_divergence" and finding.evidence.get("rule") == "gradient"


def _spread_from(cause: Finding, symptom: Finding) -> bool:
    """Under model parallelism, replicas that differ feed other groups different activations and gradients.
    One changed element is a fault of its own."""
    if symptom.kind != "replica_divergence" or "element" in symptom.evidence:
        return False
    kinds = {cause.kind, *(earlier["kind"] for earlier in cause.evidence.get("symptoms", []))}
    agreed = symptom.evidence.get("last_agreed_step")
    has_widened = not symptom.evidence.get("majority") and (agreed is None or agreed < (cause.step or 0))
    return (
        symptom.kind in kinds
        and (has_widened or cause.evidence.get("group") != symptom.evidence.get("group"))
        and GRAVITY[cause.severity] >= GRAVITY[symptom.severity]
        and (cause.step or 0) <= (symptom.step or 0)
    )


def _with_symptom(cause: Finding, symptom: Finding) -> Finding:
    symptoms = cause.evidence.get("symptoms", [])
    summary = {"kind": symptom.kind, "step": symptom.step, "ranks": symptom.ranks, "tensor": symptom.tensor}
    if summary in symptoms or len(symptoms) >= MAX_SYMPTOMS:
        return cause
    return msgspec.structs.replace(cause, evidence={**cause.evidence, "symptoms": [*symptoms, summary]})
