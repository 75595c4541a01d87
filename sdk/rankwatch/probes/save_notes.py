"""Recognises a saved file by its content, wherever it has been moved or copied to, at a bounded cost."""

import contextlib
import itertools
import os
from pathlib import Path

import msgspec
import xxhash

from rankwatch.schema.history import SaveNote

_FOLDER = ".save-notes"
# Both ends hold the formats' tables, and torch's has a checksum of every tensor.
_END_BYTES = 1 << 16
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 12
_FILES_READ, _FILES_LISTED = 4, 1000
_MAX_KEYS = 4000
# Every save of a frozen model has the same key. Only the latest notes under it are kept.
_MAX_NOTES_BYTES = 1 << 19


def content_keys(path: str) -> list[str]:
    """One for a file, and one for each of a folder's largest files. A URL stands for its own content."""
    if "://" in path:
        return [xxhash.xxh3_128_hexdigest(os.fsencode(path))]
    found = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in sorted(names))
    sizes = {}
    for file in [path] if os.path.isfile(path) else itertools.islice(found, _FILES_LISTED):
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(file) and not os.path.basename(file).startswith("._"):
                sizes[file] = os.path.getsize(file)
    keys = []
    for file in sorted(sizes, key=lambda file: -sizes[file])[:_FILES_READ]:
        with contextlib.suppress(OSError):
            keys += [_key(file, sizes[file])] if sizes[file] else []
    return keys


def _key(path: str, size_bytes: int) -> str:
    parts = [(0, _END_BYTES), (max(size_bytes - _END_BYTES, 0), _END_BYTES)]
    if size_bytes > 2 * _END_BYTES:
        parts += [(size_bytes * at // _SAMPLES, _SAMPLE_BYTES) for at in range(1, _SAMPLES)]
    digest = xxhash.xxh3_128(b"%d" % size_bytes)
    with open(path, "rb", buffering=0) as file:
        for offset, length in parts:
            digest.update(os.pread(file.fileno(), length, offset))
    return digest.hexdigest()


class SaveNotes:
    """Beside the run folders: a file for each content key, with a line for each save that had it."""

    def __init__(self, runs_dir: Path) -> None:
        self._folder = runs_dir / _FOLDER

    def keep(self, keys: list[str], note: SaveNote) -> None:
        line = b"\n" + msgspec.json.encode(note)
        # A full disk costs a later resume its count, and must not cost the job anything.
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for key in keys:
                with open(self._folder / key, "ab") as file:
                    if file.tell() > _MAX_NOTES_BYTES:
                        file.truncate(0)
                    file.write(line)
            if len(os.listdir(self._folder)) > _MAX_KEYS:
                for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[: _MAX_KEYS // 10]:
                    old.unlink()

    def find(self, path: str) -> SaveNote | None:
        """None also where saves of different steps fit equally well."""
        known = [notes for key in content_keys(path) if (notes := self._read(key))]
        fitting = [note for note in next(iter(known), []) if all(note in notes for notes in known)]
        if "://" in path:
            return fitting[-1] if fitting else None
        if len({note.save.step for note in fitting}) > 1:
            name = os.path.basename(path)
            fitting = [note for note in fitting if note.save.path == path][-1:] or [
                note for note in fitting if os.path.basename(note.save.path) == name
            ]
        return fitting[-1] if len({note.save.step for note in fitting}) == 1 else None

    def _read(self, key: str) -> list[SaveNote]:
        notes = []
        with contextlib.suppress(OSError), open(self._folder / key, "rb") as file:
            for line in file.read(2 * _MAX_NOTES_BYTES).splitlines():
                with contextlib.suppress(msgspec.DecodeError):
                    notes.append(msgspec.json.decode(line, type=SaveNote))
        return notes
