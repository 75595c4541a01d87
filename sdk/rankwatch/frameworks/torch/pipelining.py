"""torch.distributed.pipelining: this rank's stages, their own time, and the loss of the last one."""

from types import ModuleType
from typing import Any

import torch

from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.adapting import End, time_stage
from rankwatch.frameworks.torch.patching import observe
from rankwatch.safety.patching import on_success
from rankwatch.schema.records import Axis
from rankwatch.schema.steps import BACKWARD, FORWARD, StepRecord
from rankwatch.session.session import Session

PART = "the pipelining adapter"


def follow_pipelining(session: Session, pipelining: ModuleType) -> None:
    training = adapter(session)

    def on_schedule(schedule: Any, *_: Any, **__: Any) -> End:
        # What a stage's backward starts from is a loss only on the last one.
        training.reads_loss = False

        def describe(_: Any) -> None:
            stage = schedule._stages[0] if hasattr(schedule, "_stages") else schedule._stage
            session.rank.set_axes({"pipeline": Axis(stage.group_rank, stage.group_size)})
            config = {
                "schedule": type(schedule).__name__,
                "micro_batches": schedule._n_microbatches,
                "stages": stage.num_stages,
            }
            session.record_framework("pipelining", torch.__version__, config)

        return on_success(describe)

    def on_forward(stage: Any, *_: Any, **__: Any) -> End | None:
        return time_stage(session, stage.stage_index, FORWARD) if stage.has_backward else None

    def on_backward(stage: Any, *_: Any, **__: Any) -> End:
        # Zero-bubble schedules take gradients without calling `backward`.
        end_phase, end_stage = training.on_backward(()), time_stage(session, stage.stage_index, BACKWARD)

        def end(outcome: Any) -> None:
            end_stage(outcome)
            if end_phase:
                end_phase(outcome)

        return end

    def on_loss(schedule: Any, *_: Any, **__: Any) -> End | None:
        if not (schedule._has_backward and session.is_open):
            return None
        session.begin_phase(FORWARD)
        # The schedule divides the gradients, not the losses, by the number of micro-batches.
        divisor = schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1

        def average(record: StepRecord) -> None:
            if record.loss is not None:
                record.loss /= divisor

        def end(loss: Any) -> None:
            session.end_phase(FORWARD)
            is_first = not session.step.losses
            training.note_loss(loss)
            if is_first and session.step.losses:
                session.step.defer(None, average)

        return end

    schedules, stage_class = pipelining.schedules, pipelining.stage._PipelineStageBase
    for schedule_class in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        observe(schedule_class, "__init__", PART, on_schedule)
    observe(stage_class, "forward_one_chunk", PART, on_forward)
    observe(stage_class, "backward_maybe_with_nosync", PART, on_backward)
    observe(schedules._PipelineSchedule, "_compute_loss", PART, on_loss)
