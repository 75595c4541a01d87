"""Turns nested values into the flat, scrubbed form of a section."""

from collections.abc import Iterator, Mapping
from typing import Any

from rankwatch.safety.scrub import scrub


def section(values: Mapping[Any, Any]) -> dict[str, Any]:
    return dict(flattened(scrub(values)))


def flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A list of plain values stays one value; a list that holds mappings is numbered."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield prefix, value
        return
    for name, item in value.items():
        yield from flattened(item, f"{prefix}.{name}" if prefix else str(name))
