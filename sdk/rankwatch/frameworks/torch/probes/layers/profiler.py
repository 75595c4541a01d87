"""Measures each layer's memory in the first step, and its time in the steps after that."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.discovery import innermost
from rankwatch.frameworks.torch.module_calls import Call, Listener, inputs_of, module_calls, outputs_of
from rankwatch.frameworks.torch.patching import observed
from rankwatch.frameworks.torch.probes.layers.chunks import (
    HEAD,
    TAIL,
    Part,
    find_layers,
    parameter_bytes,
    tensor_bytes,
)
from rankwatch.frameworks.torch.probes.layers.saved import can_read_saved, saved_bytes
from rankwatch.frameworks.torch.probes.layers.stopwatch import Mark, Stopwatch
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety.guard import guarded
from rankwatch.schema.layers import ChunkCosts, LayerCost, LayerProfile
from rankwatch.schema.records import Record
from rankwatch.schema.steps import BACKWARD, FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.profile import PROFILE_LAYERS
from rankwatch.tensors import capturing

_TIMED_STEPS = 20
_PROFILE = "the layer profile"


class Profiler(Probe, Listener):
    name = "layer profile"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._source = torch_source(recorder)
        self._calls = module_calls(recorder)
        # By the id of a layer's module; and for each chunk, its layers in order.
        self._parts: dict[int, Part] = {}
        self._bodies: list[list[Part]] = []
        self._parameter_bytes: Counter[Part] = Counter()
        self._activation_bytes: Counter[Part] = Counter()
        self._input_bytes: Counter[Part] = Counter()
        self._recomputed: set[Part] = set()
        # These are of the step under way.
        self._watch: Stopwatch | None = None
        self._passes: Counter[int] = Counter()
        self._chunk = 0
        # Where a phase began: whose work that is shows only when it reaches a layer.
        self._opening: Mark | None = None

    def start(self) -> None:
        backward = observed(torch.autograd.backward, self.part, self._on_backward)
        torch.autograd.backward = torch.compiler.disable(backward)

    def phase_begin(self, name: str) -> None:
        if name == FORWARD and not self._watch and self.recorder.steps_done <= _TIMED_STEPS:
            self._begin_step()
        if not self._watch:
            return
        computes = name in (FORWARD, BACKWARD) and self._calls.listen(self)
        part = Part(self._chunk, TAIL) if computes else None
        self._opening = None if capturing() else self._watch.switch(part, name == BACKWARD)

    def phase_end(self, name: str) -> None:
        if not self._watch:
            return
        self._calls.leave(self)
        # The loss comes between forward and backward. In a pipeline, so does waiting.
        if (name != FORWARD or "pipeline" in self.recorder.rank.mesh) and not capturing():
            self._watch.switch(None, name == BACKWARD)

    def _begin_step(self) -> None:
        if not self._bodies:
            self._find_chunks()
        if self._bodies and not capturing():
            self._watch, self._passes = Stopwatch(torch.device(self.recorder.rank.device or "cpu")), Counter()

    def _find_chunks(self) -> None:
        names = {id(module): name for name, module in self._calls.modules()}
        chosen = [
            name.strip() for name in (self.recorder.settings[PROFILE_LAYERS] or "").split(",") if name.strip()
        ]
        for _, root in self._source.roots:
            # A compiled layer goes by its wrapper, and any other by the module inside its wrappers.
            found = (
                each if id(each) in names else innermost(each) for each in find_layers(root, names, chosen)
            )
            body = {id(each): Part(len(self._bodies), names[id(each)]) for each in found if id(each) in names}
            self._parts |= body
            self._bodies += [list(body.values())] if body else []
        if not self._bodies:
            why = f"no module is named {', '.join(chosen)}" if chosen else "no list of layers was found"
            self.recorder.coverage.skip(_PROFILE, f"{why}; name one with {PROFILE_LAYERS.variable}")

    def entering(self, call: Call) -> None:
        if not self._watch or not (part := self._parts.get(id(call.module))):
            return
        if call.recomputing:
            self._recomputed.add(part)
            self._reach(self._watch, part, backward=True)
            return
        inputs = [each.tensor for each in inputs_of(call)]
        self._input_bytes[part] = sum(map(tensor_bytes, inputs[:1]))
        if self._opening:
            self._passes[part.chunk] += 1
            self._mark_backward_at(inputs, Part(part.chunk, HEAD))
        self._reach(self._watch, part, backward=False)

    def returned(self, call: Call, output: Any) -> None:
        if not self._watch or call.recomputing or not (part := self._parts.get(id(call.module))):
            return
        if part == self._bodies[part.chunk][-1]:
            self._watch.switch(Part(part.chunk, TAIL))
        self._mark_backward_at([each.tensor for each in outputs_of(call, output)], part)

    def _reach(self, watch: Stopwatch, part: Part, backward: bool) -> None:
        if self._opening:
            self._opening.part = Part(part.chunk, TAIL if backward else HEAD)
        if self._opening and backward:
            # It runs before DistributedDataParallel's own, so waiting for other ranks is no part's time.
            pause = guarded(self.part)(lambda: watch.switch(None, backward=True))
            torch.autograd.Variable._execution_engine.queue_callback(pause)
        self._opening, self._chunk = None, part.chunk
        watch.switch(part, backward)

    def _mark_backward_at(self, tensors: list[torch.Tensor], part: Part) -> None:
        """The hook is on the graph, and goes with it."""
        node = next((tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None), None)
        watch = self._watch

        def reached(_gradients: Any) -> None:
            if watch and watch is self._watch:
                self._reach(watch, part, backward=True)

        # A layer that hands its input on has no backward of its own.
        if node is not None and node.metadata.setdefault(_PROFILE, part) == part:
            node.register_prehook(guarded(self.part)(reached))

    def _on_backward(self, tensors: Any, *_args: Any, **_kwargs: Any) -> None:
        if not self._watch or self.recorder.steps_done or not can_read_saved():
            return
        roots = [
            each
            for each in (tensors if isinstance(tensors, list | tuple) else [tensors])
            if torch.is_tensor(each)
        ]
        weights = [each for _, root in self._source.roots for each in (*root.parameters(), *root.buffers())]
        saved = saved_bytes(roots, weights)
        totals: Counter[Part] = Counter()
        for part, (_, size) in zip(
            self._watch.makers([sequence for sequence, _ in saved]), saved, strict=True
        ):
            if part and size is None:
                self._recomputed.add(part)
            elif part:
                totals[part] += size or 0
        self._activation_bytes |= totals

    def step_end(self, step: Step) -> None:
        watch, passes = self._watch, self._passes
        self._watch = None
        if not watch:
            return
        self._calls.leave(self)
        if not passes or watch.overflowed:
            why = (
                "its steps have too many micro-batches"
                if passes
                else "the layers run compiled, or not at all"
            )
            self.recorder.coverage.skip(_PROFILE, why)
            return
        # An optimizer makes its state in its first update, which a loss scaler may put off.
        self._parameter_bytes = self._weigh_parameters()
        if not self.recorder.steps_done:
            return
        self.recorder.coverage.count("layer times")

        def build() -> list[Record]:
            chunks = list(self._chunk_costs(watch.seconds(), passes))
            most = max(passes.values())
            return [
                LayerProfile(step=step.number, micro_batches=most, chunks=chunks, checked=step.plan.details)
            ]

        self.recorder.queue.put(Deferred(watch.ready, build))

    def _weigh_parameters(self) -> Counter[Part]:
        totals: Counter[Part] = Counter()
        for _, root in self._source.roots:
            if part := next(filter(None, map(self._parts.get, map(id, root.modules()))), None):
                totals += parameter_bytes(
                    part.chunk, root, self._parts, list(self._source.optimizers.values())
                )
        return totals

    def _chunk_costs(
        self, seconds: dict[tuple[Part | None, bool], float], passes: Counter[int]
    ) -> Iterator[ChunkCosts]:
        def cost(part: Part) -> LayerCost:
            return LayerCost(
                name=part.name,
                forward_s=seconds[part, False] / passes[part.chunk],
                backward_s=seconds[part, True] / passes[part.chunk],
                parameter_bytes=self._parameter_bytes[part],
                activation_bytes=self._activation_bytes[part],
                input_bytes=self._input_bytes[part],
                recomputed=part in self._recomputed,
            )

        for chunk, body in enumerate(self._bodies):
            if passes[chunk]:
                yield ChunkCosts(cost(Part(chunk, HEAD)), list(map(cost, body)), cost(Part(chunk, TAIL)))
