"""OTLP over gRPC. Only a long-lived agent imports this."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from rankwatch.schema.agent import Signal
from rankwatch_agent.otlp.refusal import MAX_REQUEST_BYTES, RETRY_AFTER_S, Refusal, check_token
from rankwatch_agent.otlp.signals import SHAPES
from rankwatch_agent.receive.connections import file_limit
from rankwatch_agent.receive.intake import Intake
from rankwatch_agent.receive.tls import ServerTls

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPTIONS = [
    # gRPC applies it after decompression too.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second agent shares the port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 300_000),
]


def build_server(pipeline: Intake, token: str | None) -> grpc.aio.Server:
    """The caller adds the port and starts it."""
    handlers = [
        grpc.method_handlers_generic_handler(
            shape.service,
            {"Export": grpc.unary_unary_rpc_method_handler(partial(_export, pipeline, token, signal))},
        )
        for signal, shape in SHAPES.items()
    ]
    # The other files are for the HTTP port and the stores.
    options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", file_limit() // 4)]
    return grpc.aio.server(handlers=handlers, options=options)


def add_port(server: grpc.aio.Server, address: str, tls: ServerTls | None) -> int:
    if not tls:
        return server.add_insecure_port(address)
    pair = Path(tls.key).read_bytes(), Path(tls.certificate).read_bytes()
    authority = Path(tls.client_ca).read_bytes() if tls.client_ca else None
    return server.add_secure_port(address, grpc.ssl_server_credentials([pair], authority, bool(authority)))


async def _export(pipeline: Intake, token: str | None, signal: Signal, body: bytes, context: Any) -> bytes:
    try:
        check_token(dict(context.invocation_metadata()).get("authorization", ""), token)
        with pipeline.allowance() as hold:
            hold(len(body))
            await asyncio.wrap_future(pipeline.export(signal, body))
    except Refusal as refusal:
        pipeline.count_refusal(refusal)
        await context.abort(_CODES[refusal.grpc_code], str(refusal), _trailers(refusal))
    return b""


def _trailers(refusal: Refusal) -> tuple[tuple[str, bytes], ...]:
    if not refusal.retryable:
        return ()
    retry = RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER_S))
    status = Status(code=refusal.grpc_code, message=str(refusal))
    status.details.add().Pack(retry)
    # The first is the standard; OpenTelemetry's Python exporter reads only the second.
    return (
        ("grpc-status-details-bin", status.SerializeToString()),
        ("google.rpc.retryinfo-bin", retry.SerializeToString()),
    )
