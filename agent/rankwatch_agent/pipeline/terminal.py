"""The agent's stderr. A sidecar borrows the job's, which may be slow, unread or closed."""

import logging
import os
import queue
import threading
import time

from rankwatch.safety.scrub import scrub_text

_MAX_WAITING_LINES = 1000
_REPEAT_AFTER_S = 300.0


class Terminal:
    """Prints from a thread of its own, so that a full pipe holds up nothing else."""

    def __init__(self, belongs_to_job: bool) -> None:
        # While False, findings are handed to a rank to print.
        self.belongs_to_job = belongs_to_job
        self._lines: queue.Queue[str] = queue.Queue(_MAX_WAITING_LINES)
        threading.Thread(target=self._print_lines, name="terminal", daemon=True).start()

    def print(self, line: str) -> None:
        if not self._lines.full():
            self._lines.put(line)

    def flush(self, timeout_s: float = 0.5) -> None:
        deadline = time.monotonic() + timeout_s
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def release(self) -> None:
        """Whoever reads the job's output to its end is waiting for this."""
        self.flush()
        self.belongs_to_job = False
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)

    def _print_lines(self) -> None:
        while True:
            line = self._lines.get()
            try:
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))
            except OSError:
                self.belongs_to_job = False
            self._lines.task_done()


class _ThrottledHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal
        self._last_s: dict[tuple[str, int, str], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        # One place in the code speaks once in a while about each subject, which is its first argument.
        subject = str(record.args[0]) if isinstance(record.args, tuple) and record.args else ""
        key = (record.pathname, record.lineno, subject)
        if record.created - self._last_s.get(key, 0.0) >= _REPEAT_AFTER_S:
            self._last_s[key] = record.created
            self._terminal.print(scrub_text(f"rankwatch: {self.format(record)}"))


def log_to(terminal: Terminal) -> None:
    logging.getLogger("rankwatch_agent").addHandler(_ThrottledHandler(terminal))
    # Libraries log each malformed connection with a traceback.
    logging.getLogger().addHandler(logging.NullHandler())
