"""Tells our files in a run folder from anyone else's."""

import contextlib
import os
import re
from pathlib import Path

from rankwatch.schema.causes import BATCHES_FOLDER
from rankwatch_agent.forward.claims import CLAIM_PREFIX
from rankwatch_agent.store.spare import spare_path
from rankwatch_agent.store.tables import STORE_SUFFIX

_STORE = re.compile(rf".+\.[0-9]+{re.escape(STORE_SUFFIX)}")
# After NODE.ATTEMPT.
_BESIDE_A_STORE = ("sqlite", "sqlite-journal", "cursors", "state", "errors.txt")
_OF_THE_RUN = re.compile(rf"\.attempt-[0-9]+|\.scratch-[0-9a-f]{{16}}|{re.escape(CLAIM_PREFIX)}[0-9a-f-]+")
# What `replace_file` leaves when its process is killed.
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}")
_REPORT = "report.html"
_KEPT_BATCH = re.compile(r"attempt[0-9]+-training[0-9]+-step[0-9]+-rank[0-9]+\.safetensors")

# (name, bytes, time of the last write) of each store and journal.
Stamp = list[tuple[str, int, int]]


def stores_in(folder: Path) -> list[Path]:
    """By name alone. Unlike a glob, it raises when the folder is closed to this user."""
    return [folder / name for name in sorted(os.listdir(folder)) if _STORE.fullmatch(name)]


def spare_folder(folder: Path) -> Path | None:
    """Where agents on this node kept what the run folder could not take."""
    with contextlib.suppress(OSError):
        if (found := spare_path(folder / "store").parent).is_dir():
            return found
    return None


def stamp(folder: Path) -> Stamp:
    return [
        (name, (found := (place / name).stat()).st_size, found.st_mtime_ns)
        for place in filter(None, (folder, spare_folder(folder)))
        for name in sorted(os.listdir(place))
        if _STORE.fullmatch(name.removesuffix("-journal"))
    ]


def our_files(folder: Path, stores: list[Path]) -> list[Path]:
    """Of a folder whose `stores` are known to be ours. A link is never ours."""
    known = {f"{store.stem}.{suffix}" for store in stores for suffix in _BESIDE_A_STORE}

    def is_ours(path: Path) -> bool:
        name = draft[1] if (draft := _DRAFT.fullmatch(path.name)) else path.name
        return name in known or bool(_OF_THE_RUN.fullmatch(path.name)) or _is_our_report(path)

    found = [path for path in folder.iterdir() if is_ours(path)]
    if (batches := folder / BATCHES_FOLDER).is_dir() and not batches.is_symlink():
        found += [path for path in batches.iterdir() if _KEPT_BATCH.fullmatch(path.name)]
    if spare := spare_folder(folder):
        found += spare.iterdir()
    return sorted(path for path in found if path.is_file() and not path.is_symlink())


def _is_our_report(path: Path) -> bool:
    if path.name != _REPORT or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<b>rankwatch</b>" in file.read(1 << 16)
