"""Keeps the fingerprints of saved files that have no checksum, for a later run that loads them."""

import contextlib
import os
from pathlib import Path

import msgspec

from rankwatch_agent.node.saves.location import current_stamp

FORMAT_VERSION = 1
_FOLDER = ".saved-fingerprints"
_MAX_FILES = 2000

Fingerprint = tuple[int, ...]


class Entry(msgspec.Struct):
    version: int
    modified_ns: int
    tensors: dict[str, Fingerprint]


class Ledger:
    """Beside the run folders. An entry goes by inode and size, which a rename keeps."""

    def __init__(self, runs_dir: Path) -> None:
        self._folder = runs_dir / _FOLDER

    def keep(self, path: str, tensors: dict[str, Fingerprint]) -> None:
        stamp = current_stamp(path, "")
        if stamp is None:
            return
        # A full disk costs a later check, and must not cost this one.
        with contextlib.suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            content = msgspec.msgpack.encode(Entry(FORMAT_VERSION, stamp.modified_ns, tensors))
            (self._folder / f"{stamp.inode}-{stamp.size_bytes}").write_bytes(content)
            if len(os.listdir(self._folder)) > _MAX_FILES:
                for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[: _MAX_FILES // 10]:
                    old.unlink()

    def recall(self, path: str) -> Entry | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if stamp := current_stamp(path, ""):
                content = (self._folder / f"{stamp.inode}-{stamp.size_bytes}").read_bytes()
                entry = msgspec.msgpack.decode(content, type=Entry)
                return entry if entry.version == FORMAT_VERSION else None
        return None
