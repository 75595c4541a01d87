"""Clipping acts on real, unscaled gradients, before the update."""

from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Backward, Clipped, LoopEvents, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.rules import Round, Rounds, Rule, Tally, at

_UPDATES_IN_A_ROW = 8
# A higher limit has the loss scale in it, or is there only to get the norm.
_HIGHEST_LIMIT = 100.0
_LOWEST_SCALE = 128.0


class Clipping(Detector):
    wants = (LoopEvents,)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rounds = Rounds(self)
        self._scaled_rule = Rule(self, "training_loop", "clipped_while_scaled")
        self._misplaced_rule = Rule(self, "training_loop", "clipping_misplaced")
        self._scaled, self._misplaced = Tally(_UPDATES_IN_A_ROW), Tally(_UPDATES_IN_A_ROW)

    def observe(self, source: Source, record: LoopEvents) -> Iterator[Finding]:
        for round_ in self._rounds.of(source, record):
            line, scale = at(record, Clipped), round_.update.loss_scale
            if self._scaled.add(source, round_, _is_scaled(round_)) == _UPDATES_IN_A_ROW:
                yield from self._scaled_rule.broken(
                    [source.rank],
                    record.step,
                    f"gradients are clipped{line} while they hold the loss scale, so the limit is in effect "
                    f"{scale:,.0f} times lower",
                    "Call scaler.unscale_(optimizer) before clipping",
                    loss_scale=scale,
                )
            if self._misplaced.add(source, round_, _is_misplaced(round_)) == _UPDATES_IN_A_ROW:
                yield from self._misplaced_rule.broken(
                    [source.rank],
                    record.step,
                    f"gradients are clipped{line} before backward or after the update, which has no effect",
                    "Clip between backward() and optimizer.step()",
                )


def _is_limit(event: Clipped) -> bool:
    return event.limit is not None and event.limit <= _HIGHEST_LIMIT


def _is_scaled(round_: Round) -> bool:
    number, scale, left = round_.update.optimizer, round_.update.loss_scale or 1.0, None
    for event in round_.events if scale >= _LOWEST_SCALE else ():
        if isinstance(event, Backward):
            left = event.after.get(number)
        elif isinstance(event, Clipped) and left and (found := event.before.get(number)):
            if found.norm * scale**0.5 < left.norm:
                return False
            # With several optimizers, the call may be for another, which has been unscaled.
            is_alone = not any(isinstance(each, Updated) for each in round_.events)
            return is_alone and found.norm > 0 and _is_limit(event) and (event.limit or 0) * 100 < scale
    return False


def _is_misplaced(round_: Round) -> bool:
    """The job clips, but never after a backward pass and before the next update."""
    has_clipped = has_backward = False
    for event in round_.events:
        if isinstance(event, Clipped):
            if has_backward:
                return False
            has_clipped |= _is_limit(event)
        elif isinstance(event, Updated):
            return False
        has_backward |= isinstance(event, Backward)
    return has_clipped and has_backward
