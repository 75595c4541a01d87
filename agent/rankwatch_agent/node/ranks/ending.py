"""Finds out how a rank's process ended, though the agent is not its parent."""

import signal
from pathlib import Path

from msgspec.structs import replace

from rankwatch.liveness.page import CLOSED, FAILURE, PROGRESS_NS, SIZE, STEP, THREAD, Page
from rankwatch.liveness.stacks import dumped_stacks, with_code
from rankwatch.schema.liveness import RankEnd

VMSTAT = Path("/proc/vmstat")

_FATAL_ERROR = "Fatal Python error: "
_FATAL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


def oom_kills() -> int:
    """How many processes on this host the kernel has killed for memory."""
    lines = VMSTAT.read_text().splitlines() if VMSTAT.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)


def describe_end(page: Page, code: int | None, time_ns: int | None, oom_killed: bool) -> RankEnd | None:
    """None for a rank that shut down in order. `oom_killed`: the kernel has just killed some process."""
    if raised := page.read(FAILURE):
        return raised
    if page.words[CLOSED]:
        return None
    end = RankEnd(
        cause="unknown",
        out_of_memory=oom_killed and code in (None, -signal.SIGKILL),
        time_ns=time_ns,
        step=page.words[STEP],
        phase=page.phase,
        last_progress_ns=page.words[PROGRESS_NS],
        last_steps=page.last_steps(),
    )
    dumps = page.dumps(max(SIZE, page.dumps_end() - (1 << 20)))
    # Data workers write here too, so a dump counts only where the status agrees or is unknown.
    fatal = dumps.rpartition(_FATAL_ERROR)[2] if _FATAL_ERROR in dumps else ""
    dumped = next((name for words, name in _FATAL_SIGNALS.items() if fatal.startswith(words)), None)
    name = dumped if code is None else _signal_name(-code) if code < 0 else None
    if name:
        own = dumped_stacks(fatal) if name == dumped else []
        stacks = own or (dumped_stacks(fatal, page.words[THREAD]) if name == dumped else [])
        stack = with_code(stacks[0]) if stacks else []
        return replace(
            end, cause="signal", detail=name, stack=stack, in_native_thread=bool(stacks and not own)
        )
    return end if code is None else replace(end, cause="exit", detail=str(code))


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
