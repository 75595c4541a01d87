"""Megatron-Core's updates, its pipeline schedules and its distributed checkpoints."""

import weakref
from types import ModuleType
from typing import Any

from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.transformer.module import Float16Module, MegatronModule
from torch import nn

from rankwatch.frameworks.megatron import PART
from rankwatch.frameworks.megatron.layout import ChunkLayout, map_ranges
from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.adapting import End, ManagedUpdate, manage_updates, note_gradient_norm
from rankwatch.frameworks.torch.discovery import ORDINARY, layout_makers, wrapper_classes
from rankwatch.frameworks.torch.layout import Layout
from rankwatch.frameworks.torch.patching import observe
from rankwatch.probes.saves import saves
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import on_success, when_imported
from rankwatch.session.session import Session


class MegatronTraining:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._torch = adapter(session)
        # In the order of their making.
        self._chunks: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        wrapper_classes.extend((_BaseDataParallel, Float16Module))
        layout_makers.append(guarded(PART)(_make_layout))
        observe(_BaseDataParallel, "__init__", PART, lambda chunk, *_, **__: self._chunks.setdefault(chunk))
        for module, follow in (
            ("optimizer", self._follow_optimizers),
            (
                "optimizer.layer_wise_optimizer",
                lambda found: self._manage(found.LayerWiseDistributedOptimizer),
            ),
            ("pipeline_parallel.schedules", self._follow_schedules),
            ("dist_checkpointing", self._follow_checkpoints),
        ):
            when_imported(f"megatron.core.{module}", PART, follow)

    def _follow_optimizers(self, package: ModuleType) -> None:
        classes = package.optimizer
        observe(classes.MegatronOptimizer, "__init__", PART, self._on_new_optimizer)
        observe(
            package.DistributedOptimizer,
            "__init__",
            PART,
            lambda optimizer, *_, **__: on_success(lambda _: map_ranges(optimizer)),
        )
        for kind in (classes.MixedPrecisionOptimizer, classes.FP32Optimizer, classes.ChainedOptimizer):
            self._manage(kind)

    def _on_new_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> End:
        source = self._torch.source
        return on_success(lambda _: source.add_managed(_torch_optimizers(optimizer), list(self._chunks)))

    def _manage(self, kind: type) -> None:
        manage_updates(self._session, kind, "step", PART, self._describe_update)

    def _describe_update(self, optimizer: Any) -> ManagedUpdate:
        session, parts = self._session, _parts(optimizer)
        is_scaled = any(getattr(part, "grad_scaler", None) for part in parts)
        self._mark_ungathered(False)

        def note_result(result: Any) -> None:
            applied, norm, _ = result
            session.step.note_skipped(is_scaled and not applied)
            # It is 0.0 where nothing is clipped.
            note_gradient_norm(session, None if isinstance(norm, float) and not norm else norm)
            self._mark_ungathered(True)

        scale = optimizer.get_loss_scale() if is_scaled else None
        return ManagedUpdate(_torch_optimizers(optimizer), scale, note_result)

    def _mark_ungathered(self, ungathered: bool) -> None:
        for layout in self._torch.source.layouts:
            if isinstance(layout, ChunkLayout) and getattr(layout.wrapper, "use_forward_hook", False):
                layout.awaits_gather = ungathered
                self._session.coverage.skip(
                    "weights between steps", "overlap_param_gather writes them during the next forward pass"
                )

    def _follow_schedules(self, schedules: ModuleType) -> None:
        # It goes to the autograd engine directly, from an output that has been shrunk to one element.
        def on_backward(output: Any, grad_output: Any) -> End | None:
            return self._torch.on_backward(output if grad_output is None else ())

        observe(schedules, "custom_backward", PART, on_backward)

    def _follow_checkpoints(self, package: ModuleType) -> None:
        observe(package, "save", PART, self._on_save)
        observe(package, "load", PART, self._on_load)

    def _on_save(self, sharded_state_dict: Any, checkpoint_dir: Any, *_: Any, **__: Any) -> End:
        save = saves(self._session).begin_save(str(checkpoint_dir))

        def end(outcome: Any) -> None:
            if hasattr(outcome, "add_finalize_fn"):
                save.unblock()
                outcome.add_finalize_fn(guarded(PART)(save.end))
            else:
                save.end(outcome)

        return end

    def _on_load(self, sharded_state_dict: Any, checkpoint_dir: Any, *_: Any, **__: Any) -> End:
        return saves(self._session).begin_load(str(checkpoint_dir)).end


def _make_layout(module: nn.Module, outer: Layout) -> Layout | None:
    """Only the outermost module begins one; inside torch's or DeepSpeed's wrapper, theirs holds."""
    return ChunkLayout(module) if outer is ORDINARY and isinstance(module, MegatronModule) else None


def _parts(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [part for each in chained for part in _parts(each)]


def _torch_optimizers(optimizer: Any) -> list[Any]:
    return [part.optimizer for part in _parts(optimizer) if part.optimizer is not None]
