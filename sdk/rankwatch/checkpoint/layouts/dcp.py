"""torch.distributed.checkpoint: `.metadata` places each piece of each tensor in a `.distcp` file."""

import io
import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from rankwatch.checkpoint.formats import archive, torch_save
from rankwatch.checkpoint.formats.contents import FileContents
from rankwatch.checkpoint.formats.pickles import fields_of, read_pickle, unwrapped
from rankwatch.checkpoint.formats.torch_state import dtype_of
from rankwatch.checkpoint.report import Damage, PastLimit, Problem, counted, listed
from rankwatch.checkpoint.sources import Source
from rankwatch.checkpoint.survey import Directory
from rankwatch.checkpoint.tensors import Piece, Shape, Tensor, as_shape, is_size

FORMAT = "dcp"
SHARD_SUFFIX = ".distcp"

_METADATA = ".metadata"
# Saved without collectives, each rank has its own.
_RANK_METADATA = re.compile(r"__\d+\.metadata")


@dataclass
class _Item:
    """A piece of a tensor or, without a shape, any other value."""

    name: str
    file: str
    offset: int
    size_bytes: int
    transformed: bool
    origin: Shape = ()
    shape: Shape | None = None
    piece: Piece | None = None


def recognises(directory: Directory) -> bool:
    return any(
        name.endswith(SHARD_SUFFIX) or name in (_METADATA, f"{_METADATA}.tmp") for name in directory.files
    )


def check(directory: Directory) -> None:
    indexes = (
        [_METADATA]
        if _METADATA in directory.files
        else list(filter(_RANK_METADATA.fullmatch, directory.files))
    )
    if not indexes:
        directory.fault(
            "incomplete",
            _METADATA,
            "missing: it is written last, so the save did not finish",
            may_be_elsewhere=True,
        )
    wholes: dict[str, Tensor] = {}
    by_file = defaultdict(list)
    for index in indexes:
        for item in _read_index(directory, index, wholes):
            by_file[item.file].append(item)
    for name in directory.files:
        if name.endswith(SHARD_SUFFIX) and name not in by_file:
            directory.contents(name).has_unlisted = not by_file
            if by_file:
                _report_unlisted(directory, name, by_rank=indexes != [_METADATA])
    complete = [file for file, items in by_file.items() if _is_complete(directory, file, items)]
    survey = directory.survey
    survey.target.folder.in_parallel(
        lambda file: _read_shard(directory, file, by_file[file], wholes), complete
    )

    pieces = defaultdict(list)
    for item in itertools.chain.from_iterable(by_file.values()):
        if item.piece:
            pieces[item.name].append(item.piece)
    survey.assembled[directory.path] = {
        name: replace(whole, pieces=pieces[name]) for name, whole in wholes.items()
    }


def tensors(directory: Directory) -> dict[str, Tensor]:
    return directory.survey.assembled[directory.path]


def _report_unlisted(directory: Directory, name: str, by_rank: bool) -> None:
    if by_rank and not directory.has(index := name.rpartition("_")[0] + _METADATA):
        directory.fault("incomplete", index, "missing: that rank's save did not finish")
    elif directory.survey.entries[directory.join(name)].size_bytes:
        directory.warn(name, "stray: the metadata does not list it")


def _read_index(directory: Directory, index: str, wholes: dict[str, Tensor]) -> list[_Item]:
    try:
        with directory.survey.open(directory.join(index)) as source:
            if not source.size_bytes:
                raise Damage("incomplete", "the file is empty")
            metadata = fields_of(read_pickle(io.BytesIO(source.read(0, source.size_bytes))))
        try:
            return _items(metadata, wholes, covers_all=index == _METADATA)
        except (ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
            raise Damage("corrupt", "it is not the metadata of a distributed checkpoint") from error
    except Damage as damage:
        directory.survey.faults.append(damage.in_file(directory.join(index)))
    except PastLimit as limit:
        directory.warn(index, f"the shards are not checked: {limit}")
    return []


def _items(metadata: dict[str, Any], wholes: dict[str, Tensor], covers_all: bool) -> list[_Item]:
    stored = {}
    for key, value in metadata["storage_data"].items():
        index, place = fields_of(key), fields_of(value)
        item = _Item(
            index["fqn"],
            place["relative_path"],
            place["offset"],
            place["length"],
            bool(place.get("transform_descriptors")),
        )
        if not (
            isinstance(item.name, str)
            and isinstance(item.file, str)
            and is_size(item.offset)
            and is_size(item.size_bytes)
        ):
            raise TypeError("not a place in a file")
        item.origin = as_shape(unwrapped(index.get("offset") or ()))
        stored[item.name, item.origin] = item

    for name, value in fields_of(metadata["state_dict_metadata"]).items():
        described = fields_of(value)
        if not isinstance(name, str):
            raise TypeError("not a name")
        if "chunks" not in described:
            if (name, ()) not in stored:
                raise Damage("incomplete", "no file is named for it", name)
            continue
        properties = described["properties"].state
        dtype = dtype_of(properties[0] if isinstance(properties, tuple) else properties["dtype"])
        size, holder = as_shape(unwrapped(described["size"])), _holder(metadata, name)
        whole = wholes.setdefault(name, Tensor(dtype, size, (), holder=holder))
        boxes = {
            as_shape(unwrapped(chunk["offsets"])): as_shape(unwrapped(chunk["sizes"]))
            for chunk in sorted(
                map(fields_of, described["chunks"]),
                key=lambda chunk: math.prod(as_shape(unwrapped(chunk["sizes"]))),
            )
        }
        for origin, shape in boxes.items():
            if math.prod(shape) and any(
                at + size > limit for at, size, limit in zip(origin, shape, whole.shape, strict=True)
            ):
                raise Damage("corrupt", "a piece lies outside the tensor", name)
            if (name, origin) in stored:
                stored[name, origin].shape = shape
            elif math.prod(shape):
                raise Damage("incomplete", f"no file is named for its piece at {list(origin)}", name)
        if covers_all and (lacking := whole.count - sum(map(math.prod, boxes.values()))) > 0:
            raise Damage("incomplete", f"no piece holds {lacking:,} of its {whole.count:,} elements", name)
    return list(stored.values())


def _holder(metadata: dict[str, Any], name: str) -> str:
    """The default planner notes the keys that it joined into each name."""
    keys = fields_of(metadata.get("planner_data")).get(name)
    last = keys[-1] if isinstance(keys, tuple) and keys else None
    return name.removesuffix(str(last)).rstrip(".") if isinstance(last, str | int) else ""


def _is_complete(directory: Directory, file: str, items: list[_Item]) -> bool:
    items.sort(key=lambda item: item.offset)
    entry = directory.survey.entries.get(directory.join(file))
    cut = [item for item in items if entry is None or item.offset + item.size_bytes > entry.size_bytes]
    if cut:
        names = list(dict.fromkeys(item.name for item in cut))
        lacking = max(item.offset + item.size_bytes for item in cut) - (entry.size_bytes if entry else 0)
        state = "missing" if entry is None else "truncated" if entry.size_bytes else "the file is empty"
        message = f"{state}: it lacks {counted(lacking, 'byte')} of {listed(names, 'tensor')}"
        directory.fault("incomplete", file, message, names[0], may_be_elsewhere=entry is None)
        return False
    for first, second in itertools.pairwise(items):
        if first.offset + first.size_bytes > second.offset:
            directory.fault("corrupt", file, f"the metadata has it overlap {first.name}", second.name)
            return False
    return True


def _read_shard(directory: Directory, file: str, items: list[_Item], wholes: dict[str, Tensor]) -> None:
    survey, path = directory.survey, directory.join(file)
    if not file.endswith(SHARD_SUFFIX):
        # Written as safetensors, which has been read already.
        return
    contents = survey.contents[path] = FileContents(FORMAT, checksummed=True)
    if not survey.thorough or not survey.selects(path):
        contents.has_unlisted = any(item.shape is not None for item in items)
        return
    if any(item.transformed for item in items):
        contents.has_unlisted, contents.checksummed = True, False
        contents.warnings.append(
            Problem(path, None, "its pieces went through an extension, and are not read")
        )
        return
    with survey.open(path) as source:
        for item in source.prefetched(items, lambda item: [item.offset, item.offset + item.size_bytes - 1]):
            try:
                _read_item(source, path, item, contents, wholes.get(item.name))
            except Damage as damage:
                # All its bytes are there, so they are the wrong ones.
                cause = "its zip directory is damaged" if damage.verdict == "incomplete" else damage
                contents.faults.append(
                    Damage("corrupt", f"piece at byte {item.offset:,}: {cause}", item.name).in_file(path)
                )
            except PastLimit:
                contents.checksummed = False


def _read_item(source: Source, path: str, item: _Item, contents: FileContents, whole: Tensor | None) -> None:
    if whole is None:
        contents.pickles[item.name] = item.offset, item.size_bytes
    if source.read(item.offset, len(archive.SIGNATURE)) != archive.SIGNATURE:
        if item.shape is not None:
            raise Damage("corrupt", "it does not start as a torch.save archive")
        # A planner may write a value's bytes in a way of its own.
        return
    inner = torch_save.read_zip(source, path, item.offset, item.size_bytes)
    for extent in inner.extents:
        extent.label = item.name
    contents.extents += inner.extents
    contents.checksummed &= inner.checksummed
    if item.shape is None or whole is None or not math.prod(item.shape):
        return
    tensor = inner.tensors.get("")
    # Megatron declares leading axes of length 1, which the stored piece may lack.
    if tensor is None or tensor.dtype != whole.dtype or _long_axes(tensor.shape) != _long_axes(item.shape):
        raise Damage("corrupt", f"it is not the {whole.dtype} {list(item.shape)} that the metadata describes")
    stored = tensor.pieces[0]
    strides = (stride for size, stride in zip(stored.shape, stored.strides, strict=True) if size != 1)
    item.piece = Piece(
        stored.extent,
        stored.start,
        item.shape,
        tuple(0 if size == 1 else next(strides) for size in item.shape),
        item.origin,
    )
    contents.tensors[
        item.name if item.name not in contents.tensors else f"{item.name}{list(item.origin)}"
    ] = tensor


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
