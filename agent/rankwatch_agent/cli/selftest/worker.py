"""A process that runs the self-test's tasks."""

import contextlib
import json
import select
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_TASK_S = 300
_EXIT_S = 15


class TaskFailed(Exception):
    pass


class Worker:
    """Its stderr, with the findings that it was meant to cause, goes to `log`."""

    def __init__(self, variables: Mapping[str, str], log: Path) -> None:
        self._log = log
        command = [sys.executable, "-m", "rankwatch_agent.children.selftest"]
        with log.open("w") as stderr:
            self._process = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )

    def ask(self, task: str, *arguments: Any) -> Any:
        tasks, answers = self._process.stdin, self._process.stdout
        assert tasks and answers
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([task, *arguments]), file=tasks, flush=True)
        if not select.select([answers], [], [], _TASK_S)[0]:
            self._process.kill()
            raise TaskFailed(f"no result within {_TASK_S} s")
        if not (line := answers.readline()):
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise TaskFailed(f"the process ended with status {self._process.wait()}: {last_words}")
        answer = json.loads(line)
        if "error" in answer:
            raise TaskFailed(answer["error"].partition("\n")[0])
        return answer["result"]

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_EXIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
