"""Runs functions of `children.preflight` in child processes, each with a deadline.

One child imports torch and forks for every call. So torch loads once, and a call that hangs or crashes
takes nothing else with it.
"""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any, Literal

from rankwatch_agent.errors import CommandError

# Importing torch from a cold network file system can take minutes.
_IMPORT_TIMEOUT_S = 300.0
_REPLY_MARGIN_S = 30.0


@dataclass(frozen=True)
class Call:
    # "module.function" within `children.preflight`.
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    fault: Literal["hung", "error"] | None = None
    detail: str = ""


class Worker:
    def __enter__(self) -> "Worker":
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rankwatch_agent.children.preflight", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, "RANKWATCH": "0"},
            )
        if problem := self._receive(_IMPORT_TIMEOUT_S):
            raise CommandError(
                f"preflight needs torch, which did not load ({problem}): install rankwatch[torch]"
            )
        return self

    def __exit__(self, *_: object) -> None:
        """The child takes the closed pipe as its sign to end its own children and leave."""
        self._pipe.close()
        try:
            self._process.wait(_REPLY_MARGIN_S)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def run(self, calls: list[Call], timeout_s: float) -> list[Outcome]:
        """All at once."""
        self._pipe.send((calls, timeout_s))
        return self._receive(timeout_s + _REPLY_MARGIN_S)

    def leave_running(self, call: Call) -> None:
        self._pipe.send(([call], None))

    def _receive(self, timeout_s: float) -> Any:
        try:
            if self._pipe.poll(timeout_s):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise CommandError(
                f"the process that holds torch ended with status {self._process.wait()}"
            ) from None
        self._process.kill()
        raise CommandError(f"the process that holds torch gave no answer in {timeout_s:.0f} s")
