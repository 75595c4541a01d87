"""What a finding says about hardware. Nodes are drained on this, so whatever a job can cause says nothing."""

from typing import Literal

from rankwatch.schema.findings import Finding

# proof: enough to take the node out of service. hint: only when several jobs agree.
Weight = Literal["proof", "hint"]

_WRONG_BITS = ("canary", "weight_corruption", "recompute_mismatch")
# Other warnings about a GPU, such as XID 13, usually follow a bug in a kernel.
_AILING_GPU = {"remapped", "throttled"}


def weight(finding: Finding) -> Weight | None:
    """How much it says against its one host. None for an ignored finding, and for several suspects."""
    evidence, is_critical = finding.evidence, finding.severity == "critical"
    if finding.severity == "info" or len(finding.hosts) != 1:
        return None
    if finding.kind == "straggler":
        return "hint" if (evidence.get("pattern"), evidence.get("cause")) == ("steady", "compute") else None
    if len(finding.ranks) > 1:
        return None
    if finding.kind == "hardware" and "gpu" in evidence:
        return "proof" if is_critical else "hint" if _AILING_GPU & set(evidence.get("events", ())) else None
    if is_critical and finding.kind in _WRONG_BITS:
        return "proof"
    if is_critical and finding.kind == "replica_divergence" and _is_one_outvoted_element(finding):
        # Code that clamps a scalar on one rank changes one element too, and that is always element 0.
        return "proof" if evidence["element"] else "hint"
    return None


def signature(finding: Finding) -> tuple[object, ...] | None:
    """Chance does not strike two devices alike: two suspects of one run with the same point to the job."""
    spot = (finding.tensor, finding.evidence.get("element"))
    return (finding.kind, finding.training, finding.step, *spot) if finding.tensor else None


def _is_one_outvoted_element(finding: Finding) -> bool:
    evidence = finding.evidence
    return bool(
        "element" in evidence
        and evidence.get("majority")
        and evidence.get("tensor_count", 1) == 1
        and not evidence.get("from_start")
    )
