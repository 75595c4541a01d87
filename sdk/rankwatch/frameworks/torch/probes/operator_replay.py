"""Runs a sample of the job's products, attention and convolutions twice: it finds a device that errs.

Watching a step's operators has a cost of its own, so the credit is saved up and spent in one step.
"""

import functools
import time
from collections import Counter

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.idle_threads import others_wait
from rankwatch.frameworks.torch.interception import CROSSING_S, Interception
from rankwatch.frameworks.torch.module_calls import module_calls
from rankwatch.frameworks.torch.probes.repeats.operators import operators
from rankwatch.frameworks.torch.probes.repeats.origin import running_module
from rankwatch.frameworks.torch.probes.repeats.replay import Replay
from rankwatch.frameworks.torch.probes.repeats.results import Results
from rankwatch.frameworks.torch.probes.repeats.sampling import Sampler
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import ReplayedKernel, Replays, StepFlops
from rankwatch.schema.records import Record
from rankwatch.schema.steps import REPLAY
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.core import BUDGET
from rankwatch.settings.repeats import REPLAY_PERCENT

# The released name of this check in coverage and metrics.
_CHECK = "replayed layers"
_BUSY_THREADS = "another thread of the job is never seen waiting; RANKWATCH_REPLAY_PERCENT replays anyway"
_COMPARISON_BYTES = 400
# A step is watched once the credit is this many times what watching costs, or has been saved this long.
_WORTHWHILE, _LONGEST_WAIT_STEPS = 4, 128
# Of registering the kernels and making the records.
_FIRST_GUESS_S = 0.0005
_OPENING_STEPS = 3
# Shares of a step's time: on opening steps, after any warning, and after a difference.
_OPENING_SHARE, _SUSPICIOUS_SHARE, _SETTLING_SHARE = 0.005, 0.02, 0.25
_SETTLING_STEPS = 16
# Of the budget, at a fixed interval.
_FIXED_SHARE = 0.4
# Other steps watch only the operators that the job has used.
_STEPS_PER_SURVEY = 8
# With a thread that never waits, the kernels would stay for good. On a GPU that is host time, which overlaps.
_REFUSALS, _CALLS_PER_PARAMETER = 16, 3
_LASTING_BUDGETS_ON_CPU, _LASTING_BUDGETS_ON_GPU = 0.05, 2.0
_UNREPEATABLE_AFTER = 8


class OperatorReplay(Probe):
    name = "replay"
    work = REPLAY

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._source = torch_source(recorder)
        self._module = functools.partial(running_module, module_calls(recorder), self._source)
        self._interception = Interception()
        self._sampler = Sampler()
        self._replay = Replay(recorder.coverage, self._sampler, Results(self._module))
        self._is_watching = self._has_evaluated = self._has_sweeper = False
        self._watched = self._waited = self._refusals = self._settling_until = 0
        self._step_s = self._watching_s = self._installing_s = self._purse_s = 0.0
        self._paid_ns: int | None = None
        self._differences: Counter[tuple[str, str]] = Counter()

    def start(self) -> None:
        is_off = self.recorder.settings[REPLAY_PERCENT] == 0
        why = (
            "switched off in the settings" if is_off else "no sampled step ran a product that can be replayed"
        )
        self.recorder.coverage.miss(_CHECK, why)

    def step_begin(self, step: Step) -> None:
        percent = self.recorder.settings[REPLAY_PERCENT]
        if percent is None:
            seconds = self._allowance_s(step)
            if seconds is None or not self._can_afford_to_watch():
                return
            self._sampler.take_time(seconds)
        elif percent:
            self._sampler.take_share(1.0 if self._is_settling(step) else percent / 100)
        else:
            return
        began = time.perf_counter()
        is_survey = percent or not self._watched % _STEPS_PER_SURVEY
        self._replay.begin(Results(self._module))
        self._interception.install(operators() if is_survey else self._replay.seen)
        self._interception.handler = self._replay.handle
        self._is_watching, self._has_evaluated, self._waited = True, False, 0
        self._installing_s = time.perf_counter() - began if self._watched else 0.0
        self._watched += 1
        if not self._has_sweeper:
            self._has_sweeper = True
            self.recorder.add_probe("last", _Sweeper(self.recorder, self._interception))

    def _is_settling(self, step: Step) -> bool:
        """At `auto`, the schedule bounds how often suspicion may set the budget aside."""
        may_overspend = step.plan.suspicious or not self.recorder.schedule.automatic
        return may_overspend and self.recorder.steps_done < self._settling_until

    def _allowance_s(self, step: Step) -> float | None:
        """For second runs in this step. None where it is not watched."""
        recorder = self.recorder
        if not recorder.steps_done:
            # It may be half over, and the libraries are still choosing their kernels.
            return None
        if self._is_settling(step):
            return _SETTLING_SHARE * self._step_s
        if recorder.steps_done < _OPENING_STEPS or not self._watched:
            return _OPENING_SHARE * self._step_s
        if step.plan.suspicious:
            is_worthwhile = _SUSPICIOUS_SHARE * self._step_s > self._watching_s
            return _SUSPICIOUS_SHARE * self._step_s if is_worthwhile else None
        credit_s = recorder.schedule.replay_credit_s
        if not recorder.schedule.automatic:
            elapsed_s = (step.start_ns - (self._paid_ns or step.start_ns)) / 1e9
            self._paid_ns = step.start_ns
            credit_s = self._purse_s = (
                self._purse_s + _FIXED_SHARE * recorder.settings[BUDGET] / 100 * elapsed_s
            )
        self._waited += credit_s > 0
        if credit_s < _WORTHWHILE * self._watching_s and self._waited < _LONGEST_WAIT_STEPS:
            return None
        return max(credit_s - self._watching_s, self._watching_s)

    def _can_afford_to_watch(self) -> bool:
        if self._interception.is_installed or others_wait():
            self._refusals = 0
            return True
        self._refusals += 1
        if self._refusals < _REFUSALS:
            return False
        calls = self._replay.calls or _CALLS_PER_PARAMETER * len(self._source.places)
        is_cpu = self.recorder.rank.device.startswith("cpu")
        share = (
            self.recorder.settings[BUDGET]
            / 100
            * (_LASTING_BUDGETS_ON_CPU if is_cpu else _LASTING_BUDGETS_ON_GPU)
        )
        if calls * CROSSING_S <= share * self._step_s:
            return True
        self.recorder.coverage.skip("replay on some steps" if self._watched else _CHECK, _BUSY_THREADS)
        return False

    def evaluation(self) -> None:
        self._has_evaluated = True

    def step_end(self, step: Step) -> None:
        step_s = (time.time_ns() - step.start_ns) / 1e9
        # One that compiled or saved must not set the allowance of the next.
        self._step_s = min(step_s, 2 * self._step_s or step_s)
        if not self._is_watching:
            return
        began = time.perf_counter()
        self._is_watching = False
        self._interception.remove()
        replay = self._replay
        calls, self._interception.calls = self._interception.calls, 0
        hooks_s = replay.host_s + calls * CROSSING_S
        self._queue(step, replay)
        own_s = self._installing_s + time.perf_counter() - began
        watching_s = own_s + hooks_s - replay.replaying_s
        # A busy machine only ever adds time, and a high figure would put the next measurement far off.
        usual_s = self._watching_s or 3 * calls * CROSSING_S + _FIRST_GUESS_S
        self._watching_s = min(watching_s, 1.25 * usual_s)
        self._bill(step, hooks_s, own_s)

    def _bill(self, step: Step, hooks_s: float, own_s: float) -> None:
        """`own_s` was spent in this probe's methods, which the session bills by itself."""
        recorder = self.recorder
        recorder.spend(REPLAY, hooks_s)
        if recorder.steps_done < _OPENING_STEPS or self._is_settling(step):
            return
        if not recorder.schedule.automatic:
            self._purse_s -= hooks_s + own_s

    def _queue(self, step: Step, replay: Replay) -> None:
        recorder, results = self.recorder, replay.results
        if replay.flops and recorder.steps_done:
            recorder.emit(
                StepFlops(
                    step=step.number,
                    flops=float(replay.flops),
                    attention=float(replay.attention_flops),
                    replayable=float(replay.replayable_flops),
                    with_evaluation=self._has_evaluated,
                )
            )
        if not results.count:
            return
        recorder.coverage.count(_CHECK, results.count)
        is_whole = results.whole_count == replay.calls
        if results.has_difference:
            self._settle()

        def build() -> list[Record]:
            kernels, device_s = results.finish()
            if device_s:
                recorder.schedule.charge(REPLAY, step.number, device_s)
                self._purse_s -= 0.0 if self._is_settling(step) else device_s
            self._note_differences(kernels)
            return [Replays(step=step.number, device=results.device, kernels=kernels, is_whole=is_whole)]

        recorder.queue.put(Deferred(results.ready, build, results.pending * _COMPARISON_BYTES))

    def _note_differences(self, kernels: list[ReplayedKernel]) -> None:
        """On the export thread."""
        for kernel in kernels:
            if kernel.differed:
                self._settle()
                self._differences[kernel.operator, kernel.dtype] += kernel.differed
                if (
                    not kernel.agreed
                    and self._differences[kernel.operator, kernel.dtype] >= _UNREPEATABLE_AFTER
                ):
                    self.recorder.coverage.skip(
                        f"replay of {kernel.operator} in {kernel.dtype}",
                        "its results often differ here, so small differences count only if peers agree",
                    )

    def _settle(self) -> None:
        """A kernel that never repeats, or a device that is known to err, must not slow the job for good."""
        is_in_doubt = self._differences.total() < _UNREPEATABLE_AFTER
        if is_in_doubt and self.recorder.steps_done >= self._settling_until:
            self._settling_until = self.recorder.steps_done + _SETTLING_STEPS
            self.recorder.schedule.suspect()

    def new_findings(self, findings: list[Finding]) -> None:
        # The suspect's peers wait for it anyway, and their agreement is evidence.
        if any(each.kind == "recompute_mismatch" and each.severity == "warning" for each in findings):
            self._settle()


class _Sweeper(Probe):
    """Removes kernels that had to outlast their step, and bills the calls that passed through them."""

    name = "replay clean-up"

    def __init__(self, recorder: Recorder, interception: Interception) -> None:
        super().__init__(recorder)
        self._interception = interception

    def step_end(self, step: Step) -> None:
        interception = self._interception
        if interception.is_installed:
            began = time.perf_counter()
            interception.remove()
            calls, interception.calls = interception.calls, 0
            if self.recorder.rank.device.startswith("cpu"):
                seconds = calls * CROSSING_S + time.perf_counter() - began
                self.recorder.schedule.charge(REPLAY, step.number, seconds)

    def close(self) -> None:
        self._interception.remove()
