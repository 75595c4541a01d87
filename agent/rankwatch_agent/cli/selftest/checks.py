"""The checks of the self-test. Each compares workers with rankwatch on and off, or plants a fault."""

import contextlib
import functools
import os
import platform
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rankwatch.safety.scratch import private_folder
from rankwatch.settings.core import DIR, INTERVAL, RUN_ID, STRICT
from rankwatch.settings.repeats import REPLAY_PERCENT
from rankwatch.settings.tensors import TRITON
from rankwatch_agent.cli.selftest.worker import TaskFailed, Worker
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import open_run

Status = Literal["pass", "fail", "skip", "measured"]
_Outcome = tuple[Status, str]

_STEP, _ELEMENT, _BIT, _TENSOR = 3, 1234, 3, "1.fc.weight"
_PLANTED = ("weight_corruption", "recompute_mismatch")
# The timed step is made about this long. A training's first steps are not typical.
_TIMED_STEP_S, _OPENING_STEPS, _ROUNDS, _STEPS_PER_TURN = 0.1, 20, 10, 4
# A GPU that is this quick with the small model is timed with the large one.
_QUICK_PASS_S = 0.015
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


class Check(NamedTuple):
    name: str
    status: Status
    detail: str


class Report(NamedTuple):
    machine: dict[str, Any]
    checks: list[Check]


def run_selftest(on_check: Callable[[str], None]) -> Report | None:
    """None on all ranks but the first, which reports for them. `on_check` hears each name as it begins."""
    rank, ranks = (int(os.environ.get(name, default)) for name, default in (("RANK", 0), ("WORLD_SIZE", 1)))
    with contextlib.ExitStack() as stack:
        selftest = _Selftest(stack, rank, ranks)
        try:
            machine = selftest.set_up()
        except TaskFailed as error:
            raise CommandError(f"the self-test could not start: {error}") from None

        def make(name: str, check: Callable[[], _Outcome]) -> Check:
            on_check(name)
            try:
                return Check(name, *check())
            except TaskFailed as error:
                return Check(name, "fail", str(error))

        checks = selftest.of_all_ranks([make(*each) for each in selftest.checks()])
        return None if rank else Report(machine, [*checks, make("cost at the defaults", selftest.cost)])


class _Selftest:
    def __init__(self, stack: contextlib.ExitStack, rank: int, ranks: int) -> None:
        self._ranks = ranks
        own = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwatch-selftest-")))
        # The ranks of a node share an agent, which they find by their run folder.
        runs = own / "runs" if ranks == 1 else private_folder(("/tmp",)) / f"selftest-{os.getppid()}"
        if os.environ.get("LOCAL_RANK", "0") == "0":
            stack.callback(_remove_runs, runs)
        stack.callback(_remove_runs, own / "timed")
        # The user's settings stay out, and with them any backend or webhook: the faults are not real.
        plain = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RANKWATCH", "OTEL_")) or name == TRITON.variable
        }
        plain |= {"TORCHINDUCTOR_DETERMINISTIC": "1", "OMP_NUM_THREADS": "1"}
        watched = {"RANKWATCH": "1", RUN_ID.variable: "selftest"}
        thorough = {DIR.variable: str(runs), INTERVAL.variable: "1", REPLAY_PERCENT.variable: "100"}
        # The store is torchrun's, or else that of the first rank's plain worker.
        thorough |= {"TORCHELASTIC_USE_AGENT_STORE": "True", STRICT.variable: "1"}
        alone = {name: value for name, value in plain.items() if not name.startswith(_LAUNCHERS)}

        def start(name: str, variables: dict[str, str]) -> Worker:
            return stack.enter_context(contextlib.closing(Worker(variables, own / f"{name}.log")))

        self._off, self._on = start("off", plain), start("on", plain | watched | thorough)
        if not rank:
            self._default = start("default", alone | watched | {DIR.variable: str(own / "timed")})

    def set_up(self) -> dict[str, Any]:
        self._off.ask("join", "off")
        self._on.ask("join", "on")
        self._facts = self._on.ask("describe")
        if not self._facts["is_watched"]:
            raise TaskFailed("RANKWATCH=1 does nothing in this Python; `rankwatch doctor` says why")
        shown = {name: self._facts[name] for name in ("device", "torch", "toolkit")}
        return {
            "rankwatch": version("rankwatch"),
            "python": platform.python_version(),
            **shown,
            "ranks": self._ranks,
        }

    def checks(self) -> Iterator[tuple[str, Callable[[], _Outcome]]]:
        yield "kernel matches numpy", self._kernel
        for recipe in ("eager", "compiled", "FSDP"):
            yield f"same training, {recipe}", functools.partial(self._same_training, recipe)
        yield "no wait for the device", self._no_sync
        yield "flipped bit found", self._flip
        yield "faulty kernel found", self._faulty_kernel
        yield "no false alarm", self._quiet

    def of_all_ranks(self, checks: list[Check]) -> list[Check]:
        """Of each check, the first rank's failure where there is one."""
        with contextlib.suppress(TaskFailed):
            self._on.ask("leave")
        try:
            gathered = self._off.ask("gather", checks)
            self._off.ask("leave")
        except TaskFailed as error:
            return [*checks, Check("all ranks heard from", "fail", str(error))]
        for rank, theirs in enumerate(gathered):
            for at, (name, status, detail) in enumerate(theirs):
                if status == "fail" and checks[at].status != "fail":
                    checks[at] = Check(name, status, f"rank {rank}: {detail}")
        return checks

    def _kernel(self) -> _Outcome:
        wrong, kernel = self._on.ask("check_kernel")
        if wrong:
            return "fail", f"wrong for {', '.join(wrong)}. {kernel}"
        return "fail" if "did not build" in kernel or "differed" in kernel else "pass", kernel

    def _same_training(self, recipe: str) -> _Outcome:
        try:
            plain, again = (self._off.ask("train", recipe) for _ in range(2))
        except TaskFailed as error:
            return (
                "fail" if recipe == "eager" else "skip",
                f"it does not run without rankwatch either: {error}",
            )
        watched = self._on.ask("train", recipe)
        if plain != again:
            return "skip", "two runs differ without rankwatch too"
        if watched != plain:
            return "fail", "the weights or the random stream differ from those without rankwatch"
        ways = [self._facts["compiler"]] * (recipe == "compiled") + ["DDP"] * (
            self._ranks > 1 and recipe != "FSDP"
        )
        return "pass", ", ".join(["bit-identical", *ways])

    def _no_sync(self) -> _Outcome:
        if not self._facts["on_gpu"]:
            return "skip", "there is no GPU"
        if self._on.ask("runs_ahead"):
            return "pass", "two checked steps were queued behind a busy GPU"
        # Peers whose check passed would not join in.
        if self._ranks == 1 and not self._off.ask("runs_ahead"):
            return "skip", "the host waits without rankwatch too"
        return "fail", "the training thread waited for the GPU"

    def _flip(self) -> _Outcome:
        found, rank = self._on.ask("flip", _STEP, _ELEMENT, _BIT), self._ranks - 1
        if not found:
            return "fail", "no finding came"
        named = (
            found["ranks"],
            found["step"],
            found["tensor"],
            *map(found["evidence"].get, ("element", "bit")),
        )
        if named != ([rank], _STEP, _TENSOR, _ELEMENT, _BIT):
            return "fail", f"named wrongly: {found['message']}"
        return "pass", f"rank {rank}, step {_STEP}, {_TENSOR}[{_ELEMENT}], bit {_BIT}"

    def _faulty_kernel(self) -> _Outcome:
        if not self._facts["can_plant_kernel"]:
            return "skip", "this torch gives no way to plant one"
        found, rank = self._on.ask("compute_wrongly"), self._ranks - 1
        if not found or found["ranks"] != [rank]:
            return "fail", f"named wrongly: {found['message']}" if found else "no finding came"
        return "pass", f"rank {rank}, step {found['step']}, by running its products again"

    def _quiet(self) -> _Outcome:
        alarms, disabled = self._on.ask("complaints")
        kinds = [alarm["kind"] for alarm in alarms]
        problems = [f"{part} was switched off: {error}" for part, error in disabled.items()]
        problems += [
            alarm["message"]
            for alarm in alarms
            if alarm["kind"] not in _PLANTED or kinds.count(alarm["kind"]) > 1
        ]
        return ("fail", problems[0]) if problems else ("pass", "nothing but the planted faults")

    def cost(self) -> _Outcome:
        """The two take turns, so that a change in the machine's speed hits both."""

        def pass_s(is_large: bool) -> float:
            return min(self._off.ask("time_steps", 1, 1, is_large) for _ in range(4))

        is_large = self._facts["on_gpu"] and pass_s(False) < _QUICK_PASS_S
        size = max(round(_TIMED_STEP_S / pass_s(is_large)), 1), is_large
        self._default.ask("time_steps", _OPENING_STEPS, *size)
        rounds = [
            [worker.ask("time_steps", _STEPS_PER_TURN, *size) for worker in (self._off, self._default)]
            for _ in range(_ROUNDS)
        ]
        low, middle, high = statistics.quantiles([100 * (on / off - 1) for off, on in rounds])
        step_ms = 1000 * statistics.median(off for off, _ in rounds)
        return "measured", f"{middle:+.1f}% of a {step_ms:.0f} ms step (quartiles {low:+.1f}%, {high:+.1f}%)"


def _remove_runs(parent: Path) -> None:
    """Once their agents have finished."""
    with contextlib.suppress(CommandError, OSError):
        open_run(parent)
    shutil.rmtree(parent, ignore_errors=True)
