"""Finds out whether anyone is still writing a checkpoint."""

import contextlib
import os
import time
from collections.abc import Iterator

from rankwatch.checkpoint.names import LOGS, NOTES
from rankwatch.checkpoint.report import CheckpointError, Fault, Problem
from rankwatch.checkpoint.sources import remote_errors
from rankwatch.checkpoint.storage import RemoteFolder, Target

# An object store cannot tell whether an uploader is alive, only whether more parts arrive.
_UPLOAD_WATCH_S = 2.0


def unfinished_writes(target: Target) -> list[Fault]:
    if isinstance(target.folder, RemoteFolder):
        return _unfinished_uploads(target.folder, target.file)
    return [
        Fault("in_progress", Problem(name, None, f"process {pid} has it open for writing"))
        for name, pid in dict(_open_for_writing(target)).items()
        # A shell may have sent the job's output to any text file.
        if name == target.file
        or not (LOGS.search(name) or NOTES.search(name) or name.endswith((".txt", ".csv", ".jsonl")))
    ]


def _open_for_writing(target: Target) -> Iterator[tuple[str, str]]:
    """Sees this machine only. psutil's `open_files` would stat every file that any process holds."""
    path = os.path.realpath(target.path)
    for pid in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{number}"
                with contextlib.suppress(OSError):
                    opened = os.readlink(link)
                    is_inside = opened == path or opened.startswith(path + os.sep)
                    # The link's own mode shows how the file was opened.
                    if is_inside and not opened.endswith(" (deleted)") and os.lstat(link).st_mode & 0o200:
                        yield target.file or opened[len(path) + 1 :], pid


def _unfinished_uploads(folder: RemoteFolder, file: str | None) -> list[Fault]:
    """An object appears only once its upload is complete."""
    if not hasattr(folder.file_system, "call_s3") or file is not None:
        return []
    try:
        before = _uploaded_parts(folder)
        if before:
            time.sleep(_UPLOAD_WATCH_S)
        after = _uploaded_parts(folder) if before else {}
    except (CheckpointError, FileNotFoundError):
        # Listing uploads takes a permission of its own, which a reader need not have.
        return []
    faults = {}
    for upload in sorted(before.keys() | after.keys()):
        name = upload[0]
        if before.get(upload) != after.get(upload):
            faults[name] = Fault("in_progress", Problem(name, None, "it is being uploaded"))
        elif folder.entry(name) is None:
            message = f"its upload never finished, and no part has arrived for {_UPLOAD_WATCH_S:g} s"
            faults.setdefault(name, Fault("incomplete", Problem(name or folder.name, None, message)))
    return list(faults.values())


def _uploaded_parts(folder: RemoteFolder) -> dict[tuple[str, str], int]:
    """By file and upload id. The folder's own path counts too, for a single file that is not there yet."""
    client = folder.file_system
    bucket, prefix, _ = client.split_path(folder.path)
    parts = {}
    with remote_errors(folder.path):
        for upload in client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get(
            "Uploads", ()
        ):
            key, upload_id = upload["Key"], upload["UploadId"]
            if key == prefix or not prefix or key.startswith(prefix + "/"):
                listed = client.call_s3("list_parts", Bucket=bucket, Key=key, UploadId=upload_id)
                parts[key[len(prefix) :].lstrip("/"), upload_id] = len(listed.get("Parts", ()))
    return parts
