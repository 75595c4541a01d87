"""Layer times from a profiler's Chrome trace.

PyTorch's has a span for each layer. MindSpore's has only operators, named by the path of their layer.
"""

import bisect
import gzip
import re
import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankwatch_agent.balance.costs import Costs, Layer
from rankwatch_agent.errors import CommandError

_MAX_TRACE_BYTES = 2 << 30
_BACKWARD_NAME = re.compile(r"^Gradients/|backward|\bbwd\b", re.IGNORECASE)
_AUTOGRAD = "autograd::engine::evaluate_function"
_MICROSECONDS_PER_MS = 1000


class LayerNames(NamedTuple):
    """Parts of event names."""

    head: list[str]
    body: list[str]
    tail: list[str]


class _Links(msgspec.Struct, gc=False):
    # Joins an operator to its backward, and to the kernels that it launched.
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    external: int | None = msgspec.field(default=None, name="External id")


class _Event(msgspec.Struct, gc=False):
    name: str = ""
    ph: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _Links | None = None


class _TraceFile(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


class _Times(NamedTuple):
    forward: float
    # None where the trace shows no backward.
    backward: float | None


class _Trace:
    def __init__(self, events: list[_Event]) -> None:
        self._events = sorted(_spans(events), key=lambda event: (event.ts, -event.dur))
        self._kernel_us: dict[int | None, float] = defaultdict(float)
        self._backward: dict[tuple[int | str, int | None], _Event] = {}
        self._threads: dict[tuple[int | str, int | str], list[_Event]] = defaultdict(list)
        for event in self._events:
            if event.args and event.cat in ("kernel", "gpu_memcpy", "gpu_memset"):
                self._kernel_us[event.args.external] += event.dur
            elif event.args and event.args.sequence is not None and event.name.startswith(_AUTOGRAD):
                self._backward[event.pid, event.args.sequence] = event
            self._threads[event.pid, event.tid].append(event)

    def layers(self, name: str, micro_batches: int, not_inside: list[str]) -> dict[str, _Times]:
        """For each layer whose events have `name` in theirs, the microseconds of one micro-batch."""
        pattern = re.compile(rf"{re.escape(name)}(?:[_.]\d+)?")
        found: dict[str, list[_Event]] = defaultdict(list)
        for event in self._events:
            match = event.cat != "gpu_user_annotation" and pattern.search(event.name)
            if match and not any(other in event.name[: match.start()] for other in not_inside):
                found[re.sub(r"^(?:Gradients/|recompute_)+", "", event.name[: match.end()])].append(event)
        return {layer: self._times(events, micro_batches) for layer, events in found.items()}

    def _times(self, events: list[_Event], micro_batches: int) -> _Times:
        # An operator can show on the host's track as well as the device's, where it takes longer.
        tracks: dict[int | str, list[_Event]] = defaultdict(list)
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

    def _inside(self, span: _Event) -> list[_Event]:
        thread = self._threads[span.pid, span.tid]
        start, end = (
            bisect.bisect_left(thread, at, key=lambda event: event.ts) for at in (span.ts, span.ts + span.dur)
        )
        return thread[start:end]

    def _backwards_of(self, forwards: list[_Event]) -> list[_Event]:
        numbers = {
            (each.pid, each.args.sequence) for span in forwards for each in self._inside(span) if each.args
        }
        return sorted(
            (self._backward[key] for key in numbers if key in self._backward), key=lambda event: event.ts
        )

    def _cost(self, spans: list[_Event]) -> float:
        """On a GPU the host's span is only the time to launch its kernels."""
        if not self._kernel_us:
            return _covered(spans)
        launched = {each.args.external for span in spans for each in self._inside(span) if each.args}
        return sum(self._kernel_us.get(external, 0.0) for external in launched if external is not None)


def with_traced_times(costs: Costs, path: Path, names: LayerNames, micro_batches: int) -> Costs:
    """`path` is a trace or a folder of them. Costs without a body get the trace's layers."""
    found: dict[str, dict[str, list[_Times]]] = defaultdict(lambda: defaultdict(list))
    for file in _trace_files(path):
        trace = _Trace(_read_events(file))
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


def _read_events(path: Path) -> list[_Event]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = bytearray()
            while block := file.read(1 << 24):
                content += block
                if len(content) > _MAX_TRACE_BYTES:
                    raise CommandError(f"{path}: larger than the limit of 2 GiB; profile fewer steps")
        # Not strict: MindSpore writes its times as text.
        trace = msgspec.json.decode(
            content.removeprefix(b"\xef\xbb\xbf"), type=_TraceFile | list[_Event], strict=False
        )
    except (
        msgspec.DecodeError,
        UnicodeDecodeError,
        RecursionError,
        EOFError,
        gzip.BadGzipFile,
        zlib.error,
    ) as error:
        raise CommandError(f"{path} is not a Chrome trace: {error}") from error
    return trace if isinstance(trace, list) else trace.events


def _spans(events: list[_Event]) -> Iterator[_Event]:
    """Complete events, and pairs of a beginning and an end made into such."""
    begun: dict[tuple[int | str, int | str], list[_Event]] = defaultdict(list)
    for event in events:
        if event.ph == "X":
            yield event
        elif event.ph == "B":
            begun[event.pid, event.tid].append(event)
        elif event.ph == "E" and (stack := begun[event.pid, event.tid]):
            stack[-1].dur = event.ts - stack[-1].ts
            yield stack.pop()


def _outermost(events: Iterable[_Event]) -> Iterator[_Event]:
    ends: dict[int | str, float] = {}
    for event in events:
        if event.ts + event.dur > ends.get(event.tid, -1):
            ends[event.tid] = event.ts + event.dur
            yield event


def _covered(events: list[_Event]) -> float:
    """The time in which at least one of these, which are in order, is under way."""
    total, reached = 0.0, float("-inf")
    for event in events:
        total += max(0.0, event.ts + event.dur - max(event.ts, reached))
        reached = max(reached, event.ts + event.dur)
    return total
