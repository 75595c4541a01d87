"""The agent that a job's first rank starts on each node. `rankwatch.export.sidecar` is the other side.

This module does what cannot wait until anything slow is imported.
"""

import contextlib
import fcntl
import os
import signal
import sys
import time

from rankwatch_agent.node.ranks.exit_status import opening_early

_LOCK_WAIT_S = 10.0


def main() -> None:
    folder = sys.argv[1]
    # A scheduler that stops the job signals the agent too, which has yet to record that.
    terminations: list[float] = []
    signal.signal(signal.SIGTERM, lambda *_: terminations.append(time.monotonic()))
    os.setsid()
    # Libraries in the rank leave sockets and pipes open across exec.
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    # A rank may be pinned to a few cores, which the agent should not crowd.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    if _lock(folder):
        try:
            with opening_early(lambda: _registered_pids(folder)):
                from rankwatch_agent.serve.sidecar.life import live

            live(folder, terminations)
        except Exception as error:
            _say_once(folder, error)
    # Everything is stored. Threads may still be waiting on a backend, and unloading modules takes time.
    os._exit(0)


def _lock(folder: str) -> bool:
    """Ranks hold it for a moment to see whether it is free; another agent holds it for good."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY)
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(0.005)
    return False


def _registered_pids(folder: str) -> list[int]:
    """As `NodeFolder` reads them, which is slow to import."""
    return [int(name.split("-")[1]) for name in os.listdir(folder) if name.startswith("rank-")]


def _say_once(folder: str, error: Exception) -> None:
    """The ranks keep starting agents, in case the cause has gone, and each may meet it again."""
    from rankwatch.safety import guard

    with contextlib.suppress(OSError):
        open(os.path.join(folder, "failed"), "x").close()
        guard.warn_once(f"the agent stopped, so nothing is judged; training goes on ({error!r})")
