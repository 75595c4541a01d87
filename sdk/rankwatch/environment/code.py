"""Which code runs: the git commit, what differs from it, and the installed packages."""

import contextlib
import hashlib
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rankwatch.environment.values import section
from rankwatch.safety.scratch import private_folder, scratch_file

_GIT_TIMEOUT_S = 20
_MAX_CHANGED_FILES = 50
_MAX_HASHED_BYTES = 1 << 20
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")


def packages(import_path: Iterable[str]) -> dict[str, Any]:
    """From the folders' names: importlib.metadata parses each package's description, holding the GIL."""
    found: dict[str, str] = {}
    for folder in import_path:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_INSTALLED.fullmatch, sorted(os.listdir(folder or ".")))):
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return section(dict(sorted(found.items())))


def text_digest(content: bytes) -> str:
    """The same for a checkout with other line ends."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def git_state(folder: Path) -> dict[str, Any]:
    """Empty outside a repository. Files that git does not track are left out."""
    status = _git(
        folder, "status", "--porcelain=v2", "--branch", "--no-renames", "--untracked-files=no", "-z"
    )
    if not status:
        return {}
    lines = status.split("\0")
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    changed = [line.split(" ", 8)[-1] for line in lines if line.startswith("1 ")]
    root = Path(_git(folder, "rev-parse", "--show-toplevel")) if changed else folder
    return section(
        {
            "commit": headers.get("branch.oid"),
            "branch": headers.get("branch.head"),
            "remote": _git(folder, "config", "--get", "remote.origin.url") or None,
            "uncommitted": {name: _file_digest(root / name) for name in changed[:_MAX_CHANGED_FILES]},
            "more uncommitted files": len(changed[_MAX_CHANGED_FILES:]) or None,
        }
    )


def _git(folder: Path, *arguments: str) -> str:
    # Without these options git would rewrite the index, and might start a daemon.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    quiet = subprocess.DEVNULL
    try:
        # Not a pipe: a data worker that is forked meanwhile would hold it open.
        with scratch_file(private_folder()) as output:
            os.unlink(output.name)
            subprocess.run(
                command, stdin=quiet, stdout=output, stderr=quiet, timeout=_GIT_TIMEOUT_S, check=True
            )
            output.seek(0)
            return os.fsdecode(output.read()).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return text_digest(file.read(_MAX_HASHED_BYTES))
    except OSError:
        return "changed" if path.exists() else "deleted"
