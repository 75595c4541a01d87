"""Turns names and attributes from the user's code into bounded, scrubbed values."""

import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any

from rankwatch.safety.scrub import scrub, scrub_text
from rankwatch.schema.records import Attribute

_MAX_NAME_CHARS = 256
_MAX_VALUE_CHARS = 4096
_MAX_ATTRIBUTES = 128


def plain_name(name: Any) -> str:
    return _scrubbed_name(str(name))


@functools.lru_cache(maxsize=1024)
def _scrubbed_name(name: str) -> str:
    return packable(scrub_text(name)[:_MAX_NAME_CHARS])


def attributes_from(values: Mapping[str, Any]) -> dict[str, Attribute]:
    first = {key: _without_tensor(value) for key, value in itertools.islice(values.items(), _MAX_ATTRIBUTES)}
    return {plain_name(key): _attribute(value) for key, value in scrub(first).items() if value is not None}


def _without_tensor(value: Any) -> Any:
    """Printing a tensor on an accelerator would wait for the device."""
    on_accelerator = getattr(getattr(value, "device", None), "type", "cpu") != "cpu"
    return f"<tensor of shape {tuple(value.shape)}>" if on_accelerator and hasattr(value, "shape") else value


def _attribute(value: Any) -> Attribute:
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return packable((value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE_CHARS])


def packable(text: str) -> str:
    """File names can hold lone surrogates, which UTF-8 cannot carry."""
    return text.encode(errors="replace").decode()
