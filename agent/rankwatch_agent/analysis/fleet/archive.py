"""Beside the run folders: the summaries of pruned runs, and when nodes were repaired."""

import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from rankwatch_agent.analysis.fleet.summary import FORMAT_VERSION, RunSummary
from rankwatch_agent.errors import CommandError

_FOLDER = ".fleet"
_RUN, _REPAIR = ".json", ".repaired"


class _Versioned(msgspec.Struct):
    format: int


class Archive:
    def __init__(self, parent: Path) -> None:
        self._folder = parent / _FOLDER

    def summaries(self) -> list[Path]:
        return sorted(self._folder.glob(f"[!.]*{_RUN}"))

    def keep(self, summary: RunSummary, like: Path) -> None:
        """Whoever could read the file `like` can read the summary."""
        content = msgspec.json.encode(msgspec.structs.replace(summary, path=None))
        # Schedulers use a job's name again.
        name = f"{summary.name[:100]}.{hashlib.blake2b(content, digest_size=6).hexdigest()}{_RUN}"
        found = like.stat()
        self._write(name, content, found.st_mode & 0o666, (found.st_uid, found.st_gid))

    def note_repair(self, host: str) -> int:
        now_ns = time.time_ns()
        self._write(f"{quote(host, safe='')}{_REPAIR}", str(now_ns).encode(), 0o644, (-1, -1))
        return now_ns

    def repairs(self) -> dict[str, int]:
        """Host -> when. A note that cannot be read clears nobody."""
        found = {}
        for path in self._folder.glob(f"*{_REPAIR}"):
            with contextlib.suppress(OSError, ValueError):
                found[unquote(path.stem)] = int(path.read_bytes())
        return found

    def _write(self, name: str, content: bytes, mode: int, owner: tuple[int, int]) -> None:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir()
            # All who keep runs here must be able to add theirs.
            shutil.copymode(self._folder.parent, self._folder)
        draft = self._folder / f".{os.urandom(8).hex()}"
        try:
            with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
                file.flush()
                with contextlib.suppress(PermissionError):
                    os.fchown(file.fileno(), *owner)
                    os.fchmod(file.fileno(), mode)
                # The run is deleted next.
                os.fsync(file.fileno())
            draft.replace(self._folder / name)
        finally:
            draft.unlink(missing_ok=True)


def read_summary(path: Path) -> RunSummary:
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=_Versioned).format) > FORMAT_VERSION:
            raise CommandError(f"{path} has format {version}; this rankwatch reads up to {FORMAT_VERSION}")
        return msgspec.json.decode(content, type=RunSummary)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CommandError(f"{path} is not the summary of a run: {error}") from error
