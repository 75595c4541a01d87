"""Records as OTLP messages. The SDK and the agent both use it.

The messages are built directly: it takes a fraction of the time and memory of opentelemetry-sdk's
objects, and brings no providers, fork hooks or exit handlers into the user's process.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from rankwatch.export import variables
from rankwatch.identity.resource import VERSION
from rankwatch.schema import catalogue
from rankwatch.schema.codec import FORMAT_ATTRIBUTE, FORMAT_VERSION, PACKED_EVENT
from rankwatch.schema.findings import FINDING_EVENT, Finding
from rankwatch.schema.records import Attribute, Event, Reading, Source, Span
from rankwatch.schema.steps import ITERATION_ATTRIBUTE, STEP_SPAN, StepRecord, step_span_id, trace_id
from rankwatch.schema.telemetry import UNFINISHED_STEP_SPAN

Attributes = Mapping[str, Attribute]

_SCOPE = InstrumentationScope(name="rankwatch", version=VERSION)
_INTERNAL = trace_pb2.Span.SPAN_KIND_INTERNAL
_SAMPLED = 1
_SEVERITIES = {
    "info": logs_pb2.SEVERITY_NUMBER_INFO,
    "warning": logs_pb2.SEVERITY_NUMBER_WARN,
    "critical": logs_pb2.SEVERITY_NUMBER_FATAL,
}
_metrics = catalogue.metrics()


def any_value(value: Attribute) -> AnyValue:
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return AnyValue(int_value=value)
    if isinstance(value, float) and math.isfinite(value):
        return AnyValue(double_value=value)
    # Backends that store JSON refuse a whole request over one NaN.
    return AnyValue(string_value=str(value))


def key_values(attributes: Mapping[str, Attribute | None]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=any_value(value)) for key, value in attributes.items() if value is not None
    ]


def step_attributes(source: Source, record: StepRecord) -> dict[str, Attribute]:
    attributes = {
        ITERATION_ATTRIBUTE: record.step,
        "dl.rank": source.rank,
        "rankwatch.training": source.training or None,
        "rankwatch.loss": record.loss,
        "rankwatch.learning_rate": record.learning_rate,
        "rankwatch.gradient_norm": record.gradient_norm,
        "rankwatch.skipped": record.skipped or None,
    }
    return {key: value for key, value in attributes.items() if value is not None}


def step_spans(source: Source, record: StepRecord) -> list[trace_pb2.Span]:
    """The step's own span, then one child for each phase."""
    trace = trace_id(source.run, source.attempt, record.step, source.training)
    parent = step_span_id(source.run, source.attempt, record.step, source.rank, source.training)
    whole = trace_pb2.Span(
        trace_id=trace,
        span_id=parent,
        name=STEP_SPAN,
        kind=_INTERNAL,
        flags=_SAMPLED,
        start_time_unix_nano=record.start_ns,
        end_time_unix_nano=record.end_ns,
        attributes=key_values(step_attributes(source, record)),
    )
    # A link, since one trace of all the job's steps would be too large for any backend.
    if launcher := variables.launching_span():
        whole.links.add(trace_id=launcher[0], span_id=launcher[1])
    return [whole] + [
        trace_pb2.Span(
            trace_id=trace,
            span_id=os.urandom(8),
            parent_span_id=parent,
            name=f"train.{phase}",
            kind=_INTERNAL,
            flags=_SAMPLED,
            start_time_unix_nano=record.start_ns + start,
            end_time_unix_nano=record.start_ns + end,
        )
        for phase, start, end in record.phases
    ]


def span(source: Source, record: Span, under_step: bool = False) -> trace_pb2.Span:
    """`under_step`: the rank's span of that step is exported too, and becomes the parent."""
    message = trace_pb2.Span(
        trace_id=os.urandom(16)
        if record.step is None
        else trace_id(source.run, source.attempt, record.step, source.training),
        span_id=os.urandom(8),
        name=record.name,
        kind=_INTERNAL,
        flags=_SAMPLED,
        start_time_unix_nano=record.start_ns,
        end_time_unix_nano=record.end_ns,
        attributes=key_values({**record.attributes, ITERATION_ATTRIBUTE: record.step}),
    )
    if record.step is not None:
        of_step = step_span_id(source.run, source.attempt, record.step, source.rank, source.training)
        if record.name == UNFINISHED_STEP_SPAN:
            message.span_id = of_step
        elif under_step:
            message.parent_span_id = of_step
    if record.error is not None:
        message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
        message.status.message = record.error
    return message


def event_log(source: Source, record: Event) -> logs_pb2.LogRecord:
    return _log(source, record, body=record.name, severity="info", rank=source.rank)


def finding_log(source: Source, finding: Finding, suspects: Attributes | None = None) -> logs_pb2.LogRecord:
    """Tied to its step's trace, and there to the span of the first suspect."""
    attributes: dict[str, Attribute] = {
        "rankwatch.finding.id": finding.id,
        "rankwatch.finding.kind": finding.kind,
        "rankwatch.finding.severity": finding.severity,
        "rankwatch.finding.ranks": ",".join(map(str, finding.ranks)),
        "rankwatch.finding.evidence": json.dumps(finding.to_json()["evidence"], default=str),
        **(suspects or {}),
    }
    if finding.training:
        attributes["rankwatch.training"] = finding.training
    if finding.tensor is not None:
        attributes["rankwatch.finding.tensor"] = finding.tensor
    event = Event(name=FINDING_EVENT, time_ns=finding.time_ns, step=finding.step, attributes=attributes)
    source = replace(source, training=finding.training)
    return _log(source, event, finding.message, finding.severity, next(iter(finding.ranks), None))


def _log(source: Source, event: Event, body: str, severity: str, rank: int | None) -> logs_pb2.LogRecord:
    message = logs_pb2.LogRecord(
        event_name=event.name,
        time_unix_nano=event.time_ns,
        observed_time_unix_nano=event.time_ns,
        severity_number=_SEVERITIES[severity],
        severity_text=severity,
        body=AnyValue(string_value=body),
        # Some backends drop `event_name`.
        attributes=key_values(
            {**event.attributes, "event.name": event.name, ITERATION_ATTRIBUTE: event.step}
        ),
    )
    if event.step is not None:
        message.trace_id = trace_id(source.run, source.attempt, event.step, source.training)
        if rank is not None:
            message.span_id = step_span_id(source.run, source.attempt, event.step, rank, source.training)
    return message


def packed_log(packed_batch: bytes, time_ns: int) -> logs_pb2.LogRecord:
    return logs_pb2.LogRecord(
        event_name=PACKED_EVENT,
        time_unix_nano=time_ns,
        severity_number=logs_pb2.SEVERITY_NUMBER_TRACE,
        body=AnyValue(bytes_value=packed_batch),
        attributes=key_values({FORMAT_ATTRIBUTE: FORMAT_VERSION}),
    )


def to_resource(attributes: Attributes | Resource) -> Resource:
    """Callers that send often convert once, and pass the result to the request builders."""
    return attributes if isinstance(attributes, Resource) else Resource(attributes=key_values(attributes))


def traces_request(
    resource: Attributes | Resource, spans: Iterable[trace_pb2.Span], of_finding: bool = False
) -> ExportTraceServiceRequest:
    """Of the spans that the sampler keeps. A finding keeps its trace unless the sampler keeps none."""
    ratio = variables.sampling_ratio()
    kept = [one for one in spans if (of_finding and ratio) or variables.is_sampled(one.trace_id, ratio)]
    request = ExportTraceServiceRequest()
    if kept:
        request.resource_spans.add(resource=to_resource(resource)).scope_spans.add(scope=_SCOPE, spans=kept)
    return request


def logs_request(
    resource: Attributes | Resource, logs: Iterable[logs_pb2.LogRecord]
) -> ExportLogsServiceRequest:
    request = ExportLogsServiceRequest()
    request.resource_logs.add(resource=to_resource(resource)).scope_logs.add(scope=_SCOPE, log_records=logs)
    return request


def metrics_request(
    resource: Attributes | Resource, readings: Iterable[Reading], start_ns: int
) -> ExportMetricsServiceRequest:
    """Sums are cumulative since `start_ns`. Values that are not finite are left out."""
    by_metric = defaultdict(list)
    for reading in readings:
        if math.isfinite(reading.value):
            by_metric[_metrics[reading.metric]].append(reading)
    request = ExportMetricsServiceRequest()
    if not by_metric:
        return request
    scope = request.resource_metrics.add(resource=to_resource(resource)).scope_metrics.add(scope=_SCOPE)
    for metric, points in by_metric.items():
        message = scope.metrics.add(name=metric.name, unit=metric.unit, description=metric.description)
        is_gauge = metric.kind == "gauge"
        if not is_gauge:
            message.sum.aggregation_temporality = metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
            message.sum.is_monotonic = metric.kind == "counter"
        data_points = message.gauge.data_points if is_gauge else message.sum.data_points
        for point in points:
            data_points.add(
                start_time_unix_nano=0 if is_gauge else min(start_ns, point.time_ns),
                time_unix_nano=point.time_ns,
                as_double=point.value,
                attributes=key_values(point.attributes),
            )
    return request
