"""Readers of single files. A file's first bytes choose the reader; its name only says what must be there."""

import re

from rankwatch.checkpoint.formats import archive, safetensors, torch_save
from rankwatch.checkpoint.formats.contents import FileContents
from rankwatch.checkpoint.formats.torch_state import Storages
from rankwatch.checkpoint.report import Damage, PastLimit, Problem
from rankwatch.checkpoint.sources import Source

_HEAD_BYTES = 512
_PROMISES_TENSORS = re.compile(
    r"(\.(safetensors|pt|pth|ckpt)|(^|/)(\w*pytorch_model|adapter_model|optimizer)[^/]*\.bin)$", re.IGNORECASE
)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
# HDF5, gzip, zstd, GGUF, numpy and tar are also found under those names.
_OTHER_FORMATS = re.compile(rb"\x89HDF|\x1f\x8b|\x28\xb5\x2f\xfd|GGUF|\x93NUMPY|.{257}ustar", re.DOTALL)
_UNKNOWN = "content of an unknown kind"
_LFS_POINTER = b"version https://git-lfs"


def read_headers(source: Source, file: str) -> FileContents:
    """Damage becomes a fault in the result."""
    head = source.read(0, _HEAD_BYTES)
    contents = FileContents()
    try:
        if head.startswith(archive.SIGNATURE):
            contents.format = torch_save.FORMAT if b"data.pkl" in head else "zip"
            contents = torch_save.read_zip(source, file, 0, source.size_bytes)
        elif torch_save.LEGACY_MAGIC in head[:32]:
            contents.format = torch_save.FORMAT
            contents = torch_save.read_legacy(source, file)
        elif safetensors.looks_like(head):
            contents.format = safetensors.FORMAT
            contents = safetensors.read(source, file)
        elif _PROMISES_TENSORS.search(file) or (file.endswith(".bin") and head.startswith(_LFS_POINTER)):
            _accept_other_format(source, file, head)
            contents.has_unlisted = True
    except Damage as damage:
        contents.faults.append(damage.in_file(file))
    except PastLimit as limit:
        contents.has_unlisted = True
        contents.warnings.append(Problem(file, None, f"its structure is not checked: {limit}"))
    if contents.format == torch_save.FORMAT and file.endswith(".safetensors"):
        contents.warnings.append(
            Problem(file, None, "it is a torch.save file, which safetensors cannot load")
        )
    return contents


def starts_as_tensors(head: bytes) -> bool:
    is_torch = head.startswith(archive.SIGNATURE) and b"data.pkl" in head
    return is_torch or torch_save.LEGACY_MAGIC in head[:32] or safetensors.looks_like(head)


def starts_as_pickle(head: bytes) -> bool:
    return bool(_PICKLE.match(head))


def _accept_other_format(source: Source, file: str, head: bytes) -> None:
    """Raises the damage, for a file that is named as weights and starts like none."""
    if not head:
        raise Damage("incomplete", "the file is empty")
    if len(head) <= 8:
        raise Damage("incomplete", f"truncated: only {len(head)} bytes are there")
    if file.endswith(".safetensors"):
        if head[8:10] == b'{"':
            safetensors.read(source, file)
    elif _PICKLE.match(head):
        # joblib puts raw arrays in the middle of its pickles.
        if b"joblib" not in source.read(0, 1 << 16):
            torch_save.read_pickles(source, 1, Storages())
        return
    elif _OTHER_FORMATS.match(head) or (
        file.endswith(".ckpt") and head.startswith(b"\n") and _kind_of(head) == _UNKNOWN
    ):
        # The latter is a protocol buffer, as MindSpore writes.
        return
    raise Damage("corrupt", f"it holds {_kind_of(head)}, not tensors")


def _kind_of(head: bytes) -> str:
    if head.startswith(_LFS_POINTER):
        return "a Git LFS pointer (run `git lfs pull`)"
    if not head.strip(b"\0"):
        return "zeros at its start"
    if head.lstrip().startswith(b"<"):
        return "an HTML or XML page"
    return "text" if re.fullmatch(rb"[ -~\s]*", head) else _UNKNOWN
