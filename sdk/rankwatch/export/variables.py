"""What OpenTelemetry's variables ask of the telemetry that rankwatch makes.

A rank makes no provider, which is where opentelemetry-sdk would read them.
"""

import os
import re

from rankwatch.safety import guard

_SAMPLERS = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(-.*)?"
)
_SHORTEST_PERIOD_S = 0.1


def sampling_ratio() -> float:
    """A step is the root of its trace, so a parent-based sampler is the same as the one that it wraps."""
    name = _text("OTEL_TRACES_SAMPLER").removeprefix("parentbased_") or "always_on"
    if name not in _SAMPLERS:
        guard.warn_once(f"OTEL_TRACES_SAMPLER: expected one of {', '.join(_SAMPLERS)}; the default is used")
    ratio = _SAMPLERS.get(name, 1.0)
    ratio = _number("OTEL_TRACES_SAMPLER_ARG", 0, 1) if ratio is None else ratio
    return 1.0 if ratio is None else ratio


def is_sampled(trace_id: bytes, ratio: float) -> bool:
    """As the SDK decides, so that all ranks and the job's own tracer keep the same steps."""
    return int.from_bytes(trace_id[8:], "big") < round(ratio * 2**64)


def launching_span() -> tuple[bytes, bytes] | None:
    """The trace and span ids of the pipeline or workflow that started the job."""
    found = _TRACEPARENT.fullmatch(_text("TRACEPARENT"))
    return (bytes.fromhex(found[1]), bytes.fromhex(found[2])) if found else None


def metrics_period_s() -> float | None:
    milliseconds = _number("OTEL_METRIC_EXPORT_INTERVAL", 1, 2**31)
    return milliseconds and max(milliseconds / 1000, _SHORTEST_PERIOD_S)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _number(name: str, least: int, most: int) -> float | None:
    if not (written := _text(name)):
        return None
    try:
        if least <= float(written) <= most:
            return float(written)
    except ValueError:
        pass
    guard.warn_once(f"{name}: expected a number from {least} to {most}; the default is used")
    return None
