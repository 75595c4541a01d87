"""Records torch's flags, the optimizers' hyperparameters and an outline of the model, at the first update."""

from typing import Any

from rankwatch.environment.values import section
from rankwatch.frameworks.torch import live_state
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.probes.environment import record_sections
from rankwatch.schema.environment import FLAGS, LIBRARIES, MODEL, OPTIMIZER
from rankwatch.schema.steps import DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step


class LiveSettings(Probe):
    name = "live settings"
    work = DETAILS
    _recorded = False
    _autocast: Any = None

    def batch(self, origin: str, value: Any) -> None:
        if not self._recorded and origin == "input":
            self._autocast = self._autocast or live_state.autocast_dtype(self.recorder.rank.device)

    def before_first_update(self, step: Step) -> None:
        if self._recorded:
            return
        self._recorded = True
        source = torch_source(self.recorder)
        sections = {
            FLAGS: {**live_state.flags(), "autocast": self._autocast},
            LIBRARIES: live_state.libraries(),
            OPTIMIZER: live_state.hyperparameters(list(source.optimizers.values())),
            MODEL: live_state.model_summary(root for _, root in source.roots),
        }
        record_sections(self.recorder, {name: section(values) for name, values in sections.items()})
