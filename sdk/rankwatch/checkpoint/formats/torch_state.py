"""Finds the tensors in the pickle of a `torch.save`."""

import itertools
from dataclasses import dataclass
from typing import Any

from rankwatch.checkpoint.formats.contents import FileContents
from rankwatch.checkpoint.formats.pickles import Call, Global, fields_of, unwrapped
from rankwatch.checkpoint.nested import Children, held_leaves, plain_children
from rankwatch.checkpoint.report import Damage
from rankwatch.checkpoint.tensors import Extent, Piece, Tensor, as_shape, is_size, numpy_dtype

_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "QInt32Storage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "QInt8Storage": "int8",
    "BoolStorage": "bool",
}
# torch's dtypes that numpy has under another name or not at all, with a type of the same width.
_STAND_INS = {"complex32": "uint32", "bits16": "uint16", "qint32": "int32", "qint8": "int8"}
_KNOWN_DTYPES = {
    *_STORAGE_DTYPES.values(),
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
# Tensors whose bytes are in the pickle itself.
_INLINE = ("_reconstruct", "_frombuffer", "_load_from_bytes")
_MAX_SCALARS = 4096
_SCALAR_DEPTH = 3


@dataclass(eq=False)
class Storage:
    dtype: str
    size_bytes: int
    extent: Extent | None = None


class Storages(dict[str, Storage]):
    """Those that a pickle refers to, by key."""

    def refer(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":
            return persistent_id[1]
        _, kind, key, _, count = persistent_id[:5]
        if not isinstance(key, str) or not is_size(count):
            raise TypeError("not a storage")
        dtype = _STORAGE_DTYPES.get(kind.name, "uint8")
        return self.setdefault(key, Storage(dtype, count * numpy_dtype(dtype).itemsize))


def dtype_of(value: Any) -> str:
    """A type that numpy lacks is read as its bytes."""
    name = value.name if isinstance(value, Global) else ""
    return name if name in _KNOWN_DTYPES else _STAND_INS.get(name, "uint8")


def describe_state(root: Any, contents: FileContents) -> None:
    """Fills in tensors, scalars and keys. The storages must have their extents."""
    contents.keys = frozenset(
        key for key in itertools.islice(fields_of(root), _MAX_SCALARS) if isinstance(key, str)
    )
    parameters: set[int] = set()

    def children(value: Any) -> Children:
        is_parameter = isinstance(value, Call) and value.name.startswith("_rebuild_parameter")
        if is_parameter and isinstance(value.arguments, tuple) and value.arguments[1:2] == (True,):
            parameters.add(id(value.arguments[0]))
        return state_children(value)

    for holder, name, value in held_leaves(root, children):
        if is_tensor(value):
            _add_tensor(contents, holder, name, value, id(value) in parameters)
        elif isinstance(value, Call | Storage):
            contents.has_unlisted = True
        elif isinstance(value, str | int | float | None) and name.count(".") < _SCALAR_DEPTH:
            is_small = (
                len(value) < 256
                if isinstance(value, str)
                else not isinstance(value, int) or value.bit_length() < 64
            )
            if is_small and (len(contents.scalars) < _MAX_SCALARS or (name in contents.keys)):
                contents.scalars[name] = value


def is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and value.name in _VIEWS


def state_children(value: Any) -> Children:
    if not isinstance(value, Call):
        return plain_children(value)
    if value.name in _VIEWS or value.name in _INLINE:
        return None
    arguments = value.arguments if isinstance(value.arguments, tuple) else ()
    if value.name.startswith("_rebuild_parameter"):
        return [(None, argument) for argument in arguments[:1]]
    if value.name == "_rebuild_from_type_v2" and len(arguments) == 4:
        local = fields_of(_attributes(arguments[3])).get("_local_tensor")
        return (
            [(None, local)]
            if local
            else [(None, Call(arguments[0], arguments[2])), (None, _attributes(arguments[3]))]
        )
    if value.name == "OrderedDict" and len(arguments) == 1 and isinstance(arguments[0], list):
        # As Python 2 pickled it.
        return (tuple(pair) for pair in arguments[0] if isinstance(pair, list | tuple) and len(pair) == 2)
    # The attributes of a mapping are a state dict's `_metadata`, or repeat its items.
    return [
        (None, part) for part in (value.items or _attributes(value.state), value.elements, arguments) if part
    ]


def _attributes(state: Any) -> Any:
    """An object with slots pickles its state as (dict, slots)."""
    is_pair = (
        isinstance(state, tuple) and len(state) == 2 and all(isinstance(part, dict | None) for part in state)
    )
    return (state[1] or state[0]) if is_pair else state


def _add_tensor(contents: FileContents, holder: str, name: str, call: Call, is_parameter: bool) -> None:
    try:
        storage, start, shape, strides = call.arguments[:4]
        dtype = dtype_of(call.arguments[6]) if call.name.endswith("v3") else storage.dtype
        shape, strides = as_shape(unwrapped(shape)), as_shape(unwrapped(strides))
        piece = Piece(storage.extent, start, shape, strides, (0,) * len(shape))
        span = piece.span
        fits = is_size(start) and (
            not span or (start + span) * numpy_dtype(dtype).itemsize <= storage.size_bytes
        )
    except (ValueError, TypeError, AttributeError, IndexError, KeyError) as error:
        raise Damage("corrupt", "its description in the pickle is malformed", name) from error
    if not fits:
        raise Damage(
            "corrupt", f"its shape {list(shape)} reaches past its {storage.size_bytes:,} stored bytes", name
        )
    if piece.extent.dtype is None:
        piece.extent.dtype, piece.extent.label = dtype, name
    if name in contents.tensors:
        name = f"{name}#{len(contents.tensors)}"
    contents.tensors[name] = Tensor(dtype, shape, [piece], holder=holder, is_parameter=is_parameter)
