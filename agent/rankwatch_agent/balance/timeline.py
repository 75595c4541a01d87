"""Layer times from a profiler's Chrome trace.

PyTorch's has a span for each layer. MindSpore's has only operators, named by the path of their layer.
"""

import re
import statistics
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rankwatch_agent.balance.costs import Costs, Layer
from rankwatch_agent.balance.trace_file import Event, read_spans
from rankwatch_agent.errors import CommandError

# Those of the named layers, and autograd's. Each takes about 200 bytes.
_MAX_KEPT_EVENTS = 4_000_000
_NO_LINK = -1
_SEQUENCE, _EXTERNAL = 1, 2
_BACKWARD_NAME = re.compile(r"^Gradients/|backward|\bbwd\b", re.IGNORECASE)
_AUTOGRAD = "autograd::engine::evaluate_function"
_MICROSECONDS_PER_MS = 1000


class LayerNames(NamedTuple):
    """Parts of event names."""

    head: list[str]
    body: list[str]
    tail: list[str]


class _Times(NamedTuple):
    forward: float
    # None where the trace shows no backward.
    backward: float | None


class _Trace:
    """Keeps the events that have one of `names` in theirs. Of any other, a few numbers at most."""

    def __init__(self, path: Path, names: set[str]) -> None:
        self._events: list[Event] = []
        self._backward: dict[tuple[int | str, int], Event] = {}
        # For each operator its start, sequence number and external id; for each kernel that id and its time.
        operators: dict[tuple[int | str, int | str], array[float]] = defaultdict(lambda: array("d"))
        kernels = array("d")
        wanted = re.compile("|".join(map(re.escape, names)))
        for event in read_spans(path):
            links, event.args = event.args, None
            sequence = _NO_LINK if links is None or links.sequence is None else links.sequence
            external = _NO_LINK if links is None or links.external is None else links.external
            if links and event.cat in ("kernel", "gpu_memcpy", "gpu_memset"):
                kernels.extend((external, event.dur))
            elif sequence != _NO_LINK and event.name.startswith(_AUTOGRAD):
                self._backward[event.pid, sequence] = _compact(event)
            if (sequence, external) != (_NO_LINK, _NO_LINK):
                operators[event.pid, event.tid].extend((event.ts, sequence, external))
            if wanted.search(event.name):
                self._events.append(_compact(event))
            if len(self._events) + len(self._backward) > _MAX_KEPT_EVENTS:
                raise CommandError(
                    f"{path}: its layers have more than the limit of {_MAX_KEPT_EVENTS:,} events; "
                    "profile fewer steps"
                )
        self._events.sort(key=lambda event: (event.ts, -event.dur))
        self._kernels = np.frombuffer(kernels).reshape(-1, 2)
        self._operators = {}
        while operators:
            thread, numbers = operators.popitem()
            rows = np.frombuffer(numbers).reshape(-1, 3)
            self._operators[thread] = np.ascontiguousarray(rows[rows[:, 0].argsort()].T)

    def layers(self, name: str, micro_batches: int, not_inside: list[str]) -> dict[str, _Times]:
        """For each layer whose events have `name` in theirs, the microseconds of one micro-batch."""
        pattern = re.compile(rf"{re.escape(name)}(?:[_.]\d+)?")
        found: dict[str, list[Event]] = defaultdict(list)
        for event in self._events:
            match = event.cat != "gpu_user_annotation" and pattern.search(event.name)
            if match and not any(other in event.name[: match.start()] for other in not_inside):
                found[re.sub(r"^(?:Gradients/|recompute_)+", "", event.name[: match.end()])].append(event)
        return {layer: self._times(events, micro_batches) for layer, events in found.items()}

    def _times(self, events: list[Event], micro_batches: int) -> _Times:
        # An operator can show on the host's track as well as the device's, where it takes longer.
        tracks: dict[int | str, list[Event]] = defaultdict(list)
        for event in events:
            tracks[event.pid].append(event)
        events = max(tracks.values(), key=_covered)
        forwards = list(_outermost(event for event in events if not _BACKWARD_NAME.search(event.name)))
        backwards = [event for event in events if _BACKWARD_NAME.search(event.name)] or self._backwards_of(
            forwards
        )
        repeats = statistics.median_low(Counter(event.name for event in forwards).values() or [1])
        # A compiled graph names its operators anew for each micro-batch.
        passes = max(repeats, micro_batches) if "/" in events[0].name else repeats
        return _Times(self._cost(forwards) / passes, self._cost(backwards) / passes if backwards else None)

    def _links_inside(self, spans: list[Event], row: int) -> Iterator[tuple[int | str, int]]:
        for span in spans:
            if (operators := self._operators.get((span.pid, span.tid))) is not None:
                start, end = operators[0].searchsorted([span.ts, span.ts + span.dur])
                links = operators[row, start:end].tolist()
                yield from ((span.pid, int(link)) for link in links if link != _NO_LINK)

    def _backwards_of(self, forwards: list[Event]) -> list[Event]:
        keys = {key for key in self._links_inside(forwards, _SEQUENCE) if key in self._backward}
        return sorted((self._backward[key] for key in keys), key=lambda event: event.ts)

    def _cost(self, spans: list[Event]) -> float:
        """On a GPU the host's span is only the time to launch its kernels."""
        if not len(self._kernels):
            return _covered(spans)
        launched = np.fromiter((link for _, link in self._links_inside(spans, _EXTERNAL)), float)
        return float(self._kernels[np.isin(self._kernels[:, 0], launched), 1].sum())


def _compact(event: Event) -> Event:
    event.name, event.cat = sys.intern(event.name), sys.intern(event.cat)
    return event


def with_traced_times(costs: Costs, path: Path, names: LayerNames, micro_batches: int) -> Costs:
    """`path` is a trace or a folder of them. Costs without a body get the trace's layers."""
    found: dict[str, dict[str, list[_Times]]] = defaultdict(lambda: defaultdict(list))
    for file in _trace_files(path):
        trace = _Trace(file, {*names.head, *names.body, *names.tail})
        for name in {*names.head, *names.body, *names.tail}:
            for layer, times in trace.layers(
                name, micro_batches, [] if name in names.body else names.body
            ).items():
                found[name][layer].append(times)
    if missing := [name for group in names for name in group if name not in found]:
        raise CommandError(f"{path}: no event has {missing[0]!r} in its name")
    notes = []
    if any(times.backward is None for layers in found.values() for each in layers.values() for times in each):
        notes.append("where the trace shows no backward, it is taken as twice the forward")

    def timed(layer: Layer, parts: Iterable[list[_Times]]) -> Layer:
        means = [_mean(samples) for samples in parts]
        return replace(layer, forward=sum(each[0] for each in means), backward=sum(each[1] for each in means))

    def pooled(group: list[str]) -> list[list[_Times]]:
        return [[times for each in found[name].values() for times in each] for name in group]

    if costs.body:
        body = [timed(layer, pooled(names.body)) for layer in costs.body]
    else:
        layers = {layer: each for name in names.body for layer, each in found[name].items()}
        body = [timed(Layer(), [layers[layer]]) for layer in sorted(layers, key=_numbers_in)]
    head, tail = timed(costs.head, pooled(names.head)), timed(costs.tail, pooled(names.tail))
    return replace(costs, head=head, body=body, tail=tail, time_unit="ms", notes=[*costs.notes, *notes])


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    is_events = b'"traceEvents"' in start or (
        b'"ph"' in start and start.lstrip(b"\xef\xbb\xbf \r\n\t")[:1] == b"["
    )
    return path.suffix.lower() == ".gz" or is_events


def _mean(samples: list[_Times]) -> tuple[float, float]:
    forward = statistics.fmean(each.forward for each in samples)
    backward = statistics.fmean(
        2 * each.forward if each.backward is None else each.backward for each in samples
    )
    return forward / _MICROSECONDS_PER_MS, backward / _MICROSECONDS_PER_MS


def _numbers_in(name: str) -> list[int]:
    return [int(digits[:18]) for digits in re.findall(r"\d+", name)]


def _trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(
        file for pattern in ("*.json", "*.json.gz") for file in path.rglob(pattern) if is_trace(file)
    )
    if not files:
        raise CommandError(f"{path} holds no Chrome trace (.json or .json.gz)")
    return files


def _outermost(events: Iterable[Event]) -> Iterator[Event]:
    ends: dict[int | str, float] = {}
    for event in events:
        if event.ts + event.dur > ends.get(event.tid, -1):
            ends[event.tid] = event.ts + event.dur
            yield event


def _covered(events: list[Event]) -> float:
    """The time in which at least one of these, which are in order, is under way."""
    total, reached = 0.0, float("-inf")
    for event in events:
        total += max(0.0, event.ts + event.dur - max(event.ts, reached))
        reached = max(reached, event.ts + event.dur)
    return total
