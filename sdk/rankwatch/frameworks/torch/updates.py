"""Turns optimizer calls into steps: nested calls, several optimizers and skipped updates count once."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch.optim import optimizer as optimizer_hooks

from rankwatch.frameworks.torch.averaging import Averaging
from rankwatch.frameworks.torch.loaded_counts import count_in_state
from rankwatch.frameworks.torch.loop.journal import journal
from rankwatch.frameworks.torch.loss_scaling import note_fused_skip
from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.frameworks.torch.trainings import Trainings
from rankwatch.safety.guard import guarded
from rankwatch.schema.steps import COMPILED, OPTIMIZER
from rankwatch.session.session import Session
from rankwatch.session.step_ends import StepEnds
from rankwatch.tensors import capturing

_PART = "the step count"


class Updates:
    def __init__(self, session: Session, source: TorchSource) -> None:
        # Cleared while a framework calls optimizers for its own ends.
        self.enabled = True
        # Counts outermost optimizer calls, so that a loss scaler's skip can be told from an update.
        self.calls = 0
        self._session = session
        self._source = source
        self.ends = StepEnds(session, source.optimizers.__contains__)
        self.trainings = Trainings(session, source)
        self._journal = journal(session)
        self._averaging = Averaging(session, source, self._journal.sampler)
        self._end_in_journal: Callable[[], None] | None = None
        self._only: set[int] | None = None
        # The optimizer of the last update, which is known to everything here already.
        self._latest: Callable[[], Any] = bool
        self._depth = 0
        self._outermost = 0
        self._ignored = False
        self._awaits_closure = False
        self._follows_replays = False
        # The code of the function through which torch calls the hooks, whatever the optimizer.
        self._hook_caller: CodeType = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

    def install(self) -> None:
        hidden = torch.compiler.disable
        optimizer_hooks.register_optimizer_step_pre_hook(hidden(guarded(_PART)(self._before_call)))
        optimizer_hooks.register_optimizer_step_post_hook(hidden(guarded(_PART)(self._after_call)))

    def expect(self, optimizer: torch.optim.Optimizer) -> None:
        if self._only is None:
            self.ends.expected.add(id(optimizer))

    def restrict_to(self, optimizers: list[Any]) -> None:
        self._only = {id(optimizer) for optimizer in optimizers}
        self.ends.expected = set(self._only)

    def begin_managed(self, optimizers: Sequence[torch.optim.Optimizer]) -> Callable[[], None]:
        """One update by a framework, which calls these any number of times. Returns what ends it."""
        first = optimizers[0]
        if self._only is None:
            self.ends.expected -= {id(optimizer) for optimizer in optimizers[1:]}
        self._begin(first)
        self.enabled = False

        def end() -> None:
            self.enabled = True
            self._end(first)

        return end

    def skipped(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.enabled:
            self._session.step.note_skipped()
        elif self._counts(optimizer):
            self._begin(optimizer, skipped=True)
            self._end(optimizer)

    def _counts(self, optimizer: torch.optim.Optimizer) -> bool:
        return self.enabled and self._session.is_open and (self._only is None or id(optimizer) in self._only)

    def _before_call(
        self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any
    ) -> tuple[Any, Any] | None:
        if self._depth:
            # A call that raised never got its second hook, so the stack has the say.
            self._depth = _frames_of(lambda code: code is self._hook_caller) - 1
        self._depth += 1
        if self._depth > 1:
            if id(optimizer) != self._outermost:
                self.ends.expected.discard(id(optimizer))
            return None
        # torch.distributed.checkpoint makes a dummy update to get state that it can load into.
        is_new = self._latest() is not optimizer
        is_dummy = (
            is_new
            and not self.trainings.knows(optimizer)
            and _frames_of(lambda code: code.co_name == "_init_optim_state")
        )
        self._outermost = id(optimizer)
        if is_captured := capturing():
            self._follow_replays()
        self._ignored = bool(is_dummy) or is_captured or not self._counts(optimizer)
        self.calls += 1
        if self._ignored:
            return None
        if is_new:
            self._source.optimizers.setdefault(id(optimizer), optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin(optimizer)
            return None
        # The gradients do not exist until the optimizer has called the closure.
        self.ends.before_update(id(optimizer))
        self._awaits_closure = True
        watched = self._watch_closure(optimizer, closure)
        return (
            (args, {**kwargs, "closure": watched})
            if "closure" in kwargs
            else ((args[0], watched, *args[2:]), kwargs)
        )

    def _follow_replays(self) -> None:
        """Updates now run inside a CUDA graph and end no step. Its replays show that the job is not hung."""
        if self._follows_replays:
            return
        self._follows_replays = True
        session = self._session
        session.coverage.skip("steps replayed from a CUDA graph", "they run no Python")

        def on_replay(_graph: Any) -> Callable[[Any], None]:
            session.begin_phase(COMPILED)
            return lambda _: session.end_phase(COMPILED)

        observe(torch.cuda.CUDAGraph, "replay", _PART, on_replay)

    def _watch_closure(
        self, optimizer: torch.optim.Optimizer, closure: Callable[..., Any]
    ) -> Callable[..., Any]:
        @torch.compiler.disable
        @guarded(_PART)
        def after_closure() -> None:
            if self._awaits_closure:
                self._awaits_closure = False
                self._begin(optimizer)

        @functools.wraps(closure)
        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            after_closure()
            return loss

        return watched

    def _after_call(self, optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth and not self._ignored:
            self._awaits_closure = False
            self._end(optimizer)

    def _begin(self, optimizer: torch.optim.Optimizer, skipped: bool = False) -> None:
        session = self._session
        self.ends.before_update(id(optimizer))
        if (latest := self._latest()) is not optimizer:
            if latest is None:
                # The step was waiting for optimizers that are gone.
                self.ends.finish()
            self._enter(optimizer)
        if not session.steps_in_training and session.updates_end_steps and not session.step.updated:
            session.number_first_step(lambda: _resumed_step(optimizer))
        if skipped:
            session.step.note_skipped()
        if self._source.ddp_layouts:
            self._averaging.before_update(optimizer)
        if hasattr(optimizer, "found_inf"):
            note_fused_skip(session, optimizer)
        groups, loop = optimizer.param_groups, self._journal
        rate = groups[0].get("lr") if groups else None
        if isinstance(rate, float | int) and (rate != 0) != loop.has_rate:
            loop.has_rate = bool(rate)
            loop.note_change()
        if loop.window.is_open:
            self._end_in_journal = loop.before_optimizer(optimizer)
        session.before_update(optimizer, rate)

    def _enter(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.trainings.knows(optimizer):
            self._journal.window.open_step(self._session.steps_done)
        if self._session.start() and self.trainings.enter(optimizer):
            unassigned = self.ends.expected & set(self._source.optimizers)
            self.ends.expected = set(self._only or ()) or {id(optimizer), *unassigned}
        self._latest = weakref.ref(optimizer)

    def _end(self, optimizer: torch.optim.Optimizer) -> None:
        self._session.end_phase(OPTIMIZER)
        if end := self._end_in_journal:
            self._end_in_journal = None
            end()
        self.ends.after_update(id(optimizer))


def _resumed_step(optimizer: torch.optim.Optimizer) -> int:
    return count_in_state(optimizer)


def _frames_of(matches: Callable[[CodeType], bool]) -> int:
    count, frame = 0, sys._getframe().f_back
    while frame:
        count += matches(frame.f_code)
        frame = frame.f_back
    return count
