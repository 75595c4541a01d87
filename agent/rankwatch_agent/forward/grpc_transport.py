"""Sends OTLP over gRPC. It is imported only for a destination that asks for it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from rankwatch.schema.link import host_and_port, is_loopback
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.outcome import MAX_REPLY_BYTES, USER_AGENT, Outcome, taken
from rankwatch_agent.otlp.signals import SHAPES

_RETRIED = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
# How gRPC's own libraries word it. Any other RESOURCE_EXHAUSTED is a quota, and is final.
_OVER_THE_SIZE_LIMIT = re.compile("larger than max|exceeds maximum size")


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._channel: grpc.Channel | None = None

    def send(self, body: bytes) -> Outcome:
        destination, shape = self._destination, SHAPES[self._destination.signal]
        try:
            self._channel = self._channel or self._connect()
            export = self._channel.unary_unary(
                f"/{shape.service}/Export", response_deserializer=shape.response.FromString
            )
            response = export(
                body, timeout=destination.timeout_s, metadata=tuple(destination.headers.items())
            )
        except OSError as error:
            return Outcome("retry", str(error))
        except grpc.RpcError as error:
            # A new channel reads renewed certificates, and adds no back-off of its own to ours.
            if self._channel and error.code() == grpc.StatusCode.UNAVAILABLE:
                self._channel.close()
                self._channel = None
            return replace(_failure(error), code=error.code().value[0])
        return taken(destination.signal, response)

    def _connect(self) -> grpc.Channel:
        destination = self._destination
        parts = urlsplit(destination.url)
        host = parts.hostname or ""
        port = parts.port or (443 if parts.scheme == "https" else 80)
        target = destination.grpc_target or host_and_port(host, port)
        options = [
            ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
            ("grpc.enable_http_proxy", int(not is_loopback(host))),
            ("grpc.primary_user_agent", destination.headers.get("user-agent", USER_AGENT)),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        compression = grpc.Compression.Gzip if destination.gzip else None
        compression = grpc.Compression.Deflate if destination.deflate else compression
        if parts.scheme == "http" or (parts.scheme == "unix" and not destination.certificate):
            return grpc.insecure_channel(target, options, compression)
        key = destination.client_key or destination.client_certificate
        files = (destination.certificate, key, destination.client_certificate)
        credentials = grpc.ssl_channel_credentials(
            *(Path(file).read_bytes() if file else None for file in files)
        )
        return grpc.secure_channel(target, credentials, options, compression)


def _failure(error: Any) -> Outcome:
    code = error.code().name
    detail = f"gRPC {code} {error.details() or ''}"
    delay_s = _retry_delay_s(error)
    if code in _RETRIED or (code == "RESOURCE_EXHAUSTED" and delay_s is not None):
        return Outcome("retry", detail, retry_after_s=delay_s)
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return Outcome("denied", detail)
    if code == "RESOURCE_EXHAUSTED" and _OVER_THE_SIZE_LIMIT.search(detail):
        return Outcome("too_large", detail)
    return Outcome("invalid" if code == "INVALID_ARGUMENT" else "refused", detail)


def _retry_delay_s(error: Any) -> float | None:
    retry = RetryInfo()
    try:
        status = Status.FromString(dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b""))
        found = any(detail.Unpack(retry) for detail in status.details)
    except DecodeError:
        return None
    return retry.retry_delay.ToNanoseconds() / 1e9 if found else None
