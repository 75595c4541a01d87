"""What differs among OTLP's three signals, and the operations on requests that are the same for all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from rankwatch.schema.agent import Signal

PROTOBUF = "application/x-protobuf"
JSON = "application/json"


@dataclass(frozen=True)
class Shape:
    request: Any
    response: Any
    service: str
    # The repeated fields that lead from a request down to its items.
    levels: tuple[str, str, str]
    rejected_field: str


SHAPES: dict[Signal, Shape] = {
    "traces": Shape(
        traces.ExportTraceServiceRequest,
        traces.ExportTraceServiceResponse,
        "opentelemetry.proto.collector.trace.v1.TraceService",
        ("resource_spans", "scope_spans", "spans"),
        "rejected_spans",
    ),
    "metrics": Shape(
        metrics.ExportMetricsServiceRequest,
        metrics.ExportMetricsServiceResponse,
        "opentelemetry.proto.collector.metrics.v1.MetricsService",
        ("resource_metrics", "scope_metrics", "metrics"),
        "rejected_data_points",
    ),
    "logs": Shape(
        logs.ExportLogsServiceRequest,
        logs.ExportLogsServiceResponse,
        "opentelemetry.proto.collector.logs.v1.LogsService",
        ("resource_logs", "scope_logs", "log_records"),
        "rejected_log_records",
    ),
}


def resource_groups(signal: Signal, request: Any) -> Any:
    """The request's ResourceSpans, ResourceMetrics or ResourceLogs."""
    return getattr(request, SHAPES[signal].levels[0])


def count_items(signal: Signal, request: Any) -> int:
    """Spans, data points or log records."""
    _, scopes, items = SHAPES[signal].levels
    lists = (
        getattr(scope, items)
        for group in resource_groups(signal, request)
        for scope in getattr(group, scopes)
    )
    if signal == "metrics":
        return sum(len(_data_points(metric)) for found in lists for metric in found)
    return sum(map(len, lists))


def halves(signal: Signal, body: bytes) -> list[bytes]:
    """Two requests that share the items of one, in order; or none, when it holds a single item."""
    parts = []
    for keep_front in (True, False):
        request = SHAPES[signal].request.FromString(body)
        branches = next((found for found in _lists_downwards(signal, request) if len(found) > 1), None)
        if branches is None:
            return []
        middle = len(branches) // 2
        del branches[slice(middle, None) if keep_front else slice(middle)]
        parts.append(request.SerializeToString())
    return parts


def _lists_downwards(signal: Signal, message: Any) -> Iterator[Any]:
    for level in SHAPES[signal].levels:
        branches = getattr(message, level)
        if not branches:
            return
        yield branches
        message = branches[0]
    if signal == "metrics":
        yield _data_points(message)


def _data_points(metric: Any) -> Any:
    kind = metric.WhichOneof("data")
    return getattr(metric, kind).data_points if kind else ()
