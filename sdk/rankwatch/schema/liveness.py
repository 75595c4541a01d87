"""Ranks that pause, end or lag."""

import re
from typing import Literal

import msgspec

from rankwatch.schema.records import Record

# Keys of `StepRecord.seconds` that overlap the phases.
GC, COMPILE, EVALUATION = "gc", "compile", "evaluation"
# Ready to run, but given no core: in the whole step, and where known before its first forward pass.
CPU_WAIT, INPUT_CPU_WAIT = "cpu_wait", "input_cpu_wait"
# The time in which it had one.
CPU_RUN = "cpu_run"
# Where a process is before its first step: inside `init_process_group`, or after it.
JOINING, START_UP = "joining", "start-up"
STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")

_LOST_PEER = re.compile(
    r"gloo/transport|Dist(Backend|Network|Store)Error|NCCL (error|communicator)|collective operation timeout"
    r"|Application timeout caused pair closure|monitoredBarrier"
)


class Frame(msgspec.Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    # Only in the innermost frame of the user's own code.
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Collective(msgspec.Struct, frozen=True):
    """A rank's place in one process group: its oldest unfinished collective, or else its last one."""

    group: str
    number: int
    name: str
    sizes: str
    finished: bool


class DevicePlace(msgspec.Struct, frozen=True):
    """The last of a rank's events that its GPU has passed."""

    step: int
    # Counts the step's events, so it orders ranks that run the same code.
    index: int
    # The phase that the GPU is then in. Empty between the phases.
    phase: str
    # The host has queued a later event.
    is_busy: bool


class RankPause(Record):
    """A rank has finished no step for a while. It is repeated, less and less often, until `RankResumed`."""

    time_ns: int
    step: int
    # Empty between the phases.
    phase: str
    # Since a phase began or ended, or the model was last evaluated.
    idle_s: float
    # The idle time that counts as a hang on this rank.
    limit_s: float
    limit_is_auto: bool = True
    collective_timeout_s: float | None = None
    # silent: no thread of it answers, as when one holds the GIL.
    state: Literal["still", "moving", "stopped", "silent"] = "still"
    # Of the training thread, innermost frame first.
    stack: list[Frame] = []
    collectives: list[Collective] = []
    # Of the forked data workers, while the rank waits for input.
    worker_stacks: list[list[Frame]] = []
    device: DevicePlace | None = None


class RankResumed(Record):
    """The rank is there, and not known to be paused."""


class RankSignal(Record):
    """A rank got one of `STOP_SIGNALS`. It may handle it and go on."""

    name: str
    time_ns: int
    step: int
    # Another rank of its node had gone by then, so the signal may be the launcher's clean-up.
    follows_an_exit: bool = False


class BriefStep(msgspec.Struct, frozen=True):
    step: int
    start_ns: int
    end_ns: int


class RankEnd(Record, kw_only=True):
    """A rank raised, or its process ended without shutting Python down."""

    # unknown: it was gone before its exit status could be read.
    cause: Literal["exception", "signal", "exit", "unknown"]
    # The exception's type and text, the signal's name, or the exit status.
    detail: str = ""
    out_of_memory: bool = False
    # The fatal signal came from a thread without Python. `stack` is then the training thread's.
    in_native_thread: bool = False
    # None: it was gone before the agent had started.
    time_ns: int | None = None
    step: int
    phase: str = ""
    last_progress_ns: int
    stack: list[Frame] = []
    # From the progress page: a rank that is killed takes its last second of records with it.
    last_steps: list[BriefStep] = []

    @property
    def is_clean(self) -> bool:
        """Scripts end with `os._exit(0)` to get past a library that hangs at exit."""
        return (self.cause, self.detail) == ("exit", "0")

    @property
    def lost_a_peer(self) -> bool:
        return bool(_LOST_PEER.search(self.detail))
