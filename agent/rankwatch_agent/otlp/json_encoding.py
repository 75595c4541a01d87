"""OTLP's JSON encoding. It differs from protobuf's own: ids are hex, and enums are numbers."""

import base64
import json
from collections.abc import Callable
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

_ID_KEYS = frozenset(("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"))


def to_json(message: Message) -> bytes:
    """On one line."""
    content = json_format.MessageToDict(message, use_integers_for_enums=True)
    _convert_ids(content, lambda text: base64.b64decode(text).hex())
    return json.dumps(content, separators=(",", ":")).encode()


def from_json(body: bytes, kind: Any) -> Any:
    """A message of class `kind`. Raises DecodeError, as `kind.FromString` does."""
    try:
        content = json.loads(body)
        if not isinstance(content, dict):
            raise ValueError("expected a JSON object")
        _convert_ids(content, lambda text: base64.b64encode(bytes.fromhex(text)).decode())
        return json_format.ParseDict(content, kind(), ignore_unknown_fields=True)
    except RecursionError as error:
        raise DecodeError("nested too deeply") from error
    except (ValueError, TypeError, OverflowError, json_format.ParseError) as error:
        raise DecodeError(str(error)) from error


def _convert_ids(node: Any, convert: Callable[[str], str]) -> None:
    if isinstance(node, list):
        for item in node:
            _convert_ids(item, convert)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in _ID_KEYS and isinstance(value, str):
                node[key] = convert(value)
            elif key != "attributes":
                _convert_ids(value, convert)
