"""Temporary files and folders for our threads in a training process.

Not `tempfile`: it takes a lock, and a data worker that is forked at that moment waits for it for ever.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO


def private_folder(parents: Sequence[str] = ("/tmp", "/dev/shm")) -> Path:
    """Node-local, and closed to other users. Not TMPDIR, which may be shared, long, or differ by rank."""
    for parent in (*parents, os.environ.get("TMPDIR", "/var/tmp")):
        folder = Path(parent, f"rankwatch-{os.getuid()}")
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
                return folder
    raise OSError(f"no private folder can be made in {' or '.join(parents)}")


@contextlib.contextmanager
def scratch_file(folder: Path) -> Iterator[BinaryIO]:
    """Only this user can read it. It is removed at the end, unless it has been already."""
    path = folder / f".scratch-{os.urandom(8).hex()}"
    try:
        with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
    finally:
        path.unlink(missing_ok=True)
