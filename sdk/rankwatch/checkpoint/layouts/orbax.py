"""Orbax: a folder for each item, whose arrays are zarr in tensorstore's own database or in plain files."""

import functools
import importlib.util
import math
import os
from collections.abc import Callable
from typing import Any

import google_crc32c
import msgspec
import numpy as np

from rankwatch.checkpoint.report import CheckpointError, Damage, PastLimit
from rankwatch.checkpoint.sources import MAX_HEADER_BYTES
from rankwatch.checkpoint.storage import RemoteFolder
from rankwatch.checkpoint.survey import Directory
from rankwatch.checkpoint.tensors import Shape, Tensor

FORMAT = "orbax"

_TEMPORARY = ".orbax-checkpoint-tmp"
_STEP_METADATA, _TREE_METADATA, _MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
_MANIFEST_MAGIC = b"\x0c\xdb\x3a\x2a"
# tensorstore decodes a whole chunk to give any part of it.
_MAX_CHUNK_BYTES = 1 << 30
_NEEDS_TENSORSTORE = 'Orbax arrays are read on a local path, with the orbax extra: pip install ".[orbax]"'


class _Key(msgspec.Struct):
    key: str | int


class _Value(msgspec.Struct):
    value_type: str = ""
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Leaf] = {}
    use_ocdbt: bool | None = None
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


def recognises(directory: Directory) -> bool:
    is_temporary = any(_TEMPORARY in name for name in (directory.name, *directory.folders))
    return is_temporary or any(
        name in directory.files for name in (_STEP_METADATA, _TREE_METADATA, _MANIFEST)
    )


def check(directory: Directory) -> None:
    if _TEMPORARY in directory.name:
        directory.fault(
            "incomplete", None, "it still has Orbax's temporary suffix, so the save did not finish"
        )
        return
    if _STEP_METADATA in directory.files and (step := directory.read_json(_STEP_METADATA, dict[str, Any])):
        items = step.get("item_handlers")
        for item in items if isinstance(items, dict) else ():
            if item not in directory.folders:
                directory.fault("incomplete", item, f"missing: {_STEP_METADATA} lists this item")
    faults = len(directory.survey.faults)
    if _MANIFEST in directory.files:
        _check_manifest(directory)
    tree = directory.read_json(_TREE_METADATA, _Tree) if _TREE_METADATA in directory.files else None
    if tree is None or len(directory.survey.faults) > faults:
        return
    if tree.use_ocdbt and _MANIFEST not in directory.files:
        directory.fault("incomplete", _MANIFEST, "missing: without it no array can be found")
    elif not _can_decode(directory):
        directory.warn(None, f"the arrays are not read. {_NEEDS_TENSORSTORE}")
    elif directory.survey.thorough and directory.survey.selects(directory.join(_TREE_METADATA)):
        directory.survey.assembled[directory.path] = _arrays(directory, tree)


def tensors(directory: Directory) -> dict[str, Tensor]:
    if not _can_decode(directory):
        raise CheckpointError(_NEEDS_TENSORSTORE)
    items = directory.survey.assembled
    return {
        f"{item}.{name}" if len(items) > 1 else name: tensor
        for item in items
        for name, tensor in items[item].items()
    }


def _can_decode(directory: Directory) -> bool:
    return not isinstance(directory.survey.target.folder, RemoteFolder) and bool(
        importlib.util.find_spec("tensorstore")
    )


def _check_manifest(directory: Directory) -> None:
    """A magic number, the file's length, and at the end a CRC-32C of all before it."""
    with directory.survey.open(directory.join(_MANIFEST)) as source:
        content = source.read(0, MAX_HEADER_BYTES)
    if _MANIFEST_MAGIC.startswith(content[:4]) and len(content) < max(
        int.from_bytes(content[4:12], "little"), 16
    ):
        directory.fault("incomplete", _MANIFEST, f"truncated: only {len(content):,} bytes are there")
    elif google_crc32c.value(content[:-4]) != int.from_bytes(content[-4:], "little"):
        directory.fault("corrupt", _MANIFEST, "it does not match its CRC-32C")


def _arrays(directory: Directory, tree: _Tree) -> dict[str, Tensor]:
    root = {
        "driver": "file",
        "path": os.path.abspath(directory.survey.target.folder.join(directory.path)) + "/",
    }
    arrays = {}
    for leaf in tree.tree_metadata.values():
        if leaf.value_metadata.skip_deserialize or leaf.value_metadata.value_type not in (
            "jax.Array",
            "np.ndarray",
            "scalar",
        ):
            continue
        name = ".".join(str(part.key) for part in leaf.key_metadata)
        spec = {
            "driver": "zarr3" if tree.use_zarr3 else "zarr",
            "kvstore": {"driver": "ocdbt", "base": root} if _MANIFEST in directory.files else root,
            "path": name,
            "recheck_cached_data": False,
            # An older Orbax leaves out the chunks that are all zeros.
            "fill_missing_data_reads": not tree.store_array_data_equal_to_fill_value,
        }
        try:
            array = _open(spec, name)
            arrays[name] = Tensor(
                array.dtype.numpy_dtype.name,
                array.shape,
                (),
                decoder=functools.partial(_decoder, spec, name),
                holder=name.rpartition(".")[0],
            )
        except Damage as damage:
            directory.fault(damage.verdict, None, str(damage), name)
    return arrays


def _open(spec: dict[str, Any], name: str, cache_bytes: int = 0) -> Any:
    import tensorstore

    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    return _awaited(lambda: tensorstore.open(spec, read=True, context=context), name)


def _decoder(spec: dict[str, Any], name: str) -> Callable[[Shape, Shape], np.ndarray]:
    array = _open(spec, name, 2 * _MAX_CHUNK_BYTES)
    if (
        math.prod(array.chunk_layout.read_chunk.shape or ()) * array.dtype.numpy_dtype.itemsize
        > _MAX_CHUNK_BYTES
    ):
        raise PastLimit(f"its chunks are larger than {_MAX_CHUNK_BYTES >> 30} GB")

    def read_box(origin: Shape, shape: Shape) -> np.ndarray:
        return _awaited(
            array[tuple(slice(at, at + size) for at, size in zip(origin, shape, strict=True))].read, name
        )

    return read_box


def _awaited(start: Callable[[], Any], name: str) -> Any:
    try:
        return start().result()
    except (ValueError, IndexError) as error:
        # The status code comes first, and tensorstore's source locations follow in brackets.
        cause = str(error).partition(" [")[0]
        if cause.startswith(("NOT_FOUND", "OUT_OF_RANGE")):
            raise Damage("incomplete", f"its data is missing or truncated ({cause[-200:]})", name) from error
        raise Damage("corrupt", f"it does not decode ({cause[-200:]})", name) from error
