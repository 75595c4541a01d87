"""Follows torch's GradScaler: its scale, and the updates that it skips."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from rankwatch.frameworks.torch.patching import observe
from rankwatch.schema.steps import StepRecord
from rankwatch.session.session import Session
from rankwatch.tensors import capturing, read_later

if TYPE_CHECKING:
    from rankwatch.frameworks.torch.updates import Updates

_PART = "loss scaling"


def follow_scaler(session: Session, updates: "Updates") -> None:
    def on_step(
        scaler: torch.amp.GradScaler, optimizer: Any, *_: Any, **__: Any
    ) -> Callable[[Any], None] | None:
        if not (scaler.is_enabled() and session.is_open) or capturing():
            return None
        # Read here, since FSDP's scaler has a `scale` of its own. It holds until `update`.
        if session.step.loss_scale is None and scaler._scale is not None:
            session.step.set_loss_scale(read_later(scaler._scale))
        calls_before = updates.calls

        def note_skip(outcome: Any) -> None:
            # A skipped update fires no optimizer hook.
            if updates.calls == calls_before and not isinstance(outcome, BaseException):
                updates.skipped(getattr(optimizer, "optimizer", optimizer))

        return note_skip

    observe(torch.amp.GradScaler, "step", _PART, on_step)


def note_fused_skip(session: Session, optimizer: Any) -> None:
    """A fused optimizer is always called, and skips inside its kernel."""
    if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
        overflowed = read_later(found_inf)

        def complete(record: StepRecord) -> None:
            record.skipped |= overflowed.value() != 0

        session.step.defer(overflowed, complete)
