"""Sees whether a model draws random numbers when it runs without gradients."""

from collections.abc import Callable
from typing import Any

from torch import nn

from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.loop import models
from rankwatch.frameworks.torch.loop.lines import users_line
from rankwatch.frameworks.torch.loop.window import SHORT_STEPS, Window
from rankwatch.probes.inputs import torch_random_states
from rankwatch.safety.guard import guarded
from rankwatch.schema.loop import Evaluated
from rankwatch.session.recorder import Recorder

_PART = "the loop probe"
# A model that runs so more often is part of the step, as in rollouts.
_FEWEST_STEPS_BETWEEN = 4


class Evaluations:
    def __init__(self, recorder: Recorder, window: Window) -> None:
        # `steps_done` at the latest call. A hook skips `note` for the rest of that step.
        self.noted_at = -1
        self._recorder = recorder
        self._window = window

    def has_run(self) -> bool:
        """In the step under way."""
        return self.noted_at == self._recorder.steps_done

    @guarded(_PART)
    def note(self, model: nn.Module) -> Callable[[Any], None] | None:
        recorder = self._recorder
        since, self.noted_at = recorder.steps_done - self.noted_at, recorder.steps_done
        since = min(since, recorder.steps_in_training)
        if since < _FEWEST_STEPS_BETWEEN:
            return None
        # Evaluations are where jobs seed their generators again.
        self._window.ask(recorder.steps_done, SHORT_STEPS)
        before = torch_random_states()

        @guarded(_PART)
        def end(_outcome: Any) -> None:
            if torch_random_states() != before:
                recorder.emit(
                    Evaluated(
                        step=recorder.step.number,
                        model=models.name_of(model),
                        in_train_mode=innermost(model).training,
                        modal_layer=models.modal_layer(model),
                        steps_since=since,
                        line=users_line(),
                    )
                )

        return end
