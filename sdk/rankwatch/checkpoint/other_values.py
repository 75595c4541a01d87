"""The values in a pickle that are no tensors of the framework: numpy arrays, numbers, text and objects."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwatch.checkpoint.formats import archive, safetensors, starts_as_pickle, torch_save
from rankwatch.checkpoint.formats.pickles import Call, Global
from rankwatch.checkpoint.formats.torch_state import Storage, Storages, is_tensor, state_children
from rankwatch.checkpoint.nested import Children, held_leaves
from rankwatch.checkpoint.report import Damage, PastLimit
from rankwatch.checkpoint.sources import Source
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Extent, Piece, Shape, Tensor, as_shape

_SHOWN_CHARS = 60
_ARRAYS = ("_reconstruct", "_frombuffer", "scalar")


@dataclass(frozen=True)
class Value:
    """Equal for equal values."""

    kind: str
    digest: bytes
    shown: str
    number: float | None = None


Leaf = Tensor | Value


def bytes_of(extent: Extent) -> Tensor:
    return Tensor("uint8", (extent.size_bytes,), [Piece.dense(extent, (extent.size_bytes,))])


def other_values(survey: Survey, file: str) -> dict[str, Leaf]:
    """What cannot be read as values is given as its bytes, so that it is still compared."""
    contents = survey.contents[file]
    found: dict[str, Leaf] = {}
    with survey.open(file) as source:
        if contents.format == "safetensors":
            return {f"(metadata).{key}": _value(text) for key, text in safetensors.metadata(source).items()}
        for prefix, (offset, size_bytes) in (contents.pickles or {"": (0, source.size_bytes)}).items():
            if contents.format == "dcp" and not prefix:
                continue
            try:
                leaves = list(_leaves(_state(source, file, offset, size_bytes)))
            except (Damage, PastLimit):
                leaves = [("(its bytes)", bytes_of(Extent(file, offset, size_bytes, file)))]
            for name, leaf in leaves:
                name = ".".join(filter(None, (prefix, name)))
                found[f"{name}#{len(found)}" if name in found else name] = leaf
    return found


def _state(source: Source, file: str, offset: int, size_bytes: int) -> Any:
    head = source.read(offset, 32)
    if head.startswith(archive.SIGNATURE):
        state = torch_save.read_zip_with_state(source, file, offset, size_bytes)[1]
        if state is not None:
            return state
    elif not offset and starts_as_pickle(head):
        is_legacy = torch_save.LEGACY_MAGIC in head
        states, end = torch_save.read_pickles(source, 5 if is_legacy else 1, Storages())
        if is_legacy or end == size_bytes:
            return states[3 if is_legacy else 0]
    raise PastLimit("it is no pickle that can be read to its end")


def _leaves(root: Any) -> Iterator[tuple[str, Leaf]]:
    for holder, name, value in held_leaves(root, _children):
        if isinstance(value, Storage) and value.extent and value.extent.deflated_bytes is None:
            yield name, bytes_of(value.extent)
        elif isinstance(value, Storage):
            raise PastLimit("it holds a bare storage")
        elif is_tensor(value):
            if value.name == "_rebuild_qtensor":
                yield f"{name}.(scale)", _value(value.arguments[4:5])
                for _, part, inner in held_leaves(value.arguments[4:5], _children):
                    if (
                        is_tensor(inner)
                        and (extent := inner.arguments[0].extent)
                        and not extent.deflated_bytes
                    ):
                        yield f"{name}.(scale).{part}", bytes_of(extent)
        else:
            yield name, _array(value, holder) or _value(value)


def _children(value: Any) -> Children:
    if not isinstance(value, Call):
        return state_children(value)
    if value.name in (*_ARRAYS, "encode"):
        return None
    inner = state_children(value)
    if inner is None or value.name.startswith("_rebuild") or value.name.lower().endswith("dict"):
        return inner
    return [("(class)", value.function), *inner]


def _array(call: Any, holder: str) -> Tensor | None:
    """None for anything but an array of plain numbers."""
    try:
        if call.name == "_reconstruct":
            _, shape, kind, is_fortran, content = call.state
        elif call.name == "_frombuffer":
            content, kind, shape, order = call.arguments
            is_fortran = order == "F"
        elif call.name == "scalar":
            (kind, content), shape, is_fortran = call.arguments, (), False
        else:
            return None
        if isinstance(content, Call):
            content = content.arguments[0].encode("latin1")
        dtype = np.dtype(kind.state[1] + kind.arguments[0])
        if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
            return None
        array = np.frombuffer(content, dtype).reshape(as_shape(shape), order="F" if is_fortran else "C")
    except (AttributeError, TypeError, ValueError, IndexError):
        return None

    def read_box(origin: Shape, shape: Shape) -> np.ndarray:
        box = array[tuple(slice(at, at + size) for at, size in zip(origin, shape, strict=True))]
        return np.ascontiguousarray(box, dtype.newbyteorder("="))

    return Tensor(dtype.name, array.shape, (), decoder=lambda: read_box, holder=holder)


def _value(root: Any) -> Value:
    digest, stack, seen = hashlib.sha256(), [root], dict[int, Any]()
    while stack:
        value = stack.pop()
        if not isinstance(value, Call | dict | list | tuple):
            text = f"{value.size_bytes}" if isinstance(value, Storage) else _text(value)
            digest.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))
        elif id(value) not in seen:
            seen[id(value)] = value
            digest.update(b"(")
            if isinstance(value, Call):
                stack += [value.function, value.arguments, value.state, value.items, value.elements]
            else:
                stack += value.items() if isinstance(value, dict) else value
    if isinstance(root, Call | dict | list | tuple):
        return Value("object", digest.digest(), "an object")
    is_number = type(root) in (int, float) and abs(root) < 1 << 53 and math.isfinite(root)
    return Value(
        type(root).__name__, digest.digest(), _text(root)[:_SHOWN_CHARS], root if is_number else None
    )


def _text(value: Any) -> str:
    if isinstance(value, Global):
        return value.name
    # Python refuses to write a very long integer in decimal.
    return hex(value) if isinstance(value, int) and value.bit_length() > 64 else repr(value)
