"""Lets the agent see which signals a rank's own handlers took, without touching those handlers."""

import os
import signal
import threading

from rankwatch.safety.guard import guarded


def open_signal_pipe() -> tuple[int, int] | None:
    """Python writes the number of each handled signal to it. Returns its reading end, and its inode.

    None off the main thread, and where an event loop has Python's one such descriptor.
    """
    if threading.current_thread() is not threading.main_thread():
        return None
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (earlier := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier)
        os.close(reading)
        os.close(writing)
        return None

    def leave_to_the_parent() -> None:
        if (current := signal.set_wakeup_fd(-1)) != writing:
            signal.set_wakeup_fd(current)

    os.register_at_fork(after_in_child=guarded("watching signals")(leave_to_the_parent))
    return reading, os.fstat(reading).st_ino
