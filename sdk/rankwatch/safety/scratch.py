"""Temporary files for our threads in a training process.

Not `tempfile`: it takes a lock, and a data worker that is forked at that moment waits for it for ever.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def scratch_file(folder: Path) -> Iterator[BinaryIO]:
    """Only this user can read it. It is removed at the end, unless it has been already."""
    path = folder / f".scratch-{os.urandom(8).hex()}"
    try:
        with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
    finally:
        path.unlink(missing_ok=True)
