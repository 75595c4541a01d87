"""Sends steps and job metrics through the providers that were given to `RankwatchInstrumentor`.

All of it runs on the export thread, with the times that the step recorded.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import Observation

from rankwatch.export import otlp, variables
from rankwatch.export.step_metrics import StepMetrics
from rankwatch.identity.resource import VERSION
from rankwatch.safety import guard
from rankwatch.safety.patching import observe
from rankwatch.schema import catalogue
from rankwatch.schema.records import RankExit, Reading, Source
from rankwatch.schema.steps import STEP, STEP_SPAN, StepRecord, step_span_id, trace_id
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

_PREFIXES = ("rankwatch.train.", "rankwatch.sdk.")
_CATCH_UP_S = 1.0


class _StepIds:
    """The id generator of our tracer alone. It keeps a step one trace on all ranks, and the parent of
    the job's spans and of findings."""

    def __init__(self) -> None:
        self.trace_id = self.span_id = 0
        # Drawing from the module's own generator would change the job's random numbers.
        self._random = random.SystemRandom()

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        span_id, self.span_id = self.span_id, 0
        return span_id or self._random.getrandbits(64) or 1

    def is_trace_id_random(self) -> bool:
        return False


class Providers(Probe):
    name = "providers"

    def __init__(self, recorder: Recorder, tracer_provider: Any, meter_provider: Any) -> None:
        super().__init__(recorder)
        self._tracer = tracer_provider and tracer_provider.get_tracer("rankwatch", VERSION)
        self._ids = _StepIds()
        self._metrics = StepMetrics() if meter_provider else None
        self._latest: list[Reading] = []
        self._ended = self._exported = self._awaited = 0
        for method in ("force_flush", "shutdown"):
            if hasattr(tracer_provider, method):
                observe(type(tracer_provider), method, self.part, self._catch_up)
        if meter_provider:
            self._make_instruments(meter_provider.get_meter("rankwatch", VERSION))

    def step_end(self, step: Step) -> None:
        self._ended += 1
        export = guard.guarded(self.part)(self._export)
        step.defer(None, functools.partial(export, self._ended, self.recorder.training))

    def close(self) -> None:
        if self._metrics:
            self._metrics.add(RankExit(time_ns=time.time_ns(), steps=self.recorder.steps_done))
            self._latest = self._metrics.sample(time.time_ns())

    def _catch_up(self, *_: Any, **__: Any) -> None:
        """A job that flushes its provider expects the steps that it has ended to be there."""
        ended, deadline_s = self._ended, time.monotonic() + _CATCH_UP_S
        if self._awaited < ended:
            self._awaited = ended
            self.recorder.flush_soon()
            while self._exported < ended and self.recorder.is_open and time.monotonic() < deadline_s:
                time.sleep(0.002)

    def _export(self, count: int, training: int, record: StepRecord) -> None:
        if self._metrics:
            self._metrics.add(record)
            self._latest = self._metrics.sample(record.end_ns)
        if self._tracer and record.traced and (identity := self.recorder.identity):
            self._export_spans(replace(identity.source, training=training), record)
            # Or a backend that both feed would get them twice.
            record.traced = False
        self._exported = count

    def _export_spans(self, source: Source, record: StepRecord) -> None:
        key = (source.run, source.attempt, record.step)
        self._ids.trace_id = int.from_bytes(trace_id(*key, source.training), "big")
        self._ids.span_id = int.from_bytes(step_span_id(*key, source.rank, source.training), "big")
        # The global provider hands out a proxy until it has been set.
        tracer = getattr(self._tracer, "_tracer", self._tracer)
        if hasattr(tracer, "id_generator"):
            tracer.id_generator = self._ids
        links = []
        if launcher := variables.launching_span():
            trace_number, span_number = (int.from_bytes(part, "big") for part in launcher)
            links.append(trace.Link(trace.SpanContext(trace_number, span_number, is_remote=True)))
        run = {"rankwatch.run.id": source.run, "rankwatch.run.attempt": source.attempt}
        whole = tracer.start_span(
            STEP_SPAN,
            Context(),
            attributes={**run, **otlp.step_attributes(source, record)},
            links=links,
            start_time=record.start_ns,
        )
        within = trace.set_span_in_context(whole)
        for phase, start, end in record.phases:
            tracer.start_span(f"train.{phase}", within, start_time=record.start_ns + start).end(
                record.start_ns + end
            )
        whole.end(record.end_ns)

    def _make_instruments(self, meter: Any) -> None:
        makers = {
            "gauge": meter.create_observable_gauge,
            "counter": meter.create_observable_counter,
            "updown": meter.create_observable_up_down_counter,
        }
        # The step comes first, since its reading waits for the export thread.
        for metric in sorted(catalogue.metrics().values(), key=lambda metric: metric is not STEP):
            if metric.name.startswith(_PREFIXES):
                makers[metric.kind](metric.name, [self._reader(metric.name)], metric.unit, metric.description)

    def _reader(self, name: str) -> Callable[[Any], list[Observation]]:
        def read(_options: Any) -> list[Observation]:
            if name == STEP.name:
                self._catch_up()
            # The caller's resource need not tell ranks apart.
            rank = {"dl.rank": self.recorder.rank.placement.rank or 0}
            return [
                Observation(one.value, {**one.attributes, **rank})
                for one in self._latest
                if one.metric == name
            ]

        return read
