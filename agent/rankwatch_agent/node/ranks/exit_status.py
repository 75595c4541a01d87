"""Reads the exit status of another parent's child. It imports little, so a sidecar can use it at once."""

import contextlib
import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable, Iterable, Iterator

# linux/pidfd.h: the ioctl for the first, 64-byte `struct pidfd_info`, of which we use mask and exit_code.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")
# A process lets go of its files before it has finished exiting.
_EXIT_WAIT_S = 0.5
_LOOK_S = 0.01

_opened_early: dict[int, int | None] = {}


def open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


@contextlib.contextmanager
def opening_early(pids: Callable[[], Iterable[int]]) -> Iterator[None]:
    """For the time in which no watcher runs yet: a pidfd cannot be opened once the status is collected."""
    done = threading.Event()

    def look() -> None:
        with contextlib.suppress(OSError):
            _opened_early.update({pid: open_pidfd(pid) for pid in pids() if pid not in _opened_early})

    def keep_looking() -> None:
        while not done.wait(_LOOK_S):
            look()

    look()
    thread = threading.Thread(target=keep_looking, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def take_early_pidfd(pid: int) -> int | None:
    return _opened_early.pop(pid, None)


def exit_code(pid: int, pidfd: int | None) -> int | None:
    """Negative for a signal. /proc has it until the parent asks; Linux 6.15 and later keep it after that."""
    if pidfd is None:
        return None
    waiting = select.poll()
    waiting.register(pidfd, select.POLLIN)
    if not waiting.poll(_EXIT_WAIT_S * 1000):
        return None
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
        if fields[0] == b"Z":
            return os.waitstatus_to_exitcode(int(fields[49]))
    with contextlib.suppress(OSError):
        mask, status = _PIDFD_INFO.unpack(
            fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        )
        if mask & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None
