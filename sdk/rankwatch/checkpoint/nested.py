"""Names the values in a nested state, alike for a state in memory and for one read from a file."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MAX_DEPTH = 64
_MAX_NAME_CHARS = 1024
# A pickled module keeps these levels, which its state dict does not show.
MODULE_PARTS = ("_parameters", "_buffers", "_modules")

# (key, value) pairs, or None for a leaf. A key of None adds nothing to the name.
Children = Iterable[tuple[Any, Any]] | None


def plain_children(value: Any) -> Children:
    if isinstance(value, dict):
        return (
            (None if isinstance(key, str) and key in MODULE_PARTS else key, item)
            for key, item in list(value.items())
        )
    return enumerate(value) if isinstance(value, list | tuple) else None


def named_leaves(
    root: Any, children: Callable[[Any], Children] = plain_children
) -> Iterator[tuple[str, Any]]:
    """Names such as "model.blocks.0.weight". A container that appears twice is entered once."""
    return ((name, value) for _, name, value in held_leaves(root, children))


def held_leaves(root: Any, children: Callable[[Any], Children]) -> Iterator[tuple[str, str, Any]]:
    """Each leaf with the name of its container, and its own."""
    # Holds the containers too, so that no id is used again.
    entered: dict[int, Any] = {}
    stack: list[tuple[str, str, Iterator[tuple[Any, Any]]]] = [("", "", iter([(None, root)]))]
    while stack:
        outer, prefix, pairs = stack[-1]
        for key, value in pairs:
            holder, name = (outer, prefix) if key is None else (prefix, _joined(prefix, key))
            if id(value) in entered:
                continue
            inner = children(value)
            if inner is None:
                yield holder, name, value
            elif len(stack) < _MAX_DEPTH:
                entered[id(value)] = value
                stack.append((holder, name, iter(inner)))
                break
        else:
            stack.pop()


def _joined(prefix: str, key: Any) -> str:
    is_plain = isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)
    part = str(key)[:_MAX_NAME_CHARS] if is_plain else "?"
    return (f"{prefix}.{part}" if prefix else part)[:_MAX_NAME_CHARS]
