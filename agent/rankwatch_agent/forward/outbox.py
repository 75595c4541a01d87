"""The calls that one hook still waits for. Each also lies on the node's disk, for an agent that follows."""

import contextlib
import fcntl
import hashlib
import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rankwatch.safety.scratch import private_folder
from rankwatch_agent.forward.forwarder import retry_delay_s
from rankwatch_agent.forward.hooks import Program, Webhook

DEADLINE_S = 600.0
# Each holds a file open.
MAX_WAITING = 100
_REPORT_AFTER_FAILURES = 4

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call:
    body: bytes
    made_s: float
    # Locked, which tells other agents that this one is alive and has it.
    file: BinaryIO | None = None
    failures: int = 0
    due_s: float = 0.0

    def leave_disk(self) -> None:
        if file := self.file:
            self.file = None
            with contextlib.suppress(OSError), file:
                os.unlink(file.name)


class Outbox:
    """Each has a thread, so that a slow webhook does not hold up the program."""

    def __init__(self, hook: Webhook | Program, runs_folder: Path) -> None:
        self._hook = hook
        owner = os.fsencode(f"{hook.target} {runs_folder}")
        self._prefix = f"call-{hashlib.blake2b(owner, digest_size=8).hexdigest()}-"
        self._calls: list[_Call] = []
        self._changed = threading.Condition()
        self._is_closed = False
        with contextlib.suppress(OSError):
            for path in sorted(private_folder().glob(f"{self._prefix}*"))[:MAX_WAITING]:
                self._adopt(path)
        threading.Thread(target=self._deliver, name=hook.variable, daemon=True).start()

    def add(self, body: bytes) -> None:
        if len(self._calls) >= MAX_WAITING:
            _log.warning("%s has %d calls waiting, and gets no more", self._hook.variable, MAX_WAITING)
            return
        call = _Call(body, time.time())
        with contextlib.suppress(OSError):
            call.file = _locked(private_folder() / f"{self._prefix}{time.time_ns()}-{os.getpid()}", "xb")
            call.file.write(body)
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()

    def close(self, deadline_s: float) -> None:
        """Waits until `deadline_s` on the monotonic clock. What is left stays on disk."""
        with self._changed:
            self._changed.wait_for(lambda: not self._calls, deadline_s - time.monotonic())
            self._is_closed = True
            self._changed.notify_all()
            if self._calls:
                _log.warning("%s was not told of all findings before the agent left", self._hook.variable)
            for call in self._calls:
                if file := call.file:
                    call.file = None
                    file.close()
        self._hook.abandon()

    def _adopt(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            file = _locked(path, "rb")
            found = os.fstat(file.fileno())
            call = _Call(file.read(), found.st_mtime, file)
            # With no link left, its owner delivered it just now.
            if found.st_nlink and call.body.endswith(b"\n") and time.time() - call.made_s < DEADLINE_S:
                self._calls.append(call)
            else:
                call.leave_disk()

    def _next(self) -> _Call | None:
        with self._changed:
            while not self._is_closed:
                call = min(self._calls, key=lambda each: each.due_s, default=None)
                if call and call.due_s <= time.monotonic():
                    return call
                self._changed.wait(call.due_s - time.monotonic() if call else None)
        return None

    def _deliver(self) -> None:
        hook = self._hook
        while call := self._next():
            if not hook.may_repeat:
                call.leave_disk()
            outcome = hook.call(call.body)
            call.failures += 1
            delay_s = retry_delay_s(outcome, call.failures)
            if outcome.kind == "retry" and time.time() + delay_s - call.made_s < DEADLINE_S:
                call.due_s = time.monotonic() + delay_s
                if call.failures == _REPORT_AFTER_FAILURES:
                    _log.warning("%s is not taking calls, and is tried again (%s)", hook.variable, outcome)
                continue
            if outcome.kind != "taken":
                _log.warning("%s failed on a finding (%s)", hook.variable, outcome)
            call.leave_disk()
            with self._changed:
                self._calls.remove(call)
                self._changed.notify_all()


def _locked(path: Path, mode: str) -> BinaryIO:
    file: BinaryIO = open(path, mode, buffering=0)  # type: ignore[assignment]  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file
