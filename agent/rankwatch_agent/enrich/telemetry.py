"""The OTLP that an agent itself makes for one attempt: of findings, tensor tables and watchers' records."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rankwatch.export import otlp
from rankwatch.identity.resource import configured_resource
from rankwatch.schema.agent import ATTEMPT_ENDED, ATTEMPT_STARTED, OMITTED_SERIES, Signal
from rankwatch.schema.findings import FINDINGS, KINDS, Finding
from rankwatch.schema.records import Attribute, Event, RankInfo, Reading, Record, Source, Span
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import Replicas, TensorTable
from rankwatch.settings.agent import TENSOR_SERIES
from rankwatch_agent.detect.job import Job
from rankwatch_agent.enrich.finding_traces import FindingTraces, Spans
from rankwatch_agent.enrich.tensor_metrics import TensorMetrics
from rankwatch_agent.otlp.counters import reading
from rankwatch_agent.store.tables import Tables

METRICS_PERIOD_S = 10.0
# A pushed series vanishes from Prometheus after five minutes without a point.
_UNCHANGED_TENSORS_PERIOD_S = 120.0
_POINTS_PER_REQUEST = 5000
_SERVICE = ("service.name", "service.namespace")


def agent_resource(name: str) -> dict[str, Attribute]:
    """The instance id outlasts the process, so that a replacement continues its series."""
    return {**configured_resource(), "service.instance.id": str(uuid.uuid5(uuid.NAMESPACE_URL, name))}


class Telemetry:
    """`send` takes each request."""

    def __init__(self, source: Source, job: Job, store: Tables, send: Callable[[Signal, Any], None]) -> None:
        self._source = source
        self._job = job
        self._send = send
        self._start_ns = time.time_ns()
        self._own_resource = {
            **agent_resource(f"{source.run}/{source.attempt}/{source.node}"),
            "rankwatch.run.id": source.run,
            "rankwatch.run.attempt": source.attempt,
        }
        self._tensors = TensorMetrics(job, job.settings[TENSOR_SERIES])
        self._traces = FindingTraces(store, source)
        self._watched: dict[int | None, dict[Any, Reading]] = defaultdict(dict)
        self._counts: Mapping[tuple[str, str], int] | None = None
        self._counts_ns = 0
        self._has_started = False
        self._counts_s = self._tensors_s = self._watched_s = -float("inf")

    def observe(self, source: Source, record: Record) -> None:
        """A rank's record. The rank sends the OTLP of its own spans, events and readings."""
        if isinstance(record, TensorTable):
            self._tensors.observe(source.rank, record)
        elif isinstance(record, RankInfo) and not self._has_started:
            self._has_started = True
            self._send_event(ATTEMPT_STARTED, {"dl.world_size": self._job.world_size})
        elif isinstance(record, StepRecord):
            self._send_spans(self._traces.observe(source.rank, record))

    def observe_watched(self, source: Source, record: Record) -> None:
        if isinstance(record, Reading):
            self._watched[source.rank][record.metric, tuple(record.attributes.items())] = record
        elif isinstance(record, Span):
            self._send("traces", otlp.traces_request(self.resource(source.rank), [otlp.span(source, record)]))
        elif isinstance(record, Event):
            self._send(
                "logs", otlp.logs_request(self.resource(source.rank), [otlp.event_log(source, record)])
            )

    def report(self, finding: Finding, own: bool) -> None:
        """Once for each finding, when the agent first hears of it."""
        self._traces.note(finding, own)
        self._tensors.note(finding)
        self._tensors_s = min(self._tensors_s, time.monotonic() - _UNCHANGED_TENSORS_PERIOD_S + 1)
        if own:
            resource = self.resource(finding.ranks[0] if len(finding.ranks) == 1 else None)
            self._send("logs", otlp.logs_request(resource, [otlp.finding_log(self._source, finding)]))

    def send_end(self, findings: list[Finding]) -> None:
        if self._job.ranks:
            steps = max((record.step + 1 for record in self._job.latest.values()), default=0)
            alarms = sum(finding.severity != "info" for finding in findings)
            self._send_event(ATTEMPT_ENDED, {"rankwatch.steps": steps, "rankwatch.alarms": alarms})

    def send_finding_traces(self) -> None:
        self._send_spans(self._traces.take(max(len(self._job.ranks), 1)))

    def send_counts(self, counts: Mapping[tuple[str, str], int], last: bool) -> None:
        """At once when they change. Each kind starts at zero, or its first finding shows no increase."""
        if dict(counts) == self._counts and not last and time.monotonic() - self._counts_s < METRICS_PERIOD_S:
            return
        self._counts, self._counts_s = dict(counts), time.monotonic()
        # Prometheus refuses a whole request over two values of a series in one millisecond.
        self._counts_ns = max(time.time_ns(), self._counts_ns + 1_000_000)
        every: dict[tuple[str, str], int] = {
            (kind, severity): 0 for kind, severities in KINDS.items() for severity in severities
        }
        readings = [reading(FINDINGS, count, *labels) for labels, count in {**every, **counts}.items()]
        readings.append(reading(OMITTED_SERIES, self._tensors.omitted_series))
        for one in readings:
            one.time_ns = self._counts_ns
        self._send_readings(None, readings)

    def send_tensors(self, exports_group: Callable[[Replicas], bool], last: bool) -> None:
        period_s = METRICS_PERIOD_S if self._tensors.has_news else _UNCHANGED_TENSORS_PERIOD_S
        if last or time.monotonic() - self._tensors_s >= period_s:
            self._tensors_s = time.monotonic()
            for rank, readings in self._tensors.readings(time.time_ns(), exports_group).items():
                self._send_readings(rank, readings)

    def send_watched(self, last: bool) -> None:
        if self._watched and (last or time.monotonic() - self._watched_s >= METRICS_PERIOD_S):
            self._watched_s = time.monotonic()
            while self._watched:
                rank, latest = self._watched.popitem()
                self._send_readings(rank, latest.values())

    def _send_readings(self, rank: int | None, readings: Iterable[Reading]) -> None:
        points = list(readings)
        for at in range(0, len(points), _POINTS_PER_REQUEST):
            some = points[at : at + _POINTS_PER_REQUEST]
            self._send("metrics", otlp.metrics_request(self.resource(rank), some, self._start_ns))

    def _send_event(self, name: str, attributes: dict[str, Attribute]) -> None:
        self.observe_watched(self._source, Event(name=name, time_ns=time.time_ns(), attributes=attributes))

    def _send_spans(self, spans: Spans) -> None:
        for rank, some in spans:
            self._send("traces", otlp.traces_request(self.resource(rank), some))

    def resource(self, rank: int | None) -> Mapping[str, Attribute]:
        info = self._job.ranks.get(rank) if rank is not None else None
        if info and info.resource:
            return info.resource
        # A long-lived agent speaks of each job under that job's service name.
        first = next(iter(self._job.ranks.values()), None)
        service = {key: first.resource[key] for key in _SERVICE if key in first.resource} if first else {}
        return {**self._own_resource, **service}
