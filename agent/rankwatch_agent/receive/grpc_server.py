"""OTLP over gRPC. Only a long-lived agent imports this."""

import asyncio
from functools import partial
from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from rankwatch.schema.agent import Signal
from rankwatch_agent.otlp.refusal import MAX_REQUEST_BYTES, RETRY_AFTER_S, Refusal, check_token
from rankwatch_agent.otlp.signals import SHAPES
from rankwatch_agent.receive.intake import Intake

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPTIONS = [
    # gRPC applies it after decompression too.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Otherwise a second agent shares the port in silence.
    ("grpc.so_reuseport", 0),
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
    return grpc.aio.server(handlers=handlers, options=_OPTIONS)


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
