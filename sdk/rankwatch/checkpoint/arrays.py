"""The numpy arrays in a pickle or an .npz file, which no header lists."""

import io
import math
import tokenize
from collections.abc import Iterator

import numpy as np

from rankwatch.checkpoint.formats import starts_as_pickle
from rankwatch.checkpoint.formats.contents import OPAQUE
from rankwatch.checkpoint.other_values import other_values
from rankwatch.checkpoint.reading import inflate
from rankwatch.checkpoint.sources import Source
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Extent, Piece, Tensor, as_shape, dense_strides, is_floating

_PICKLE_ENDINGS = (".pkl", ".pickle", ".p", ".pdparams", ".pdopt")
_HEADER_BYTES = 4096
# A pickle that names numpy no sooner is not read to its end.
_FIRST_LOOK_BYTES = 1 << 20


def floating_arrays(survey: Survey, file: str) -> Iterator[tuple[str, Tensor]]:
    contents = survey.contents[file]
    if contents.format == "zip":
        with survey.open(file) as source:
            for extent in contents.extents:
                if extent.label.endswith(".npy") and (tensor := _record(source, extent)):
                    yield extent.label.removesuffix(".npy"), tensor
        return
    if contents.format == OPAQUE:
        # Opening each of a folder's chunk files again would be slow on S3.
        if not (contents.has_unlisted or file == survey.target.file or file.endswith(_PICKLE_ENDINGS)):
            return
        with survey.open(file) as source:
            if not starts_as_pickle(source.read(0, 2)) or b"numpy" not in source.read(0, _FIRST_LOOK_BYTES):
                return
    elif contents.format != "torch" or not contents.has_unlisted:
        return
    for name, leaf in other_values(survey, file).items():
        if isinstance(leaf, Tensor) and is_floating(leaf.dtype):
            yield name, leaf


def _record(source: Source, extent: Extent) -> Tensor | None:
    if extent.deflated_bytes is None:
        head = io.BytesIO(source.read(extent.offset, min(extent.size_bytes, _HEADER_BYTES)))
    else:
        head = io.BytesIO(next(inflate(source, extent), b"")[:_HEADER_BYTES])
    try:
        np.lib.format.read_magic(head)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(head)
        shape = as_shape(shape)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        return None
    if dtype.kind != "f" or not dtype.isnative or dtype.itemsize > 8:
        return None
    if head.tell() % dtype.itemsize or head.tell() + math.prod(shape) * dtype.itemsize > extent.size_bytes:
        return None
    strides = dense_strides(shape[::-1])[::-1] if is_fortran else dense_strides(shape)
    piece = Piece(extent, head.tell() // dtype.itemsize, shape, strides, (0,) * len(shape))
    return Tensor(dtype.name, shape, [piece])
