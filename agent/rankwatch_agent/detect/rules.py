"""What the rules about a job's code share: how they report, and the loop's events from update to update."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rankwatch.schema.findings import GRAVITY, Finding, Severity
from rankwatch.schema.loop import LoopEvent, LoopEvents, Updated
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.peers import is_first_replica

_MOST_EVENTS = 4096
_MOST_OPTIMIZERS = 16


class Rule:
    """It has one finding in a training, which a graver one replaces."""

    def __init__(self, detector: Detector, kind: str, name: str) -> None:
        self._detector, self._kind, self._name = detector, kind, name
        self._gravity = -1

    def broken(
        self,
        ranks: Sequence[int | None],
        step: int,
        seen: str,
        remedy: str,
        severity: Severity = "warning",
        tensor: str | None = None,
        **evidence: Any,
    ) -> Iterator[Finding]:
        if GRAVITY[severity] > self._gravity:
            self._gravity = GRAVITY[severity]
            what = f"{seen}. {remedy}."
            if severity != "info":
                what += f" If this is meant, set RANKWATCH_IGNORE={self._kind}.{self._name}."
            evidence = {"rule": self._name, **evidence}
            finding = self._detector.finding(self._kind, severity, ranks, step, what, evidence, tensor)
            finding.id = self._name
            yield finding


def at(record: LoopEvents, event: type[LoopEvent]) -> str:
    """Such as " (train.py:41)", where the line is known."""
    line = record.lines.get(event.__name__)
    return f" ({line})" if line else ""


def optimizer_in(record: LoopEvents, number: int) -> str:
    kind, parameter = record.optimizers.get(number, ("the optimizer", ""))
    return f"the {kind} that holds {parameter}" if parameter and len(record.optimizers) > 1 else kind


class Round(NamedTuple):
    """All that happened between two updates by one optimizer."""

    previous: Updated
    events: list[LoopEvent]
    update: Updated


class Rounds:
    """Data-parallel ranks run the same code, so only the first is heard."""

    def __init__(self, detector: Detector) -> None:
        self._job = detector.job
        self._open: dict[int | None, dict[int, tuple[Updated, list[LoopEvent]]]] = defaultdict(dict)

    def of(self, source: Source, record: LoopEvents) -> Iterator[Round]:
        if not is_first_replica(self._job, source.rank):
            return
        own = self._open[source.rank]
        if not record.follows:
            own.clear()
        for event in record.events:
            if isinstance(event, Updated) and (ended := own.pop(event.optimizer, None)):
                yield Round(*ended, event)
            for number, (_, events) in list(own.items()):
                events.append(event)
                if len(events) > _MOST_EVENTS or len(own) > _MOST_OPTIMIZERS:
                    del own[number]
            if isinstance(event, Updated):
                own[event.optimizer] = event, []


class Trials:
    """A search over settings may begin the same model again from the same seed, with a new optimizer."""

    def __init__(self) -> None:
        self._newest: dict[int | None, int] = {}

    def begins(self, source: Source, record: LoopEvents) -> bool:
        before = self._newest.get(source.rank)
        numbers = [event.optimizer for event in record.events if isinstance(event, Updated)]
        if numbers:
            self._newest[source.rank] = max(before or 0, *numbers)
        return before is not None and self._newest[source.rank] > before


class Tally:
    """How often something held in the latest few rounds of each rank's optimizers."""

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._latest: dict[tuple[int | None, int], deque[bool]] = {}

    def add(self, source: Source, round_: Round, holds: bool) -> int:
        key = source.rank, round_.update.optimizer
        if not (holds or key in self._latest):
            return 0
        latest = self._latest.setdefault(key, deque(maxlen=self._rounds))
        latest.append(holds)
        if not any(latest):
            del self._latest[key]
        return sum(latest)
