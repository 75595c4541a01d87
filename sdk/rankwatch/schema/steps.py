"""Training steps: their record, spans and metrics."""

import hashlib

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.causes import MicroBatch, NonFiniteOrigin
from rankwatch.schema.checkpoints import LOAD, SAVE
from rankwatch.schema.liveness import COMPILE, EVALUATION
from rankwatch.schema.records import Record

STEP_SPAN = "train.step"
EVALUATION_SPAN = "train.evaluate"
ITERATION_ATTRIBUTE = "dl.iteration"

# A phase's span is "train.<phase>".
DATA, FORWARD, BACKWARD, OPTIMIZER = "data", "forward", "backward", "optimizer"
# One compiled call that holds forward, backward and the update.
COMPILED = "compiled"
# What is left of a step: the user's own code between the phases.
UNATTRIBUTED = "unattributed"
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, COMPILED)

# The kinds of work that a step's plan can hold, in the order in which they get the budget. "details" is each
# gradient before its reduction, Adam's bound, recomputation and the step's inputs.
WEIGHTS, STATE, GRADIENTS, REPLAY, DETAILS = WORK = ("weights", "state", "gradients", "replay", "details")

# Backends choke on traces of many thousand spans. Ranks above this join only a finding's trace.
MAX_RANKS_PER_TRACE = 64


class StepRecord(Record):
    """One step of one rank. It is the last record of its step, so it also says "step reported"."""

    step: int
    start_ns: int
    end_ns: int
    # (phase, start, end), in nanoseconds after `start_ns`. Only the first few dozen of a step.
    phases: list[tuple[str, int, int]] = []
    # Total by phase. Probes add parts that overlap the phases, such as "gc".
    seconds: dict[str, float] = {}
    # This rank's own loss: the sum over micro-batches, without any loss scale.
    loss: float | None = None
    learning_rate: float | None = None
    # From the user's clipping call, before it clips; without one, on checked steps only.
    gradient_norm: float | None = None
    loss_scale: float | None = None
    # A loss scaler left this update out.
    skipped: bool = False
    # The watched tensor whose gradient was not finite before any reduction across ranks.
    non_finite_local_gradient: str | None = None
    # Norm of the watched local gradients, without any loss scale.
    local_gradient_norm: float | None = None
    # From the start of the step until the last local gradient was ready: time that no peer adds to.
    local_seconds: float | None = None
    # Numbers from `rankwatch.log` and from the framework's own logging.
    logged: dict[str, float] = {}
    # Its weights were read before its update.
    checked: bool = False
    # The rank sent this step's spans itself.
    traced: bool = False
    # The interval for reading weights that this rank's budget asks for.
    interval: int = 1
    # The step's plan, with a bit for each of WORK. The first release left it out, and checked all or nothing.
    work: int = 0
    # The budget made the plan. With an interval that the user has set, nothing is thinned.
    automatic: bool = False
    # Of the model's first input, over all micro-batches: its rows, its token ids, and its elements.
    samples: int | None = None
    tokens: int | None = None
    input_elements: int | None = None
    # At the end of some steps: the resident memory, and the tensors on the device.
    host_bytes: int | None = None
    device_bytes: int | None = None
    # Only where the step's loss or gradient stands out: what it trained on, and the file in the run folder
    # that holds the batch.
    micro_batches: list[MicroBatch] | None = None
    batch_file: str | None = None
    non_finite_origin: NonFiniteOrigin | None = None

    @property
    def duration_s(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def unattributed_s(self) -> float:
        """Time in no phase, evaluation, save, load or compilation. Zero where the passes are not timed."""
        seconds = self.seconds
        if FORWARD not in seconds or BACKWARD not in seconds:
            return 0.0
        aside_s = sum(seconds.get(part, 0.0) for part in (EVALUATION, SAVE, LOAD, COMPILE))
        if self.phases and self.phases[0][:2] == (DATA, 0):
            # With no loader to time, all that comes before the first forward pass is in that phase.
            aside_s = max(aside_s - seconds.get(DATA, 0.0), 0.0)
        return max(self.duration_s - aside_s - sum(seconds.get(phase, 0.0) for phase in PHASES), 0.0)

    def planned(self, work: str) -> bool:
        return bool(self.work >> WORK.index(work) & 1) if self.work else self.checked


class TrainingSwitch(Record):
    """The rank's records belong to another training from here on, and their `Source` says so too."""

    training: int
    # The number of the step under way, in that training.
    step: int
    time_ns: int


def trace_id(run: str, attempt: int, step: int, training: int = 0) -> bytes:
    """One step is one trace on all ranks, with no exchange between them."""
    return hashlib.blake2b(_step_key(run, attempt, step, training), digest_size=16).digest()


def step_span_id(run: str, attempt: int, step: int, rank: int | None, training: int = 0) -> bytes:
    """Derived too, so that the agent can hang findings and saves under a rank's step span."""
    key = _step_key(run, attempt, step, training) + f"\0{rank}".encode()
    return hashlib.blake2b(key, digest_size=8).digest()


def _step_key(run: str, attempt: int, step: int, training: int) -> bytes:
    return (f"{run}\0{attempt}\0{step}" + (f"/{training}" if training else "")).encode()


STEP = Metric("rankwatch.train.step", "gauge", "{step}", "The latest finished step.")
STEP_DURATION = Metric("rankwatch.train.step.duration", "gauge", "s", "Mean duration of the latest steps.")
PHASE_DURATION = Metric(
    "rankwatch.train.phase.duration",
    "gauge",
    "s",
    "Mean time per step in each phase, and `unattributed`.",
    ("phase",),
)
LAST_PROGRESS = Metric(
    "rankwatch.train.last_progress", "gauge", "s", "Unix time at which the latest step finished."
)
FINISHED = Metric("rankwatch.train.finished", "gauge", "", "1 once the rank has exited in order, else 0.")
LOSS = Metric("rankwatch.train.loss", "gauge", "", "The rank's latest finite loss.")
LEARNING_RATE = Metric("rankwatch.train.learning_rate", "gauge", "", "Of the first parameter group.")
GRADIENT_NORM = Metric("rankwatch.train.gradient_norm", "gauge", "", "Global L2 norm of the gradients.")
LOSS_SCALE = Metric("rankwatch.train.loss_scale", "gauge", "", "The loss scaler's current scale.")
LOGGED = Metric("rankwatch.train.logged", "gauge", "", "A number that the training code logged.", ("name",))
NON_FINITE_STEPS = Metric(
    "rankwatch.train.non_finite_steps", "counter", "{step}", "Steps with a non-finite loss or local gradient."
)
SKIPPED_STEPS = Metric("rankwatch.train.skipped_steps", "counter", "{step}", "Steps a loss scaler skipped.")
CHECK_INTERVAL = Metric(
    "rankwatch.sdk.check_interval", "gauge", "{step}", "Steps between two readings of the weights."
)
COVERAGE = Metric(
    "rankwatch.sdk.coverage", "gauge", "", "Share of the rank's steps that a check has covered.", ("check",)
)
DROPPED_RECORDS = Metric(
    "rankwatch.sdk.dropped_records", "counter", "{record}", "Records that a rank could not deliver."
)
