"""Clipping acts on real, unscaled gradients, before the update."""

from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import Backward, Clipped, LoopEvents, Samples, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.rules import Round, Rounds, Rule, Tally, at

_UPDATES_IN_A_ROW = 6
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
        self._spent_rule = Rule(self, "training_loop", "clipped_nothing")
        self._scaled, self._misplaced, self._spent = (Tally(_UPDATES_IN_A_ROW) for _ in range(3))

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
            is_spent = any(isinstance(event, Clipped) and event.is_spent for event in round_.events)
            if self._spent.add(source, round_, is_spent) == _UPDATES_IN_A_ROW:
                yield from self._spent_rule.broken(
                    [source.rank],
                    record.step,
                    f"clipping{line} is given an iterator of parameters that is used up, and clips nothing",
                    "Keep the parameters in a list, or call model.parameters() each time",
                )


def _is_limit(event: Clipped) -> bool:
    return event.limit is not None and event.limit <= _HIGHEST_LIMIT


def _is_scaled(round_: Round) -> bool:
    """The first clipping after the last backward pass finds no optimizer's gradients unscaled."""
    scale = round_.update.loss_scale or 1.0
    left: Samples = {}
    is_scaled = False
    for event in round_.events if scale >= _LOWEST_SCALE else ():
        if isinstance(event, Backward):
            left, is_scaled = event.after, False
        elif isinstance(event, Clipped) and left:
            pairs = [(left[number].norm, now.norm) for number, now in event.before.items() if number in left]
            is_scaled = (
                _is_limit(event)
                and (event.limit or 0) * 100 < scale
                and any(now for _, now in pairs)
                and not any(now * scale**0.5 < then for then, now in pairs)
            )
            left = {}
    return is_scaled


def _is_misplaced(round_: Round) -> bool:
    """The job clips, but never after a backward pass and before an update that applies it."""
    has_clipped = has_backward = is_fresh = would_count = False
    for event in (*round_.events, round_.update):
        if isinstance(event, Backward):
            has_backward, is_fresh, would_count = True, True, False
        elif isinstance(event, Clipped):
            if is_fresh:
                return False
            has_clipped, would_count = has_clipped or _is_limit(event), True
        elif isinstance(event, Updated):
            if would_count:
                return False
            is_fresh = False
    return has_clipped and has_backward
