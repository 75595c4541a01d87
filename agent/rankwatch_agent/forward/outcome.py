"""What became of one request to a backend, whatever the protocol."""

import platform
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rankwatch.identity.resource import VERSION
from rankwatch.schema.agent import Signal
from rankwatch_agent.otlp.signals import SHAPES

MAX_REPLY_BYTES = 4 << 20
USER_AGENT = f"rankwatch/{VERSION} (OTLP exporter) Python/{platform.python_version()}"


@dataclass(frozen=True)
class Outcome:
    # denied: the credentials or the address need a person. invalid: a part of the request may still be taken.
    kind: Literal["taken", "retry", "denied", "invalid", "too_large", "refused"]
    detail: str = ""
    rejected_items: int = 0
    retry_after_s: float | None = None
    # Of a failure: the HTTP status, or gRPC's, which is below 100.
    code: int = 0

    def __str__(self) -> str:
        """The detail is a stranger's text, on its way to a terminal."""
        return "".join(char if char.isprintable() else " " for char in self.detail[:300]).strip()


class Transport(Protocol):
    def send(self, body: bytes) -> Outcome: ...


def taken(signal: Signal, response: Any) -> Outcome:
    partial = response.partial_success
    return Outcome("taken", partial.error_message, max(0, getattr(partial, SHAPES[signal].rejected_field)))
