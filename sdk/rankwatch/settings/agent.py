"""The settings of the agent."""

from typing import Any, NamedTuple

from rankwatch.schema.link import host_and_port
from rankwatch.settings.setting import Setting, positive_integer, positive_number

STORE_MB = Setting(
    "store_mb", positive_number, 1024.0, "Size cap, in MiB, of what one agent keeps for one attempt of a run."
)
DRAIN_SECONDS = Setting(
    "drain_seconds",
    positive_number,
    30.0,
    "How long an agent that is about to exit keeps trying a backend. `rankwatch flush` delivers the rest.",
)
TENSOR_SERIES = Setting(
    "tensor_series",
    positive_integer,
    10_000,
    "Most per-tensor metric series for a whole job, besides those of tensors with findings.",
)


def _destinations(value: Any) -> tuple[dict[str, Any], ...]:
    """The agent checks each entry when it starts."""
    entries = value.split(",") if isinstance(value, str) else value
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
        raise ValueError("expected URLs separated by commas, or a list of URLs and tables")
    named = (entry for entry in entries if isinstance(entry, dict) or entry.strip())
    return tuple({"endpoint": entry} if isinstance(entry, str) else entry for entry in named)


DESTINATIONS: Setting[tuple[dict[str, Any], ...]] = Setting(
    "destinations",
    _destinations,
    (),
    "OTLP backends besides `OTEL_EXPORTER_OTLP_ENDPOINT`: URLs, or in the file tables with their options.",
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return host_and_port(self.host, self.port)


def _address(value: Any) -> Address:
    host, colon, port = str(value).strip().removeprefix("http://").rstrip("/").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:4318")
    # As in other servers, ":4318" is every interface. A bare port stays on this host.
    return Address(host.strip("[]") or ("0.0.0.0" if colon else "127.0.0.1"), int(port))


HTTP: Setting[Address | None] = Setting(
    "http", _address, None, "HOST:PORT on which a job's own agent takes OTLP/HTTP and serves `/metrics`."
)
GRPC: Setting[Address | None] = Setting(
    "grpc", _address, None, "HOST:PORT on which a job's own agent takes OTLP/gRPC."
)
