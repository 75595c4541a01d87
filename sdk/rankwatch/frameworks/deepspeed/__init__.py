"""The DeepSpeed adapter: the engine's steps, saves and settings. `layout` maps its partitions to names."""

import os
import weakref
from pathlib import Path
from typing import Any

import deepspeed
from torch import nn

from rankwatch.frameworks.deepspeed.layout import PART, EngineLayout
from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.adapting import (
    End,
    ManagedUpdate,
    manage_updates,
    note_gradient_norm,
)
from rankwatch.frameworks.torch.discovery import layout_makers, wrapper_classes
from rankwatch.frameworks.torch.layout import Layout
from rankwatch.frameworks.torch.patching import observe
from rankwatch.probes.saves import saves
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import on_success
from rankwatch.schema.steps import StepRecord
from rankwatch.session.session import Session
from rankwatch.session.step import Step
from rankwatch.tensors import Later, read_later


def install(session: Session) -> None:
    engines, engine_class = _Engines(session), deepspeed.DeepSpeedEngine
    wrapper_classes.append(engine_class)
    layout_makers.append(guarded(PART)(engines.make_layout))
    observe(engine_class, "__init__", PART, engines.on_new)
    manage_updates(session, engine_class, "_take_model_step", PART, engines.describe_update)
    observe(engine_class, "backward", PART, engines.on_backward)
    observe(engine_class, "save_checkpoint", PART, engines.on_save)
    observe(engine_class, "load_checkpoint", PART, engines.on_load)


class _Engines:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._training: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._losses_of: Step | None = None
        self._losses: list[Later] = []

    def make_layout(self, module: nn.Module, _outer: Layout) -> Layout | None:
        is_ready = isinstance(module, deepspeed.DeepSpeedEngine) and module in self._training
        return EngineLayout(module) if is_ready else None

    def on_new(self, engine: Any, *_: Any, **__: Any) -> End:
        training = adapter(self._session)
        # Some versions make an update here, to create the optimizer's state.
        was_enabled, training.updates.enabled = training.updates.enabled, False

        def adopt(outcome: Any) -> None:
            training.updates.enabled = was_enabled
            if not isinstance(outcome, BaseException) and (optimizers := _torch_optimizers(engine)):
                self._training.add(engine)
                self._note_gaps(engine)
                training.source.add_managed(optimizers, [engine])

        return adopt

    def _note_gaps(self, engine: Any) -> None:
        skip = self._session.coverage.skip
        if engine.zero_optimization() and engine.zero_use_cpu_optimizer():
            skip("reduced gradients", "ZeRO-Offload may still be copying them when the update begins")
        if engine.zero_nvme_offload_optimizer():
            skip("optimizer state", "it is on NVMe between updates")

    def on_backward(self, engine: Any, *_: Any, **__: Any) -> End | None:
        """It returns the unscaled loss. What reaches torch is scaled by some of its optimizers only."""
        step = self._session.step

        def note(loss: Any) -> None:
            if self._losses_of is not step:
                self._losses_of, self._losses = step, []
            losses = self._losses
            losses.append(read_later(loss))

            def complete(record: StepRecord) -> None:
                record.loss = sum(each.value() for each in losses)

            if len(losses) == 1:
                step.defer(None, complete)

        return on_success(note) if engine.fp16_enabled() and self._session.is_open else None

    def describe_update(self, engine: Any) -> ManagedUpdate:
        session = self._session
        session.follow_count(engine.global_steps)
        scale = _loss_scale(engine.optimizer) if engine.fp16_enabled() else None

        def note_result(_: Any) -> None:
            # Without a loss scaler, an update that is left out for its gradients is a fault.
            if scale is not None and not engine.was_step_applied():
                session.step.note_skipped()
            else:
                note_gradient_norm(session, engine.get_global_grad_norm())

        return ManagedUpdate(_torch_optimizers(engine), scale, note_result)

    def on_save(self, engine: Any, save_dir: Any, tag: Any = None, *_: Any, **__: Any) -> End | None:
        if not save_dir:
            return None
        folder = os.path.join(save_dir, f"global_step{engine.global_steps}" if tag is None else str(tag))
        if engine.checkpoint_engine.is_decoupled():
            self._session.coverage.skip("DeepSpeed's saves", "a decoupled writer ends them out of our sight")
            return None
        return saves(self._session).begin_save(folder).end

    def on_load(self, engine: Any, load_dir: Any, tag: Any = None, *_: Any, **__: Any) -> End | None:
        latest = Path(load_dir, "latest")
        if tag is None and not latest.is_file():
            return None
        folder = Path(load_dir, latest.read_text().strip() if tag is None else str(tag))
        load = saves(self._session).begin_load(folder)

        def end(outcome: Any) -> None:
            load.end(outcome)
            self._session.follow_count(engine.global_steps)

        return end


def _torch_optimizers(engine: Any) -> list[Any]:
    """None in an engine that only does inference. A partial offload has a second one on the device."""
    found = (vars(engine).get("basic_optimizer"), getattr(engine.optimizer, "backup_optimizer", None))
    return [optimizer for optimizer in found if optimizer is not None]


def _loss_scale(optimizer: Any) -> Any:
    if getattr(optimizer, "custom_loss_scaler", False):
        return optimizer.external_loss_scale
    return getattr(optimizer, "loss_scale_config", optimizer).cur_scale
