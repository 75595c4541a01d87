"""Lets a group read a run. Files that are made later follow their folder: see `file_mode`."""

import contextlib
import logging
import os
import stat
from pathlib import Path

from rankwatch.schema.agent import PRESENCE_SUFFIX, SHARED_FILE_MODE, SHARED_FOLDER_MODE
from rankwatch.settings.sharing import GROUP
from rankwatch_agent.store.tables import STORE_SUFFIX

# Anything else in the folder, such as a kept batch, may be the user's data.
_SHARED_SUFFIXES = (STORE_SUFFIX, f"{STORE_SUFFIX}-journal", PRESENCE_SUFFIX, ".cursors")

_log = logging.getLogger(__name__)


def share_folder(folder: Path, group: int) -> None:
    """A run that cannot be shared stays private, and is still judged."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
        if (found.st_gid, stat.S_IMODE(found.st_mode)) == (group, SHARED_FOLDER_MODE):
            return
        os.chown(folder, -1, group)
        folder.chmod(SHARED_FOLDER_MODE)
        for path in folder.iterdir():
            if path.suffix in _SHARED_SUFFIXES and not path.is_symlink():
                with contextlib.suppress(FileNotFoundError):
                    share_file(path, group)
    except OSError as error:
        _log.warning("%s: %s is not shared with group %d (%s)", GROUP.variable, folder, group, error.strerror)


def share_file(path: Path, group: int) -> None:
    os.chown(path, -1, group)
    path.chmod(SHARED_FILE_MODE)
