"""Turns a rank's records into OTLP requests."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from rankwatch.export import otlp
from rankwatch.export.step_metrics import StepMetrics
from rankwatch.schema.codec import pack
from rankwatch.schema.records import Batch, Event, RankInfo, Record, Source, Span
from rankwatch.schema.steps import StepRecord, TrainingSwitch

# With one record of up to 1 MB on top, a request stays well under the 4 MiB that receivers take.
_BATCH_BYTES = 1 << 20
_SPANS_PER_REQUEST = 2000


class Request(NamedTuple):
    signal: str
    body: bytes
    # How many records are lost with it.
    records: int = 0


class Encoder:
    def __init__(self, source: Source, info: RankInfo) -> None:
        self._source = source
        self._start_ns = time.time_ns()
        self._sequence = 0
        self._metrics = StepMetrics()
        self._traced_steps: deque[int] = deque(maxlen=256)
        self.describe(info)

    def describe(self, info: RankInfo) -> None:
        self._sender = info.instance_id
        self._resource = otlp.to_resource(info.resource)

    def requests(self, records: Sequence[Record]) -> Iterator[Request]:
        """Every record packed for the agent; spans and events also as OTLP that any Collector takes."""
        start = 0
        for at, record in enumerate(records):
            if isinstance(record, TrainingSwitch):
                yield from self._requests(records[start:at])
                start, self._source = at, msgspec.structs.replace(self._source, training=record.training)
                self._traced_steps.clear()
        yield from self._requests(records[start:])

    def _requests(self, records: Sequence[Record]) -> Iterator[Request]:
        spans, events = [], []
        for record in records:
            self._metrics.add(record)
            if isinstance(record, StepRecord) and record.traced:
                self._traced_steps.append(record.step)
                spans += otlp.step_spans(self._source, record)
        for record in records:
            if isinstance(record, Span):
                spans.append(otlp.span(self._source, record, under_step=record.step in self._traced_steps))
            elif isinstance(record, Event):
                events.append(otlp.event_log(self._source, record))
        yield from self._packed(records, numbered=True)
        for at in range(0, len(spans), _SPANS_PER_REQUEST):
            request = otlp.traces_request(self._resource, spans[at : at + _SPANS_PER_REQUEST])
            yield Request("traces", request.SerializeToString())
        for run in _within_limit(events, [event.ByteSize() for event in events]):
            yield Request("logs", otlp.logs_request(self._resource, run).SerializeToString())

    def introduction(self, sticky: Sequence[Record]) -> Iterator[Request]:
        """Outside the numbered sequence, since it goes ahead of older batches. The first record has a
        request of its own, whose reply tells whether the agent needs the others."""
        yield from self._packed(sticky[:1], numbered=False)
        yield from self._packed(sticky[1:], numbered=False)

    def metrics(self, dropped_records: int) -> Request:
        readings = self._metrics.readings(time.time_ns(), dropped_records)
        return Request(
            "metrics", otlp.metrics_request(self._resource, readings, self._start_ns).SerializeToString()
        )

    def _packed(self, records: Sequence[Record], numbered: bool) -> Iterator[Request]:
        encoded = [msgspec.Raw(msgspec.msgpack.encode(record)) for record in records]
        for run in _within_limit(encoded, [len(each) for each in encoded]):
            batch = Batch(self._source, run)
            if numbered:
                self._sequence += 1
                batch.sequence, batch.sender = self._sequence, self._sender
            log = otlp.packed_log(pack(batch), time.time_ns())
            yield Request("logs", otlp.logs_request(self._resource, [log]).SerializeToString(), len(run))


def _within_limit(items: list, sizes: list[int]) -> Iterator[list]:
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= _BATCH_BYTES or end == len(items):
            yield items[start:end]
            start, total = end, 0
