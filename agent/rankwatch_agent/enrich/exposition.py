"""The page at /metrics: the latest point of each series that has passed through the agent."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opentelemetry.proto.metrics.v1 import metrics_pb2
from prometheus_client import Metric as Family
from prometheus_client import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rankwatch.schema.agent import DROPPED
from rankwatch.schema.records import Attribute
from rankwatch_agent.enrich.resources import scalar_attributes
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.otlp.prometheus_names import label_name, metric_name

# Resource attributes that become labels of every series. The others are on `target_info`.
PROMOTED = ("rankwatch.run.id", "rankwatch.run.attempt", "dl.rank", "host.name")
MAX_SERIES = 200_000
# As long as Prometheus keeps a pushed series after its last point.
_LIFETIME_S = 300.0
_IDENTIFYING = ("service.name", "service.namespace", "service.instance.id")

Labels = tuple[tuple[str, str], ...]


class _Header(NamedTuple):
    name: str
    kind: str
    description: str


class Exposition(Collector):
    """Safe to share among threads."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._lock = threading.Lock()
        # (sample name, labels) -> its family, its value, when it came and the labels shown.
        # The stalest is first.
        self._series: dict[tuple[str, Labels], tuple[_Header, float, float, Labels]] = {}
        counters.add(DROPPED, 0, "exposition")

    def take(self, request: Any, now_s: float) -> None:
        samples = [sample for group in request.resource_metrics for sample in _samples(group)]
        with self._lock:
            self._expire(now_s)
            for header, name, labels, value in samples:
                key = name, _target(labels) if name == "target_info" else labels
                self._series.pop(key, None)
                if value is None:
                    continue
                # The agent's own metrics and findings are what tells of the overflow, and of faults.
                if len(self._series) < MAX_SERIES or (
                    name.startswith(("rankwatch_agent_", "rankwatch_findings"))
                    and len(self._series) < 2 * MAX_SERIES
                ):
                    self._series[key] = (header, value, now_s, labels)
                else:
                    self._counters.add(DROPPED, 1, "exposition")

    def render(self, now_s: float) -> bytes:
        with self._lock:
            self._expire(now_s)
        return generate_latest(self)

    def collect(self) -> list[Family]:
        with self._lock:
            series = list(self._series.items())
        families: dict[str, Family] = {}
        for (name, _), (header, value, _, labels) in series:
            if header.name not in families:
                stem = header.name.removesuffix("_total") if header.kind == "counter" else header.name
                families[header.name] = Family(stem, header.description, header.kind)
            families[header.name].add_sample(name, dict(labels), value)
        return list(families.values())

    def _expire(self, now_s: float) -> None:
        stale = itertools.takewhile(lambda item: now_s - item[1][2] > _LIFETIME_S, self._series.items())
        for key, _ in list(stale):
            del self._series[key]


def _target(labels: Labels) -> Labels:
    """An instance's resource can grow, and a second `target_info` for it would break every join."""
    identity = tuple(pair for pair in labels if pair[0] in ("instance", "job"))
    return identity if "instance" in dict(identity) else labels


def _samples(group: Any) -> Iterator[tuple[_Header, str, Labels, float | None]]:
    resource = scalar_attributes(group.resource.attributes)
    name, namespace, instance = (resource.get(key, "") for key in _IDENTIFYING)
    identity = dict(_labels({"job": f"{namespace}/{name}" if namespace else name, "instance": instance}))
    promoted = _labels({key: resource[key] for key in PROMOTED if key in resource})
    if identity and (others := {key: value for key, value in resource.items() if key not in _IDENTIFYING}):
        labels = tuple(sorted({**_labels(others), **identity}.items()))
        yield _Header("target_info", "gauge", "Target metadata"), "target_info", labels, 1.0
    for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
        if header := _header(metric):
            for point in getattr(metric, metric.WhichOneof("data")).data_points:
                own = {**promoted, **_labels(scalar_attributes(point.attributes)), **identity}
                ended = point.flags & metrics_pb2.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK
                for suffix, extra, value in _values(header.kind, point):
                    labels = tuple(sorted({**own, **extra}.items()))
                    yield header, header.name + suffix, labels, None if ended else value


def _header(metric: Any) -> _Header | None:
    """None for what the text format cannot say: deltas and exponential histograms."""
    data = metric.WhichOneof("data")
    if data not in ("gauge", "sum", "histogram", "summary"):
        return None
    if (
        getattr(getattr(metric, data), "aggregation_temporality", 0)
        == metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
    ):
        return None
    kind = "counter" if data == "sum" and metric.sum.is_monotonic else data
    name = metric_name(metric.name, metric.unit, kind)
    return (
        _Header(name, "gauge" if kind == "sum" else kind, metric.description)
        if name not in ("", "total")
        else None
    )


def _values(kind: str, point: Any) -> Iterator[tuple[str, dict[str, str], float]]:
    if kind in ("gauge", "counter"):
        yield "", {}, point.as_int if point.HasField("as_int") else point.as_double
        return
    if kind == "summary":
        yield from (("", {"quantile": _bound(at.quantile)}, at.value) for at in point.quantile_values)
    else:
        counts = itertools.accumulate(point.bucket_counts)
        for bound, count in zip(point.explicit_bounds, counts, strict=False):
            yield "_bucket", {"le": _bound(bound)}, count
        yield "_bucket", {"le": "+Inf"}, point.count
    yield "_sum", {}, point.sum
    yield "_count", {}, point.count


def _bound(value: float) -> str:
    return floatToGoString(value).removesuffix(".0")


def _labels(attributes: Mapping[str, Attribute]) -> dict[str, str]:
    """Keys that become one name have their values joined. Prometheus keeps names with two underscores."""
    values = defaultdict(list)
    for key, value in sorted(attributes.items()):
        name = label_name(key)
        if value != "" and name and not name.startswith("__"):
            values[name].append(str(value).lower() if isinstance(value, bool) else str(value))
    return {name: ";".join(joined) for name, joined in values.items()}
