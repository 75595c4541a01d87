"""The record base class, the batch that carries records, and the records that every area shares.

Records are stored in run folders. A field may be added with a default; none is renamed or removed.
"""

from typing import Any

import msgspec

Attribute = str | bool | int | float

# `rankwatch run` sets it, to tell its own job's runs from others in the same folder.
LAUNCH_VARIABLE = "_RANKWATCH_LAUNCH_ID"
# The key in `Coverage.checked` that counts every step.
STEPS_SEEN = "steps"
# Its keys that count something other than steps.
NOT_BY_STEP = (
    "checkpoint saves",
    "checkpoint loads",
    "checks before a save",
    "final weights",
    "known-answer product",
)


class Record(msgspec.Struct, tag_field="_", tag=True, kw_only=True, omit_defaults=True):
    """One fact about a run. The class name is its tag on the wire."""


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    """Who a batch comes from."""

    run: str
    attempt: int
    rank: int | None  # None: an agent, or a process whose rank is unknown
    node: str
    # A process that trains several models in turn, as a sweep does, counts the steps of each apart.
    training: int = 0


class Batch(msgspec.Struct):
    """Records from one source, in the order in which they happened."""

    source: Source
    records: list[Record]
    # With `sender`, lets a receiver drop a batch that was sent twice. Each sender counts up from 1.
    sequence: int = 0
    sender: str = ""


class Axis(msgspec.Struct, frozen=True):
    """A rank's place along one dimension of the parallel mesh."""

    rank: int
    size: int


class RankInfo(Record):
    """Who a rank is. Sent first, again when it changes, and again on every new connection."""

    instance_id: str
    host: str
    pid: int
    process_start_ns: int
    world_size: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    # Where the rank number came from: "process_group", a launcher's name, or "single".
    rank_source: str = "single"
    # Keyed by "data", "tensor", "pipeline", "context", "expert".
    mesh: dict[str, Axis] = {}
    device: str = ""
    kernel: str = ""
    launch_id: str = ""
    # The OpenTelemetry resource of this rank's telemetry.
    resource: dict[str, Attribute] = {}


class FrameworkInfo(Record):
    """A framework that drives the training, with the settings read from its live objects."""

    name: str
    version: str
    config: dict[str, Any] = {}


class RankExit(Record):
    """The last record of a rank whose interpreter shut down in order."""

    time_ns: int
    steps: int


class Coverage(Record):
    """Running totals of what a rank checked and what it could not. The latest one stands."""

    # Check name -> the number of steps (or saves) on which it ran.
    checked: dict[str, int] = {}
    # Check name -> the most tensors that it covered on one step.
    tensors: dict[str, int] = {}
    # What was left out -> why.
    skipped: dict[str, str] = {}
    # Probe name -> the error that switched it off.
    disabled: dict[str, str] = {}
    dropped_records: int = 0
    # Probe name -> the traceback of that error.
    tracebacks: dict[str, str] = {}


class Reading(Record):
    """One point of a metric in the catalogue. Counters carry their running total."""

    metric: str
    value: float
    time_ns: int
    attributes: dict[str, Attribute] = {}


class Span(Record):
    """A span outside a step's own phases: a save, a verification, a user's span."""

    name: str
    start_ns: int
    end_ns: int
    step: int | None = None  # with a step, the span joins that step's trace
    attributes: dict[str, Attribute] = {}
    error: str | None = None


class Event(Record):
    """A named log event."""

    name: str
    time_ns: int
    step: int | None = None
    attributes: dict[str, Attribute] = {}
