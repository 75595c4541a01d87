"""Sees that a rank was told to stop, whether it handles the signal or dies of it."""

import contextlib
import os
import re
import signal
from pathlib import Path

from rankwatch.liveness.page import Header
from rankwatch.schema.liveness import STOP_SIGNALS

_NAMES = {signal.Signals[name].value: name for name in STOP_SIGNALS}
_PIPE_BYTES = 1 << 16


class StopSignals:
    def __init__(self, header: Header, is_alive: bool) -> None:
        self._pid = header.pid
        self.pipe: int | None = None
        if is_alive and header.signal_pipe:
            descriptor, inode = header.signal_pipe
            path = f"/proc/{header.pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                # The job may have closed it, and the number may now be that of a file of its own.
                if os.stat(path).st_ino == inode:
                    self.pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def handled(self) -> str | None:
        """Since the last call. The pipe outlives the rank."""
        if self.pipe is None:
            return None
        try:
            numbers = os.read(self.pipe, _PIPE_BYTES)
        except BlockingIOError:
            return None
        if not numbers:
            self.close()
        return next((_NAMES[number] for number in numbers if number in _NAMES), None)

    def pending(self) -> str | None:
        """A fatal signal stays pending for as long as the process takes to die."""
        with contextlib.suppress(OSError):
            if found := re.search(rb"ShdPnd:\s*(\w+)", Path(f"/proc/{self._pid}/status").read_bytes()):
                mask = int(found[1], 16)
                return next((name for number, name in _NAMES.items() if mask >> (number - 1) & 1), None)
        return None

    def close(self) -> None:
        if self.pipe is not None:
            os.close(self.pipe)
            self.pipe = None


def fatal_stop_signal(exit_code: int | None) -> str | None:
    return _NAMES.get(-(exit_code or 0))
