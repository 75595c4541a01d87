"""Findings: what a detector reports, and the kinds that exist."""

import math
from typing import Any, Literal

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.records import Record
from rankwatch.schema.telemetry import SUSPECT_DEVICE, SUSPECT_HOST, SUSPECT_NODE

Severity = Literal["info", "warning", "critical"]

GRAVITY = {"info": 0, "warning": 1, "critical": 2}

FINDING_EVENT = "rankwatch.finding"

# Kind -> the severities that it can have.
KINDS: dict[str, tuple[Severity, ...]] = {
    "canary": ("critical",),
    "checkpoint": ("info", "warning", "critical"),
    "config_drift": ("warning",),
    "gradient_outlier": ("warning",),
    "hang": ("warning", "critical"),
    "hardware": ("info", "warning", "critical"),
    "loss_scale": ("info", "warning", "critical"),
    "memory_growth": ("info", "warning"),
    "no_learning": ("info", "warning"),
    "non_finite": ("warning", "critical"),
    "optimizer_state": ("warning", "critical"),
    "outside_write": ("info",),
    "rank_failure": ("info", "warning", "critical"),
    "recompute_mismatch": ("warning", "critical"),
    "repeated_data": ("info", "warning"),
    "replica_divergence": ("warning", "critical"),
    "resume": ("info", "warning"),
    "slowdown": ("info", "warning"),
    "spike": ("info", "warning"),
    "stalled_parameter": ("warning",),
    "straggler": ("warning",),
    "training_loop": ("info", "warning"),
    "weight_corruption": ("critical",),
}


class Finding(Record):
    """One incident. A later record with the same `id` replaces it: it has gained evidence or symptoms."""

    kind: str
    severity: Severity
    # What happened, starting with the rank, step and tensor; then what to do next.
    message: str
    step: int | None = None
    # The suspects: all of them when the evidence cannot choose.
    ranks: list[int] = []
    tensor: str | None = None
    evidence: dict[str, Any] = {}
    # The engine fills in the rest. A detector that sets `id` to a key of its own can issue the finding again:
    # the later one replaces the earlier, whose time and symptoms stay, unless it is less severe.
    id: str = ""
    # Counts the versions of such a finding, from 1.
    revision: int = 0
    time_ns: int = 0
    attempt: int = 0
    training: int = 0
    # Where the suspects run. A device is a GPU's UUID where that is known.
    hosts: list[str] = []
    devices: list[str] = []

    def supersedes(self, known: "Finding") -> bool:
        """Whether this is a later version of the finding with the same id."""
        ours, theirs = ((one.revision, len(one.evidence.get("symptoms", ()))) for one in (self, known))
        return ours > theirs

    def is_news(self, known: "Finding | None") -> bool:
        """Whether somebody who knows that version must be told of this one."""
        return known is None or GRAVITY[self.severity] > GRAVITY[known.severity]

    def line(self) -> str:
        """As printed on the job's stderr."""
        return f"rankwatch: {self.severity} {self.kind}: {printable(self.message)}"

    def to_json(self) -> dict[str, Any]:
        """The documented shape, as strict JSON."""
        return {field: strict_json(getattr(self, field)) for field in _JSON_FIELDS}


_JSON_FIELDS = (
    "kind",
    "severity",
    "step",
    "ranks",
    "tensor",
    "message",
    "evidence",
    "attempt",
    "time_ns",
    "training",
    "hosts",
    "devices",
)


def printable(text: str) -> str:
    """Users' names cannot add lines or terminal escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that OTLP JSON uses."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


FINDINGS = Metric(
    "rankwatch.findings",
    "counter",
    "{finding}",
    "Findings so far.",
    ("kind", "severity", SUSPECT_HOST, SUSPECT_NODE, SUSPECT_DEVICE),
)
