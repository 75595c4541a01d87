"""Decodes a request, and takes the ranks' packed batches out of it."""

from typing import Any

from google.protobuf.message import DecodeError

from rankwatch.schema.agent import Signal
from rankwatch.schema.codec import FORMAT_ATTRIBUTE, FORMAT_VERSION, PACKED_EVENT, UndecodableBatch, unpack
from rankwatch.schema.records import Batch
from rankwatch_agent.otlp.refusal import Refusal
from rankwatch_agent.otlp.signals import SHAPES

_PACKED_MARK = PACKED_EVENT.encode()


def decode(signal: Signal, body: bytes) -> tuple[Any, list[tuple[Batch, bytes]]]:
    """The ordinary part of the request; and each batch that it held, with its packed form."""
    try:
        request = SHAPES[signal].request.FromString(body)
    except DecodeError as error:
        raise Refusal("undecodable", f"not OTLP protobuf: {error}") from error
    batches = []
    if signal == "logs" and _PACKED_MARK in body:
        for group in request.resource_logs:
            for scope in group.scope_logs:
                batches += _take_batches(scope)
    return request, batches


def _take_batches(scope: Any) -> list[tuple[Batch, bytes]]:
    logs = scope.log_records
    batches = [_unpack(log) for log in logs if log.event_name == PACKED_EVENT]
    logs.sort(key=lambda log: log.event_name == PACKED_EVENT)
    del logs[len(logs) - len(batches) :]
    return batches


def _unpack(log: Any) -> tuple[Batch, bytes]:
    version = next((pair.value.int_value for pair in log.attributes if pair.key == FORMAT_ATTRIBUTE), 0)
    if version > FORMAT_VERSION:
        raise Refusal(
            "undecodable", f"record format {version} is newer than this agent's {FORMAT_VERSION}: upgrade it"
        )
    packed = log.body.bytes_value
    try:
        return unpack(packed), packed
    except UndecodableBatch as error:
        raise Refusal("undecodable", f"not a batch of records: {error}") from error
