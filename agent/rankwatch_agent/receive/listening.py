"""The TCP ports of an agent: which are safe to open, and opening them."""

import contextlib
import socket
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from rankwatch.schema.link import is_loopback
from rankwatch.settings.agent import GRPC, HTTP, Address
from rankwatch.settings.core import TOKEN
from rankwatch.settings.load import Settings
from rankwatch_agent.errors import CommandError
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.receive.intake import Intake
from rankwatch_agent.receive.tls import server_tls


async def listen(
    pipeline: Intake,
    settings: Settings,
    destinations: Sequence[Destination],
    servers: contextlib.AsyncExitStack,
) -> list[str]:
    """Opens the ports that the settings name, for as long as `servers` lasts, and describes them."""
    grpc, http, token = settings[GRPC], settings[HTTP], settings[TOKEN]
    tls = server_tls(settings) if grpc or http else None
    for address in filter(None, (grpc, http)):
        _check(address, bool(token or (tls and tls.client_ca)), destinations)
    how = "" if not tls else " with mutual TLS" if tls.client_ca else " with TLS"
    ports = []
    # gRPC first: once /healthz answers, both ports are open.
    if grpc:
        from rankwatch_agent.receive.grpc_server import add_port, build_server

        # gRPC logs a page about a port that is taken, and its error does not say why.
        _bind(grpc).close()
        server = build_server(pipeline, token)
        ports.append(f"OTLP/gRPC on {Address(grpc.host, add_port(server, str(grpc), tls))}{how}")
        await server.start()
        servers.push_async_callback(server.stop, grace=1.0)
    if http:
        from rankwatch_agent.receive.http_server import serving

        listener = _bind(http)
        await servers.enter_async_context(serving(pipeline, token, listener, tls=tls))
        ports.append(f"OTLP/HTTP on {Address(http.host, listener.getsockname()[1])}{how}")
    return ports


def _check(address: Address, is_guarded: bool, destinations: Iterable[Destination]) -> None:
    if not is_loopback(address.host) and not is_guarded:
        raise CommandError(f"other hosts can reach {address}: set RANKWATCH_TOKEN, or listen on 127.0.0.1")
    for target in (urlsplit(destination.url) for destination in destinations):
        if target.port == address.port and _is_same_host(target.hostname or "", address.host):
            raise CommandError(
                f"the agent would forward to itself at {address}: change the port or the endpoint"
            )


def _is_same_host(target: str, listening: str) -> bool:
    if listening in ("0.0.0.0", "::"):
        return is_loopback(target) or target in (listening, socket.gethostname())
    return target.replace("localhost", "127.0.0.1") == listening.replace("localhost", "127.0.0.1")


def _bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        raise CommandError(f"cannot listen on {address}: {str(error.strerror).partition(' (')[0]}") from error
