"""The step under way: what probes add to it, and how it becomes a record."""

import contextlib
import copy
import time
from collections.abc import Callable
from typing import Protocol

from rankwatch.schema.records import Record
from rankwatch.schema.steps import DATA, FORWARD, StepRecord
from rankwatch.session.plan import EVERYTHING, Plan
from rankwatch.tensors import Later
from rankwatch.tensors.device import DeviceLost

# Accumulation over many micro-batches must not grow a step without bound.
MAX_PHASE_SPANS = 64
_MAX_LOSSES = 4096
_MAX_LOGGED = 256


class Pending(Protocol):
    """A result that a device may still be working on."""

    def ready(self) -> bool: ...


class Step:
    """Once it has ended, it waits in the queue as a record that is yet to be built."""

    size_bytes = 0
    # When it ended, whether the rank sends its spans, and the schedule's `wanted` and `automatic`.
    ending: tuple[int, bool, int, bool]
    # An update was attempted; false in a loop that has no optimizer.
    updated = False
    skipped = False
    loss_scale: Later | None = None
    learning_rate: Later | None = None
    gradient_norm: Later | None = None

    def __init__(self, number: int, plan: Plan, start_ns: int) -> None:
        self.number = number
        self.plan = plan
        self.start_ns = start_ns
        # Their times are added to `seconds` on the export thread. Past MAX_PHASE_SPANS they go there at once.
        self.phases: list[tuple[str, int, int]] = []
        self.seconds: dict[str, float] = {}
        self.losses: list[Later] = []
        self.logged: dict[str, Later] = {}
        self._deferred: list[tuple[Pending | None, Callable[[StepRecord], None]]] = []

    def add_seconds(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def add_loss(self, loss: Later) -> None:
        if len(self.losses) < _MAX_LOSSES:
            self.losses.append(loss)

    def note_skipped(self, skipped: bool = True) -> None:
        self.skipped |= skipped

    def set_loss_scale(self, scale: Later) -> None:
        self.loss_scale = scale

    def set_gradient_norm(self, norm: Later) -> None:
        self.gradient_norm = norm

    def log(self, name: str, value: Later) -> None:
        if len(self.logged) < _MAX_LOGGED:
            self.logged[name] = value

    def defer(self, pending: Pending | None, complete: Callable[[StepRecord], None]) -> None:
        """`complete` fills in the record on the export thread, once `pending` is ready."""
        self._deferred.append((pending, complete))

    def mark(self) -> "Step":
        """A copy as of now, for when it only turns out later that the step ended here."""
        marked = copy.copy(self)
        marked.phases, marked.losses, marked.seconds = self.phases[:], self.losses[:], dict(self.seconds)
        return marked

    def hand_over(self, marked: "Step", following: "Step") -> None:
        """Move what happened since `marked` to the following step."""
        following.phases, self.phases = self.phases[len(marked.phases) :], marked.phases
        following.losses, self.losses = self.losses[len(marked.losses) :], marked.losses
        following.seconds = {
            name: total - marked.seconds.get(name, 0) for name, total in self.seconds.items()
        }
        self.seconds = marked.seconds

    def ready(self) -> bool:
        for later in (
            *self.losses,
            *self.logged.values(),
            self.loss_scale,
            self.learning_rate,
            self.gradient_norm,
        ):
            if later is not None and not later.ready():
                return False
        return all(pending is None or pending.ready() for pending, _ in self._deferred)

    def build(self) -> list[Record]:
        """Runs on the export thread."""
        end_ns, traced, interval, automatic = self.ending
        self.phases = [(name, max(start, self.start_ns), end) for name, start, end in self.phases]
        for name, start, end in self.phases:
            self.add_seconds(name, (end - start) / 1e9)
        self._infer_data_phase()
        scale = _value(self.loss_scale)
        losses = [value for loss in self.losses if (value := _value(loss)) is not None]
        is_whole = len(losses) == len(self.losses) and (scale is None) == (self.loss_scale is None)
        record = StepRecord(
            step=self.number,
            start_ns=self.start_ns,
            end_ns=max(end_ns, self.start_ns),
            phases=[(name, start - self.start_ns, end - self.start_ns) for name, start, end in self.phases],
            seconds=self.seconds,
            loss=sum(losses) / (scale or 1) if losses and is_whole else None,
            learning_rate=_value(self.learning_rate),
            gradient_norm=_value(self.gradient_norm),
            loss_scale=scale,
            skipped=self.skipped,
            logged={name: value for name, each in self.logged.items() if (value := _value(each)) is not None},
            checked=self.plan.weights,
            traced=traced,
            interval=interval,
            work=self.plan.bits(),
            automatic=automatic,
        )
        for _, complete in self._deferred:
            with contextlib.suppress(DeviceLost):
                complete(record)
        return [record]

    def _infer_data_phase(self) -> None:
        """With no loader to time, the wait for input is what comes before the step's first forward."""
        if DATA not in self.seconds and self.phases and self.phases[0][0] == FORWARD:
            self.phases.insert(0, (DATA, self.start_ns, self.phases[0][1]))
            self.add_seconds(DATA, (self.phases[0][2] - self.start_ns) / 1e9)


def _value(later: Later | None) -> float | None:
    try:
        return None if later is None else later.value()
    except DeviceLost:
        return None


def first_step() -> Step:
    return Step(0, EVERYTHING, start_ns=time.time_ns())
