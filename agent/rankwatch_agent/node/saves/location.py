"""Follows a checkpoint that was renamed, and tells it from a later one at the same path."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from rankwatch.schema.checkpoints import FileStamp

_MAX_LOOKED_AT = 5000


def is_remote(path: str) -> bool:
    return "://" in path


def current_stamp(path: str, name: str) -> FileStamp | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(os.path.join(path, name) if name else path)
        return FileStamp(name, status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def locate(path: str, stamp: FileStamp) -> str | None:
    """Where it is now, untouched; None if it is gone or has been written to."""
    now = current_stamp(path, stamp.name)
    if now == stamp:
        return path
    for candidate in itertools.islice(_nearby(path), _MAX_LOOKED_AT):
        if not os.path.islink(candidate) and current_stamp(candidate, stamp.name) == stamp:
            return candidate
    # A copy that kept its times, or another machine's view of the same file.
    return (
        path if now and (now.size_bytes, now.modified_ns) == (stamp.size_bytes, stamp.modified_ns) else None
    )


def _nearby(path: str) -> Iterator[str]:
    """Under another name, in a renamed folder, one folder up, or one folder down."""
    folder, name = os.path.split(path)
    yield from _inside(folder)
    for sibling in _inside(os.path.dirname(folder)):
        yield os.path.join(sibling, name)
        yield sibling
    for child in _inside(folder):
        yield from _inside(child)


def _inside(folder: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
        return [entry.path for entry in itertools.islice(entries, _MAX_LOOKED_AT)]
    return []
