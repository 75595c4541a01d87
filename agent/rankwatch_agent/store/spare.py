"""Where an agent writes while its run folder takes nothing: on its node, or failing that in memory."""

import contextlib
import hashlib
import os
from pathlib import Path

from rankwatch.safety.scratch import private_folder
from rankwatch_agent.store.cap import SizeCap
from rankwatch_agent.store.presence import PresenceWriter
from rankwatch_agent.store.writer import Store, StoreUnwritable, Write

_CAP_BYTES = 32 << 20


def spare_path(store_path: Path) -> Path:
    """Commands on the same node look there too."""
    folder = store_path.parent.resolve()
    key = hashlib.blake2b(os.fsencode(folder), digest_size=8).hexdigest()
    return private_folder() / "spare" / key / folder.name / store_path.name


def has_spare(store_path: Path) -> bool:
    with contextlib.suppress(OSError):
        return spare_path(store_path).stat().st_size > 0
    return False


def remove_spare(store_path: Path) -> None:
    with contextlib.suppress(OSError):
        path = spare_path(store_path)
        for suffix in (".sqlite", ".sqlite-journal", ".state"):
            path.with_suffix(suffix).unlink(missing_ok=True)
        path.parent.rmdir()
        path.parent.parent.rmdir()


class Spare:
    """It starts with what an earlier agent of the same store has left in it."""

    def __init__(self, store_path: Path) -> None:
        path = store_path
        with contextlib.suppress(OSError):
            path = spare_path(store_path)
        self.store = Store(path.parent, path.stem, or_in_memory=True)
        self.presence = PresenceWriter(path)
        self._cap = SizeCap(self.store, _CAP_BYTES)

    def keep(self, write: Write) -> int:
        """Returns how many records and items had to go to make room."""
        try:
            return self._keep(write)
        except StoreUnwritable:
            self.store.move_to_memory()
            return self._keep(Write() if write.is_stored else write)

    def _keep(self, write: Write) -> int:
        self.store.commit(write)
        return self._cap.enforce({}).total()
