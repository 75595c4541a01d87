"""A model trains in train mode, and is evaluated without dropout."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Called, Evaluated, LoopEvents, StepDigests, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.rules import Rule, at

_UPDATES_IN_EVAL_MODE = 8


@dataclass
class _Model:
    # Its latest call since the last update, unless an earlier one was in train mode.
    call: Called | None = None
    in_train_mode: int = 0
    in_eval_mode: int = 0
    since_step: int = 0
    drew_in_train_mode: bool = False


class ModelMode(Detector):
    wants = (LoopEvents, Evaluated, StepDigests)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._left = Rule(self, "training_loop", "left_in_eval")
        self._dropout = Rule(self, "training_loop", "dropout_in_evaluation")
        self._models: dict[int | None, Recent[str, _Model]] = defaultdict(Recent)
        # Whether a rank's latest step drew random numbers in its passes, as functional dropout does.
        self._draws: dict[int | None, bool] = defaultdict(bool)

    def observe(self, source: Source, record: LoopEvents | Evaluated | StepDigests) -> Iterator[Finding]:
        if isinstance(record, StepDigests):
            if record.random_before:
                self._draws[source.rank] = not record.random_before.items() <= record.random_after.items()
            return
        if isinstance(record, Evaluated):
            yield from self._judge_evaluation(source, record)
            return
        models = self._models[source.rank]
        for event in record.events:
            if isinstance(event, Called):
                if event.model not in models:
                    models[event.model] = _Model()
                model = models[event.model]
                model.call = model.call if model.call and model.call.mode != "eval" else event
            elif isinstance(event, Updated):
                for model in models.values():
                    yield from self._judge_update(source, record, model, event)

    def _judge_update(
        self, source: Source, record: LoopEvents, model: _Model, update: Updated
    ) -> Iterator[Finding]:
        call = model.call
        if call and call.mode != "eval":
            model.call, model.in_train_mode, model.in_eval_mode = None, model.in_train_mode + 1, 0
            model.drew_in_train_mode = self._draws[source.rank]
        elif call and update.optimizer in call.optimizers:
            model.call, model.in_eval_mode = None, model.in_eval_mode + 1
            model.since_step = record.step if model.in_eval_mode == 1 else model.since_step
            if model.in_train_mode and model.in_eval_mode >= _UPDATES_IN_EVAL_MODE:
                effect = f", which changes how {call.modal_layer} works" if call.modal_layer else ""
                if not effect and model.drew_in_train_mode and not self._draws[source.rank]:
                    effect = ", and draws no random numbers any more"
                yield from self._left.broken(
                    [source.rank],
                    model.since_step,
                    f"{call.model} was in train mode before, and has since made {model.in_eval_mode} updates "
                    f"wholly in eval mode{at(record, Called)}{effect}",
                    "Call model.train() after evaluating",
                    "warning" if effect else "info",
                )

    def _judge_evaluation(self, source: Source, record: Evaluated) -> Iterator[Finding]:
        ran = f"{record.model} ran without gradients{f' ({record.line})' if record.line else ''}"
        if not record.in_train_mode:
            seen = f"{ran} in eval mode, and drew random numbers, as dropout does that is still active"
            remedy = "Unless it samples by design, pass training=self.training to functional dropout"
        elif record.modal_layer:
            seen = f"{ran} in train mode, and drew random numbers"
            remedy = "If that is an evaluation, call model.eval() before it"
        else:
            return
        yield from self._dropout.broken([source.rank], record.step, seen, remedy, "info")
