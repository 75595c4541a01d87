"""safetensors: the length of a JSON header, the header, and then the tensors with no gap between them."""

import math

import msgspec

from rankwatch.checkpoint.formats.contents import FileContents
from rankwatch.checkpoint.formats.torch_save import truncation
from rankwatch.checkpoint.report import Damage, Problem, counted
from rankwatch.checkpoint.sources import Source
from rankwatch.checkpoint.tensors import Extent, Piece, Tensor, as_shape, is_size, numpy_dtype

FORMAT = "safetensors"
_LENGTH_BYTES = 8
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# Packed below a byte, and read as bytes.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class _Declared(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def looks_like(head: bytes) -> bool:
    text = head[_LENGTH_BYTES:].lstrip()
    return text[:1] == b"{" and text[1:].lstrip()[:1] in (b'"', b"}", b"") and b"\0" in head[:_LENGTH_BYTES]


def read(source: Source, file: str) -> FileContents:
    header_bytes = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise Damage(
            "corrupt", f"its header claims {header_bytes:,} bytes, which is more than the format allows"
        )
    data_start = _LENGTH_BYTES + header_bytes
    if data_start > source.size_bytes:
        missing = counted(data_start - source.size_bytes, "byte")
        raise Damage("incomplete", f"truncated: {missing} missing from its header, and all tensors after it")
    try:
        header = msgspec.json.decode(source.read(_LENGTH_BYTES, header_bytes), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damage("corrupt", f"its header is not valid: {error}") from error
    header.pop("__metadata__", None)

    contents = FileContents(FORMAT)
    for name, raw in header.items():
        tensor = contents.tensors[name] = _tensor(file, name, raw, data_start, contents)
        contents.extents.append(tensor.pieces[0].extent)
    end, previous = data_start, "the header"
    for extent in sorted(contents.extents, key=lambda extent: (extent.offset, extent.end)):
        if extent.offset != end:
            relation = "overlaps" if extent.offset < end else "leaves a gap after"
            raise Damage("corrupt", f"its data {relation} {previous}", extent.label)
        end, previous = extent.end, extent.label
    if end > source.size_bytes:
        raise truncation(contents.extents, source.size_bytes)
    if end < source.size_bytes:
        raise Damage("corrupt", f"{counted(source.size_bytes - end, 'trailing byte')} after the last tensor")
    return contents


def metadata(source: Source) -> dict[str, object]:
    """Of a file that has been read. `format` only names the library that wrote it."""
    header_bytes = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    found = msgspec.json.decode(source.read(_LENGTH_BYTES, header_bytes)).get("__metadata__")
    return {key: text for key, text in found.items() if key != "format"} if isinstance(found, dict) else {}


def _tensor(file: str, name: str, raw: msgspec.Raw, data_start: int, contents: FileContents) -> Tensor:
    try:
        declared = msgspec.json.decode(raw, type=_Declared)
        shape = as_shape(declared.shape)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Damage("corrupt", f"its entry in the header is not valid: {error}", name) from error
    begin, end = declared.data_offsets
    dtype = _DTYPES.get(declared.dtype)
    bits = 8 * numpy_dtype(dtype).itemsize if dtype else _PACKED_BITS.get(declared.dtype)
    if (
        not is_size(begin)
        or not is_size(end)
        or end < begin
        or (bits and math.prod(shape) * bits != 8 * (end - begin))
    ):
        described = f"{declared.dtype[:20]} {list(shape)}"
        raise Damage("corrupt", f"its offsets do not fit {described}", name)
    if bits is None:
        contents.warnings.append(
            Problem(file, name, f"its type {declared.dtype[:20]} is unknown, and is read as bytes")
        )
    if dtype is None:
        dtype, shape = "uint8", (end - begin,)
    extent = Extent(file, data_start + begin, end - begin, name, dtype=dtype)
    return Tensor(dtype, shape, [Piece.dense(extent, shape)])
