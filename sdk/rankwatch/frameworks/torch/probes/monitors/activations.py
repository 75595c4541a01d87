"""Monitors what goes into and comes out of modules, and the gradients of those tensors."""

from typing import Any

from rankwatch.frameworks.torch.gradient_hooks import GradientHooks
from rankwatch.frameworks.torch.module_calls import Call, Listener, inputs_of, module_calls, outputs_of
from rankwatch.probes.monitoring import monitoring
from rankwatch.schema.monitors import (
    MODULE,
    MODULE_INPUT,
    MODULE_INPUT_GRADIENT,
    MODULE_OUTPUT,
    MODULE_OUTPUT_GRADIENT,
)
from rankwatch.schema.steps import BACKWARD, FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import Readings, unscaling
from rankwatch.settings.monitors import Monitor
from rankwatch.tensors.watched import Watched

# A module in a long loop, as in a recurrent network, must not grow a step without bound.
_MAX_CALLS_PER_PASS = 20_000
_UNCALLED = "the activations of some modules"


class Activations(Probe, Listener):
    name = "module monitor"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._monitoring = monitoring(recorder)
        self._calls = module_calls(recorder)
        self._gradients = {
            scope: GradientHooks(recorder, self.part)
            for scope in (MODULE_INPUT_GRADIENT, MODULE_OUTPUT_GRADIENT)
        }
        self._values: dict[str, list[Readings]] = {MODULE_INPUT: [], MODULE_OUTPUT: []}
        # (scope, gradients, micro-batch). They wait for the loss scale, which only the update tells.
        self._scaled: list[tuple[str, list[Readings], int]] = []
        self._targets: set[str] | None = None
        self._ever_called: set[str] = set()
        self._was_called = False
        self._calls_in_pass = 0
        self._passes = {FORWARD: 0, BACKWARD: 0}

    def phase_begin(self, name: str) -> None:
        if name in self._passes and (monitor := self._monitoring.active(MODULE)):
            if self._targets is None:
                self._targets = self._find_targets(monitor)
            self._calls_in_pass = 0
            self._calls.listen(self)

    def _find_targets(self, monitor: Monitor) -> set[str]:
        return {name for name, _ in self._calls.modules() if monitor.matches(name)}

    def entering(self, call: Call) -> None:
        self._calls_in_pass += 1
        if self._wants(call):
            self._read(call, inputs_of(call), MODULE_INPUT, MODULE_INPUT_GRADIENT)

    def returned(self, call: Call, output: Any) -> None:
        if self._wants(call):
            self._read(call, outputs_of(call, output), MODULE_OUTPUT, MODULE_OUTPUT_GRADIENT)

    def _wants(self, call: Call) -> bool:
        if self._calls_in_pass > _MAX_CALLS_PER_PASS:
            self.recorder.coverage.skip("some module calls", f"past {_MAX_CALLS_PER_PASS:,} in one pass")
            return False
        return call.name in (self._targets or ())

    def _read(self, call: Call, watched: list[Watched], scope: str, gradient_scope: str) -> None:
        self._was_called = True
        self._ever_called.add(call.name)
        if watched and not call.recomputing and self._monitoring.active(MODULE, scope):
            self._values[scope].append(Readings.of(watched))
        # Under reentrant checkpointing, only the recomputed tensors get gradients.
        for info, tensor in watched if self._monitoring.active(MODULE, gradient_scope) else ():
            if tensor.requires_grad:
                self._gradients[gradient_scope].on_arrival(info.name, tensor)

    def phase_end(self, name: str) -> None:
        if self._targets is None or name not in self._passes:
            return
        self._calls.leave(self)
        step, tables, micro_batch = self.recorder.step, self.recorder.tables, self._passes[name]
        self._passes[name] += 1
        for scope, readings in self._values.items():
            tables.put(scope, step.number, readings, micro_batch=micro_batch)
            self._values[scope] = []
        for scope, hooks in self._gradients.items():
            self._scaled.append((scope, hooks.take(), micro_batch))

    def _put_gradients(self) -> None:
        step = self.recorder.step
        for scope, readings, micro_batch in self._scaled:
            self.recorder.tables.put(scope, step.number, readings, unscaling(step.loss_scale), micro_batch)
        self._scaled = []

    def close(self) -> None:
        """A job that dies of its NaN never ends the step."""
        self._put_gradients()

    def step_end(self, step: Step) -> None:
        if self._monitoring.active(MODULE):
            why_not = (
                "nothing matches its targets"
                if self._targets == set()
                else "no target ran outside compiled code"
            )
            self._monitoring.account(MODULE, self._was_called, why_not)
        if self._targets is None:
            return
        self._calls.leave(self)
        self._put_gradients()
        for hooks in self._gradients.values():
            hooks.remove()
        if self._was_called:
            self._list_uncalled(self._targets)
        self._targets, self._was_called, self._passes = None, False, {FORWARD: 0, BACKWARD: 0}

    def _list_uncalled(self, targets: set[str]) -> None:
        uncalled = [
            name
            for name, module in self._calls.modules()
            if name in targets and name not in self._ever_called and module._parameters
        ]
        self.recorder.coverage.unskip(_UNCALLED)
        if uncalled:
            more = f" and {len(uncalled) - 3} more" if len(uncalled) > 3 else ""
            self.recorder.coverage.skip(
                _UNCALLED, f"compiled, unused, or not called as module(...): {', '.join(uncalled[:3])}{more}"
            )
