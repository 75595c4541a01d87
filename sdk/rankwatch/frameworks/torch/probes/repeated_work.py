"""On checked steps, gets results twice and records both: wrong arithmetic that no replica vote can see."""

import math
import time
from typing import Literal

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.module_calls import module_calls
from rankwatch.frameworks.torch.probes.repeats.recomputation import Recomputation
from rankwatch.frameworks.torch.probes.repeats.replay import Replay, is_replayable
from rankwatch.schema.integrity import Repeats
from rankwatch.schema.records import Record
from rankwatch.schema.steps import BACKWARD, DETAILS, FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.repeats import COMPARE_RECOMPUTATION, REPLAY_PERCENT

_RECOMPUTATION, _REPLAY = "recomputed outputs", "replayed layers"
_MEASUREMENT_BYTES = 400


class RepeatedWork(Probe):
    name = "recomputation and replay"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._calls = module_calls(recorder)
        self._recomputed: set[str] = set()
        self._unfinished: set[str] = set()
        self._next_replayed = 0
        self._replayed_share = 0.0
        self._recomputation: Recomputation | None = None
        self._replay: Replay | None = None

    def phase_begin(self, name: str) -> None:
        if name == FORWARD and self._recomputation is None:
            self._recomputation = Recomputation(self._recomputed)
            self._replay = Replay(self.recorder, self._choose_layers())
        if self._recomputation is None or self._replay is None or name not in (FORWARD, BACKWARD):
            return
        if self._replayed_share:
            self._calls.listen(self._replay)
        if self.recorder.settings[COMPARE_RECOMPUTATION] and (name == BACKWARD or self._recomputed):
            self._calls.listen(self._recomputation)

    def phase_end(self, name: str) -> None:
        if self._recomputation and self._replay and name in (FORWARD, BACKWARD):
            self._calls.leave(self._recomputation)
            self._calls.leave(self._replay)

    def _choose_layers(self) -> set[str]:
        """Each check takes the next few, so that all have their turn."""
        names = [name for name, module in self._calls.modules() if is_replayable(module)]
        count = math.ceil(len(names) * self.recorder.settings[REPLAY_PERCENT] / 100)
        first, self._next_replayed = self._next_replayed, self._next_replayed + count
        self._replayed_share = count / max(len(names), 1)
        return {names[(first + offset) % len(names)] for offset in range(count)}

    def step_end(self, step: Step) -> None:
        recomputation, replay = self._recomputation, self._replay
        if recomputation is None or replay is None:
            if step.plan.details:
                for check in (_RECOMPUTATION, _REPLAY):
                    self.recorder.coverage.miss(check, "the model was compiled, or not called as model(...)")
            return
        self.phase_end(BACKWARD)
        self._recomputation = self._replay = None
        replay.is_open = False
        self._queue(step, "recomputation", recomputation, _RECOMPUTATION)
        self._queue(step, "replay", replay, _REPLAY)
        self._explain_gaps(recomputation)
        if replay.size and not self.recorder.rank.device.startswith("cpu"):
            # The device's time does not show on this thread's clock.
            self.recorder.schedule.charge(
                DETAILS, step.number, self._replayed_share * (time.time_ns() - step.start_ns) / 1e9
            )

    def _queue(
        self,
        step: Step,
        check: Literal["recomputation", "replay"],
        work: Recomputation | Replay,
        wording: str,
    ) -> None:
        if not work.size:
            return
        self.recorder.coverage.count(wording, work.size)
        measurements = work.measurements()

        def build() -> list[Record]:
            comparisons = work.comparisons()
            self.recorder.schedule.charge(
                DETAILS, step.number, sum(each.device_seconds for each in measurements)
            )
            return [Repeats(step=step.number, check=check, comparisons=comparisons)]

        def ready() -> bool:
            return all(each.ready() for each in measurements)

        self.recorder.queue.put(Deferred(ready, build, len(measurements) * _MEASUREMENT_BYTES))

    def _explain_gaps(self, recomputation: Recomputation) -> None:
        coverage, settings = self.recorder.coverage, self.recorder.settings
        if not settings[COMPARE_RECOMPUTATION]:
            coverage.miss(_RECOMPUTATION, "switched off in the settings")
        elif self._recomputed:
            coverage.miss(_RECOMPUTATION, "the first check only learns which modules are recomputed")
            coverage.skip(
                "arithmetic that is not recomputed",
                "only replay samples it; checkpointing's early stop also skips each block's tail",
            )
        else:
            coverage.miss(_RECOMPUTATION, "no module was seen recomputed by activation checkpointing")
        if settings[REPLAY_PERCENT]:
            coverage.miss(_REPLAY, "no standard layer ran outside compiled code")
        else:
            coverage.miss(_REPLAY, "switched off in the settings")
        for name in sorted(recomputation.unfinished - self._unfinished):
            self._unfinished.add(name)
            coverage.skip(f"the output of {name}", "checkpointing's early stop never recomputes it")
