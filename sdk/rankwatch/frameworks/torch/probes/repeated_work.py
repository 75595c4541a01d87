"""On checked steps, compares module outputs with their recomputation under activation checkpointing."""

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.module_calls import module_calls
from rankwatch.frameworks.torch.probes.repeats.recomputation import Recomputation
from rankwatch.schema.integrity import Repeats
from rankwatch.schema.records import Record
from rankwatch.schema.steps import BACKWARD, DETAILS, FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.repeats import COMPARE_RECOMPUTATION

_RECOMPUTATION = "recomputed outputs"
_MEASUREMENT_BYTES = 400


class RepeatedWork(Probe):
    name = "recomputation"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._calls = module_calls(recorder)
        self._recomputed: set[str] = set()
        self._unfinished: set[str] = set()
        self._recomputation: Recomputation | None = None

    def phase_begin(self, name: str) -> None:
        if name == FORWARD and self._recomputation is None:
            self._recomputation = Recomputation(self._recomputed)
        if self._recomputation is None or name not in (FORWARD, BACKWARD):
            return
        if self.recorder.settings[COMPARE_RECOMPUTATION] and (name == BACKWARD or self._recomputed):
            self._calls.listen(self._recomputation)

    def phase_end(self, name: str) -> None:
        if self._recomputation and name in (FORWARD, BACKWARD):
            self._calls.leave(self._recomputation)

    def step_end(self, step: Step) -> None:
        recomputation = self._recomputation
        if recomputation is None:
            self.recorder.coverage.miss(_RECOMPUTATION, "the model was compiled, or not called as model(...)")
            return
        self.phase_end(BACKWARD)
        self._recomputation = None
        if recomputation.size:
            self._queue(step, recomputation)
        self._explain_gaps(recomputation)

    def _queue(self, step: Step, recomputation: Recomputation) -> None:
        self.recorder.coverage.count(_RECOMPUTATION, recomputation.size)
        measurements = recomputation.measurements()

        def build() -> list[Record]:
            comparisons = recomputation.comparisons()
            self.recorder.schedule.charge(
                DETAILS, step.number, sum(each.device_seconds for each in measurements)
            )
            return [Repeats(step=step.number, check="recomputation", comparisons=comparisons)]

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
        for name in sorted(recomputation.unfinished - self._unfinished):
            self._unfinished.add(name)
            coverage.skip(f"the output of {name}", "checkpointing's early stop never recomputes it")
