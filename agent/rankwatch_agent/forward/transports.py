"""Picks the transport for a destination. Each is imported only when one asks for it."""

import logging
from dataclasses import replace

from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.outcome import Outcome, Transport

_log = logging.getLogger(__name__)


def transport_for(destination: Destination) -> Transport:
    if destination.http_url:
        return _GrpcUnlessHttp(destination, destination.http_url)
    if destination.protocol == "grpc":
        from rankwatch_agent.forward.grpc_transport import GrpcTransport

        return GrpcTransport(destination)
    from rankwatch_agent.forward.http_transport import HttpTransport

    return HttpTransport(destination)


class _GrpcUnlessHttp:
    """`opentelemetry-instrument` sets the protocol to gRPC for any endpoint, and nothing tells its choice
    from the user's. Whichever protocol the endpoint first answers in is kept."""

    def __init__(self, destination: Destination, http_url: str) -> None:
        self._transport = transport_for(replace(destination, http_url=None))
        self._over_http: Destination | None = replace(
            destination, url=http_url, protocol="http/protobuf", http_url=None
        )

    def send(self, body: bytes) -> Outcome:
        outcome = self._transport.send(body)
        if outcome.kind == "taken":
            self._over_http = None
        if not self._over_http:
            return outcome
        from rankwatch_agent.forward.http_transport import HttpTransport

        http = HttpTransport(self._over_http)
        if not http.speaks_otlp():
            return outcome
        _log.warning(
            "%s speaks OTLP/HTTP, so that is used; set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
            self._over_http.name,
        )
        self._transport, self._over_http = http, None
        return http.send(body)
