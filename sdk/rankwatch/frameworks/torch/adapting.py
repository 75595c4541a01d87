"""What the adapters of frameworks built on torch have in common."""

import contextlib
import enum
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.patching import observe
from rankwatch.safety.guard import guarded
from rankwatch.safety.user_text import attributes_from
from rankwatch.schema.records import Record, Span
from rankwatch.schema.steps import EVALUATION_SPAN, StepRecord
from rankwatch.session.session import Session
from rankwatch.tensors import capturing, read_later
from rankwatch.tensors.watched import dtype_name

End = Callable[[Any], None]


def settings_of(owner: Any, names: str) -> dict[str, Any]:
    """Those of these attributes that this version of a framework has, as plain values."""
    return {name: plain_setting(getattr(owner, name)) for name in names.split() if hasattr(owner, name)}


def plain_setting(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def begin_evaluation(session: Session, kind: str) -> Callable[[Mapping[str, Any], Any], None]:
    """Returns what to call with the metrics and the outcome."""
    start_ns, step = time.time_ns(), session.step.number

    def end(metrics: Mapping[str, Any], outcome: Any) -> None:
        error = type(outcome).__name__ if isinstance(outcome, BaseException) else None
        span = Span(name=EVALUATION_SPAN, start_ns=start_ns, end_ns=time.time_ns(), step=step, error=error)
        numbers = {}
        for name, value in metrics.items():
            with contextlib.suppress(TypeError, ValueError):
                numbers[name] = read_later(value)

        def build() -> list[Record]:
            values = {name: later.value() for name, later in numbers.items()}
            span.attributes = attributes_from({"kind": kind, **values})
            return [span]

        if session.is_open:
            session.queue.put(Deferred(lambda: all(later.ready() for later in numbers.values()), build))

    return end


def time_stage(session: Session, stage: int, phase: str) -> End:
    """Adds the time until the returned function is called to that of one pipeline stage."""
    began = time.perf_counter()
    return lambda _: session.step.add_seconds(f"stage{stage}.{phase}", time.perf_counter() - began)


def note_gradient_norm(session: Session, norm: Any) -> None:
    """The framework's figure for the whole model, in place of what this rank's part would give."""
    if norm is not None and not capturing():
        later = read_later(norm)
        session.step.set_gradient_norm(later)

        def complete(record: StepRecord) -> None:
            record.gradient_norm = later.value()

        session.step.defer(later, complete)


class ManagedUpdate(NamedTuple):
    """An update that a framework makes itself, calling torch's optimizers as often as it likes."""

    optimizers: Sequence[torch.optim.Optimizer]
    # By which the loss and the gradients are still multiplied; None without a loss scaler.
    loss_scale: Any
    # Given what the framework's method returned, before the step ends.
    note_result: End


def manage_updates(
    session: Session, owner: type, method: str, part: str, describe: Callable[[Any], ManagedUpdate | None]
) -> None:
    """Each outermost call of `owner.method` is one update. `describe` is given the instance."""
    training = adapter(session)

    def on_update(instance: Any, *_: Any, **__: Any) -> End | None:
        update = guarded(part)(describe)(instance) if training.updates.enabled and session.is_open else None
        if update is None or not update.optimizers:
            return None
        if update.loss_scale is not None:
            session.step.set_loss_scale(read_later(update.loss_scale))
        training.source.managed_scale = update.loss_scale
        end_update = training.updates.begin_managed(update.optimizers)
        training.source.managed_scale = None

        def end(outcome: Any) -> None:
            if not isinstance(outcome, BaseException):
                guarded(part)(update.note_result)(outcome)
            end_update()

        return end

    # Under another name than `part`: an update that has begun must end, whatever became of the adapter.
    observe(owner, method, "the step count", on_update)
