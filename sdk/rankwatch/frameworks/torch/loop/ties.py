"""Remembers which modules were given the same parameter, and sees whether they still share it in training."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from rankwatch.frameworks.torch.layout import local
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety.guard import guarded
from rankwatch.schema.loop import LostTie
from rankwatch.schema.steps import DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

_MOST_PARAMETERS, _MOST_TIES = 1 << 16, 64

_Slot = tuple["weakref.ref[nn.Module]", str]


class Ties(Probe):
    name = "tie"
    work = DETAILS

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # By the id of a parameter: where it was put last.
        self._slots: dict[int, _Slot] = {}
        self._ties: list[tuple[_Slot, _Slot]] = []
        note = guarded(self.part)(self._note)

        def on_registration(module: nn.Module, name: str, parameter: Any) -> None:
            # FSDP1 registers its parameters again after every pass.
            if not torch.compiler.is_compiling() and not hasattr(parameter, "_fsdp_flattened"):
                note(module, name, parameter)

        module_hooks.register_module_parameter_registration_hook(on_registration)

    def _note(self, module: nn.Module, name: str, parameter: Any) -> None:
        slot = weakref.ref(module), name
        if (first := self._slots.get(id(parameter))) and (owner := first[0]()) is not None:
            is_elsewhere = owner is not module or first[1] != name
            if is_elsewhere and owner._parameters.get(first[1]) is parameter and len(self._ties) < _MOST_TIES:
                self._ties.append((first, slot))
        if len(self._slots) < _MOST_PARAMETERS:
            self._slots[id(parameter)] = slot

    def before_first_update(self, step: Step) -> None:
        ties, self._ties, self._slots = self._ties, [], {}
        if not ties or self.recorder.steps_in_training:
            return
        # A parameter that is shared has one place only.
        places = {
            (id(place.module()), place.attribute): place
            for place in torch_source(self.recorder).places
            if not place.layout.gathers_weights or local(place.parameter()) is not place.parameter()
        }
        for tie in ties:
            first, second = (places.get((id(owner()), name)) for owner, name in tie)
            if first and second and first.model == second.model:
                self.recorder.emit(LostTie(step=step.number, names=(first.name, second.name)))
