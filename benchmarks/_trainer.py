"""Live training processes, watched or not, that take turns on one core."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks._servers import cpu_seconds
from benchmarks.harness import interleave
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.run_folder import open_run

REPO = Path(__file__).parents[1]
WATCHED = {"RANKWATCH": "1", "RANKWATCH_STRICT": "1"}
STEADY = {
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "WANDB_MODE": "disabled",
    # Left alone, glibc moves these by each process's history, and page faults then drown what is measured.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def environment(variables: Mapping[str, str | None]) -> dict[str, str]:
    """None removes a variable."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("RANKWATCH", "OTEL_"))}
    return {name: value for name, value in {**kept, **STEADY, **variables}.items() if value is not None}


class Trainer:
    """`job` holds the arguments of `_training.make_step`."""

    def __init__(
        self,
        job: Mapping[str, Any],
        variables: Mapping[str, str | None] = {},
        python: Path | str = sys.executable,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-")
        self._runs = Path(self._folder.name, "runs")
        self._child = subprocess.Popen(
            [python, "-m", "benchmarks._training", json.dumps(job)],
            env=environment({**variables, "PYTHONPATH": str(REPO), "RANKWATCH_DIR": str(self._runs)}),
            cwd=self._folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = psutil.Process(self._child.pid)
        self.steps = 0
        self.padding_s = 0.0
        self.interval = 1
        # CPU seconds so far: of the training thread in steps but not in padding, and of all other threads.
        self.training_s = self.background_s = 0.0

    def train(self, steps: int) -> None:
        print(json.dumps([steps, self.padding_s]), file=self._child.stdin, flush=True)
        if not (answer := self._child.stdout.readline()):
            raise SystemExit("a training process failed")
        training_s, self.background_s, self.interval = json.loads(answer)
        self.training_s += training_s
        self.steps += steps

    def pin(self) -> None:
        """Only the training thread, and only once the others and the agent have started unpinned."""
        os.sched_setaffinity(self._child.pid, {max(os.sched_getaffinity(0))})

    def agent(self) -> psutil.Process:
        for process in psutil.process_iter(["environ"]):
            variables = process.info["environ"] or {}
            if (variables.get("RANKWATCH_DIR"), variables.get("RANKWATCH")) == (str(self._runs), "0"):
                return process
        raise SystemExit("the agent is not running")

    def train_alone(self, steps: int) -> tuple[float, float]:
        """CPU seconds for a step, of the background threads and of the agent. Some of their work goes by
        the clock, so it cannot be measured while the process takes turns."""
        agent = self.agent()
        before = self.background_s, cpu_seconds(agent)
        self.train(steps)
        return (self.background_s - before[0]) / steps, (cpu_seconds(agent) - before[1]) / steps

    def finish(self) -> None:
        """A figure counts only if every step was recorded and stored."""
        self._stop()
        stored = sum(1 for _ in open_run(self._runs).records(StepRecord))
        if stored != self.steps:
            raise SystemExit(f"only {stored} of {self.steps} steps were stored")

    def _stop(self) -> None:
        if self._child.returncode is None:
            self._child.communicate()

    def close(self) -> None:
        self._stop()
        if self._runs.exists():
            open_run(self._runs).wait()
        self._folder.cleanup()


@contextlib.contextmanager
def warmed_up(trainers: dict[str, Trainer], steps: int) -> Iterator[dict[str, Trainer]]:
    with contextlib.ExitStack() as stack:
        for trainer in trainers.values():
            stack.callback(trainer.close)
        for trainer in trainers.values():
            trainer.train(steps)
        for trainer in trainers.values():
            trainer.pin()
        yield trainers


def take_turns(trainers: Mapping[str, Trainer], rounds: int, steps: int = 1) -> dict[str, np.ndarray]:
    """The training thread's CPU seconds for a step, in each round."""
    turns = {name: lambda trainer=trainer: trainer.train(steps) for name, trainer in trainers.items()}
    seconds = interleave(turns, rounds, clock=lambda: sum(each.training_s for each in trainers.values()))
    return {name: samples / steps for name, samples in seconds.items()}
