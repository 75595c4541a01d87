"""Finds trainable parameters that backward never reaches, and sees in one pass if forward uses them."""

import torch

from rankwatch.frameworks.torch.layout import Place
from rankwatch.frameworks.torch.module_calls import Call, Listener, module_calls
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.loop import Unreached
from rankwatch.session.recorder import Recorder

# Steps before the pass that is watched, and before the record. An expert can wait a while for its tokens.
_WATCHED_STEP, _STEPS = 8, 12
_MOST_NAMES = 256


class Reach(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._source = torch_source(recorder)
        self._is_listening = False
        self.start_again()

    def start_again(self) -> None:
        self._unreached: list[Place] | None = None
        self._began, self._passes, self._has_listened = self._recorder.steps_done, 0, False
        # By the id of a module: how forward called it, in order.
        self._calls: dict[int, str] = {}
        self._without_gradients: list[int] = []

    def before_forward(self) -> None:
        if self._unreached and not self._has_listened and self._age() >= _WATCHED_STEP:
            self._has_listened = True
            self._is_listening = module_calls(self._recorder).listen(self)

    def leave(self) -> None:
        if self._is_listening:
            self._is_listening = False
            module_calls(self._recorder).leave(self)

    def entering(self, call: Call) -> None:
        if call.recomputing:
            self._calls[id(call.module)] = "recomputed"
        elif torch.is_grad_enabled():
            self._calls.setdefault(id(call.module), "with gradients")
        elif torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() or self._without_gradients:
            self._without_gradients.append(id(call.module))
        else:
            # Unlike `no_grad`, an autograd function switches forward-mode gradients off as well.
            self._calls.setdefault(id(call.module), "in a function")

    def returned(self, call: Call, output: object = None) -> None:
        if self._without_gradients[-1:] == [id(call.module)]:
            self._without_gradients.pop()

    raised = returned

    def after_backward(self, failed: bool) -> None:
        self.leave()
        if failed or self._unreached == []:
            return
        self._passes += 1
        self._unreached = [
            place
            for place in (self._trained() if self._unreached is None else self._unreached)
            if (each := place.parameter()) is not None and each.requires_grad and each.grad is None
        ]
        if self._unreached and self._has_listened and self._age() >= _STEPS:
            self._report(self._unreached)
            self._unreached = []

    def _age(self) -> int:
        return self._recorder.steps_done - self._began

    def _trained(self) -> list[Place]:
        source = self._source
        if source.has_managed or not all(
            each.is_plain and not each.gathers_weights for each in source.layouts
        ):
            return []
        held = {id(each) for group in source.parameter_groups() for each in group["params"]}
        return [place for place in source.places if id(place.parameter()) in held]

    def _report(self, unreached: list[Place]) -> None:
        order = {module: at for at, module in enumerate(self._calls)}
        starved = {id(place.module()) for place in unreached}
        reached = {id(place.module()) for place in self._trained() if _has_gradient(place)} - starved
        last_reached = max((order[module] for module in reached & order.keys()), default=-1)
        record = Unreached(step=self._recorder.step.number, passes=self._passes, in_function=[], cut_off=[])
        for place in unreached:
            how = self._calls.get(module := id(place.module()))
            if how == "in a function":
                record.in_function.append(place.name)
            elif how == "with gradients" and order[module] < last_reached:
                record.cut_off.append(place.name)
        del record.in_function[_MOST_NAMES:], record.cut_off[_MOST_NAMES:]
        if record.in_function or record.cut_off:
            self._recorder.emit(record)


def _has_gradient(place: Place) -> bool:
    return getattr(place.parameter(), "grad", None) is not None
