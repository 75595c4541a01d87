"""The OTLP that an agent itself makes for one attempt: of findings, tensor tables and watchers' records."""

import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rankwatch.export import otlp, variables
from rankwatch.identity.resource import KUBERNETES_NODE
from rankwatch.schema.agent import ATTEMPT_ENDED, ATTEMPT_STARTED, OMITTED_SERIES, Signal
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Attribute, Event, RankInfo, Reading, Record, Source, Span
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import Replicas, TensorTable
from rankwatch.settings.agent import TENSOR_SERIES
from rankwatch_agent.detect.job import Job
from rankwatch_agent.enrich.finding_counts import FindingCounts, suspects_of
from rankwatch_agent.enrich.finding_traces import FindingTraces, Spans
from rankwatch_agent.enrich.resources import agent_resource
from rankwatch_agent.enrich.snapshots import Snapshots
from rankwatch_agent.enrich.tensor_metrics import TensorMetrics
from rankwatch_agent.otlp.counters import reading
from rankwatch_agent.store.tables import Tables

METRICS_PERIOD_S = 10.0
# Where the budget plans the checks, every step brings new tables, and may bring a finding.
_AUTOMATIC_TENSORS_PERIOD_S = 60.0
_AUTOMATIC_TRACES_PERIOD_S = 2.0
# A pushed series vanishes from Prometheus after five minutes without a point.
_UNCHANGED_TENSORS_PERIOD_S = 120.0
_POINTS_PER_REQUEST = 5000
_SERVICE = ("service.name", "service.namespace")


def metrics_period_s(usual_s: float = METRICS_PERIOD_S) -> float:
    return variables.metrics_period_s() or usual_s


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
        self._counts = FindingCounts()
        self.snapshots = Snapshots()
        # On a gateway, the ranks of the other nodes as well.
        self._ranks: Mapping[int | None, RankInfo] = job.ranks
        self._period_s = metrics_period_s()
        self._has_started = self._is_automatic = self._has_new_suspect = False
        self._counts_s = self._tensors_s = self._watched_s = self._traces_s = -float("inf")

    def know_ranks_of(self, whole_job: Job) -> None:
        self._ranks = ChainMap(self._job.ranks, whole_job.ranks)

    def resume(self, own_findings: Iterable[Finding]) -> None:
        """An earlier agent has exported them, and the snapshots that were whole."""
        self.snapshots.settle()
        self.snapshots.unsent.clear()
        for finding in own_findings:
            self._counts.add(finding, suspects_of(finding, self._ranks), is_new=False)

    def observe(self, source: Source, record: Record) -> None:
        """A rank's record. The rank sends the OTLP of its own spans, events and readings."""
        self.snapshots.observe(source, record)
        if isinstance(record, TensorTable):
            self._tensors.observe(source, record)
        elif isinstance(record, StepRecord):
            self._is_automatic = record.automatic
            self._send_spans(self._traces.observe(source, record))
        elif isinstance(record, RankInfo) and not self._has_started:
            self._has_started = True
            self._send_event(ATTEMPT_STARTED, {"dl.world_size": self._job.world_size})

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
        self._has_new_suspect |= finding.tensor is not None
        if own:
            suspects = suspects_of(finding, self._ranks)
            self._counts.add(finding, suspects)
            log = otlp.finding_log(self._source, finding, suspects)
            self._send("logs", otlp.logs_request(self._resource_of(finding), [log]))

    def send_snapshots(self, exporter_of: Callable[[str], str | None], last: bool) -> None:
        """`exporter_of` gives the node that exports the snapshot with a hash, once that is decided."""
        self.snapshots.settle(last)
        for digest in list(filter(exporter_of, self.snapshots.unsent)):
            rank, event = self.snapshots.unsent.pop(digest)
            if exporter_of(digest) == self._source.node:
                log = otlp.event_log(self._source, event)
                self._send("logs", otlp.logs_request(self.resource(rank), [log]))

    def send_end(self, findings: list[Finding]) -> None:
        self.send_finding_traces(last=True)
        if self._job.ranks:
            steps = max((record.step + 1 for record in self._job.latest.values()), default=0)
            alarms = sum(finding.severity != "info" for finding in findings)
            self._send_event(ATTEMPT_ENDED, {"rankwatch.steps": steps, "rankwatch.alarms": alarms})

    def send_finding_traces(self, last: bool = False) -> None:
        """Each search for their steps reads the store, so findings that come in a stream share one."""
        period_s = _AUTOMATIC_TRACES_PERIOD_S if self._is_automatic and not last else 0.0
        if self._traces.is_waiting and time.monotonic() - self._traces_s >= period_s:
            self._traces_s = time.monotonic()
            self._send_spans(self._traces.take(max(len(self._job.ranks), 1)))

    def send_counts(self, last: bool) -> None:
        """At once when they change."""
        if self._counts.has_news or last or time.monotonic() - self._counts_s >= self._period_s:
            self._counts_s = time.monotonic()
            readings = [*self._counts.readings(), reading(OMITTED_SERIES, self._tensors.omitted_series)]
            readings[-1].time_ns = readings[-2].time_ns
            self._send_readings(None, readings)

    def send_tensors(self, exports_group: Callable[[Replicas], bool], last: bool) -> None:
        period_s = metrics_period_s(_AUTOMATIC_TENSORS_PERIOD_S) if self._is_automatic else self._period_s
        if self._has_new_suspect:
            period_s = METRICS_PERIOD_S if self._is_automatic else 0.0
        elif not self._tensors.has_news:
            period_s = max(period_s, _UNCHANGED_TENSORS_PERIOD_S)
        if last or time.monotonic() - self._tensors_s >= period_s:
            self._tensors_s, self._has_new_suspect = time.monotonic(), False
            for rank, readings in self._tensors.readings(time.time_ns(), exports_group).items():
                self._send_readings(rank, readings)

    def send_watched(self, last: bool) -> None:
        if self._watched and (last or time.monotonic() - self._watched_s >= self._period_s):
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
            self._send("traces", otlp.traces_request(self.resource(rank), some, of_finding=True))

    def _resource_of(self, finding: Finding) -> Mapping[str, Attribute]:
        """Never this agent's host in place of the suspect's: a gateway speaks of other nodes."""
        first = self._ranks.get(finding.ranks[0]) if finding.ranks else None
        if first and first.resource and len(finding.ranks) == 1:
            return first.resource
        host = first.host if first else next(iter(finding.hosts), None)
        place: dict[str, Attribute] = {"host.name": host} if host else {}
        if first and KUBERNETES_NODE in first.resource:
            place[KUBERNETES_NODE] = first.resource[KUBERNETES_NODE]
        return {**self.resource(None), **place}

    def resource(self, rank: int | None) -> Mapping[str, Attribute]:
        info = self._ranks.get(rank) if rank is not None else None
        if info and info.resource:
            return info.resource
        # A long-lived agent speaks of each job under that job's service name.
        first = next(iter(self._job.ranks.values() or self._ranks.values()), None)
        service = {key: first.resource[key] for key in _SERVICE if key in first.resource} if first else {}
        return {**self._own_resource, **service}
