"""The agent's own metrics, and the files through which ranks, agents and commands find each other."""

import contextlib
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.records import Record, Source

Signal = Literal["traces", "metrics", "logs"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics", "logs")

# finishing: the ranks are gone and the last verdicts are being given. forwarding: everything is stored.
Phase = Literal["starting", "watching", "finishing", "forwarding", "done"]

PRESENCE_SUFFIX = ".state"
# Under RANKWATCH_GROUP. New files take the group of a folder that has the set-group-ID bit.
SHARED_FOLDER_MODE, SHARED_FILE_MODE = 0o2750, 0o640

# Log events of each agent that has ranks. The second has the number of steps, and of warnings and criticals.
ATTEMPT_STARTED = "rankwatch.attempt.started"
ATTEMPT_ENDED = "rankwatch.attempt.ended"
# A rank's log event as RANKWATCH_HALT ends it, with the finding's id and kind.
HALTED = "rankwatch.halted"

# In the node-local folder that a sidecar shares with its ranks.
SOCKET_FILE = "agent.sock"
# Holds a SidecarOrder, from the moment a rank starts an agent until that agent has the folder's lock.
STARTING_FILE = "starting"
GATEWAY_FILE = "gateway"
# Followed by the pid, "-" and the `birth`.
RANK_PREFIX = "rank-"
# A request that a rank could not deliver before it left. The suffix is the signal.
LEFT_PREFIX = "left-"


class Presence(msgspec.Struct, frozen=True):
    """What an agent is doing. It lies beside the agent's store, and is rewritten every second."""

    phase: Phase
    beat: int = 0
    # Names the space in which `pid` has a meaning: one boot of one host, and one container.
    pid_space: str = ""
    pid: int = 0
    # It is done, but its store lacks the last verdict.
    is_cut_short: bool = False


class SidecarOrder(msgspec.Struct):
    """What a rank tells the agent that it starts."""

    source: Source
    run_dir: str
    spans_nodes: bool


class GatewayAddress(msgspec.Struct, frozen=True):
    url: str
    # Empty when the job has RANKWATCH_TOKEN.
    token: str
    # The agent that reads this is the gateway.
    is_here: bool = False


class AttemptJudged(Record):
    """An agent has given its last verdict on all that precedes this record in its store."""

    time_ns: int


class AgentGaps(Record):
    """What an agent could not judge, and why. Each record adds to the earlier ones."""

    gaps: dict[str, str]


class RecordGap(Record):
    """Something that happened from this time on may be missing from the store, or was never judged."""

    since_ns: int
    why: str


class PackedSteps(Record):
    """Older steps of one rank, in columns. Only a store holds it, and gives its readers the steps."""

    count: int
    columns: bytes


def birth(process: Any) -> int:
    """Tells a psutil.Process from a later one with its pid. No change of the clock moves it."""
    try:
        return int(Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return int(process.create_time())


def store_name(node: str, attempt: int) -> str:
    """The stem of the files that one agent keeps for one attempt."""
    return f"{node}.{attempt}"


def file_mode(folder: Path) -> int:
    """Only this user can read our files, unless an agent has shared their folder with a group."""
    return SHARED_FILE_MODE if folder.stat().st_mode & 0o7777 == SHARED_FOLDER_MODE else 0o600


def open_own(path: Path, flags: int) -> int:
    """Creates it with `file_mode`, whatever the umask."""
    mode = file_mode(path.parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode)
    if mode == SHARED_FILE_MODE:
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, mode)
    return descriptor


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new, on any file system."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(open_own(draft, os.O_EXCL), "wb") as file:
            file.write(content)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


ACCEPTED = Metric(
    "rankwatch.agent.accepted", "counter", "{item}", "Spans, points and log records stored.", ("signal",)
)
REFUSED = Metric(
    "rankwatch.agent.refused", "counter", "{request}", "Requests that the agent did not take.", ("reason",)
)
QUEUED = Metric(
    "rankwatch.agent.queued",
    "gauge",
    "{item}",
    "Stored items that a destination has not been given yet.",
    ("destination", "signal"),
)
SENT = Metric(
    "rankwatch.agent.sent", "counter", "{item}", "Items that a destination took.", ("destination", "signal")
)
REJECTED = Metric(
    "rankwatch.agent.rejected",
    "counter",
    "{item}",
    "Items that a destination refused for good, in whole or by partial success.",
    ("destination", "signal"),
)
PAUSED = Metric(
    "rankwatch.agent.paused",
    "gauge",
    "",
    "1 while a destination refuses the agent's credentials, else 0.",
    ("destination", "signal"),
)
DROPPED = Metric(
    "rankwatch.agent.dropped",
    "counter",
    "{item}",
    "Items and records that the agent gave up, to keep a limit.",
    ("reason",),
)
RECEIVING = Metric("rankwatch.agent.receiving", "gauge", "By", "Bytes of requests that are not stored yet.")
STORE_SIZE = Metric("rankwatch.agent.store.size", "gauge", "By", "Bytes in use in the agent's open stores.")
OMITTED_SERIES = Metric(
    "rankwatch.agent.omitted_series",
    "gauge",
    "{series}",
    "Per-tensor series left out to keep to `tensor_series`. The run folder has their figures.",
)
