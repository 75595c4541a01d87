"""Holds a checkpoint's files against what a manifest says of them."""

from collections.abc import Mapping
from dataclasses import replace

from rankwatch.checkpoint.manifest import Expected
from rankwatch.checkpoint.names import LOGS, NOTES
from rankwatch.checkpoint.report import Fault, Problem, counted, some
from rankwatch.checkpoint.scan import Scans, Wanted, scan
from rankwatch.checkpoint.survey import Survey


def check_sizes(survey: Survey, manifest: Mapping[str, Expected]) -> set[str]:
    """Returns the files that are missing or of another size."""
    resized = set()
    reported = {fault.problem.file for fault in survey.faults}
    for name, expected in manifest.items():
        entry, size_bytes = survey.entries.get(name), expected.sealed.size_bytes
        if entry and entry.size_bytes == size_bytes:
            continue
        resized.add(name)
        gap = counted(abs(size_bytes - (entry.size_bytes if entry else 0)), "byte")
        if entry is None:
            fault = Fault(
                "incomplete", Problem(name, None, "missing: the manifest lists it"), may_be_elsewhere=True
            )
        elif entry.size_bytes < size_bytes:
            fault = Fault(
                "incomplete",
                Problem(
                    name,
                    None,
                    f"truncated: {gap} fewer than the manifest lists",
                ),
            )
        else:
            fault = Fault(
                "corrupt",
                Problem(
                    name,
                    None,
                    f"{gap} more than the manifest lists",
                ),
            )
        if _is_a_note(survey, name):
            _warn_of_note(survey, name, "changed" if entry else "been removed")
        elif name not in reported:
            survey.faults.append(replace(fault, by_manifest=True))
    if manifest and (
        extra := [name for name in survey.entries if name not in manifest and not LOGS.search(name)]
    ):
        survey.warnings.append(Problem(extra[0], None, f"stray: the manifest does not list {some(extra)}"))
    return resized


def _is_a_note(survey: Survey, name: str) -> bool:
    return name != survey.target.file and bool(NOTES.search(name))


def _warn_of_note(survey: Survey, name: str, what: str) -> None:
    message = f"it has {what} since the manifest was written; it is no part of the weights"
    survey.warnings.append(Problem(name, None, message))


def check_digests(
    survey: Survey, manifest: Mapping[str, Expected], read: list[Wanted], scans: Scans
) -> dict[str, bool]:
    """Whether each file that was hashed matches."""
    hashed = [one for one in read if one.algorithm and one.file in manifest]
    # Sealing again with another hash must still answer to the old seal.
    again = [
        Wanted(one.file, manifest[one.file].algorithm)
        for one in hashed
        if one.algorithm != manifest[one.file].algorithm
    ]
    digests = scans.digests | scan(survey, again).digests
    return {one.file: digests[one.file] == manifest[one.file].sealed.digest for one in hashed}


def name_changed_tensors(survey: Survey, name: str, expected: Expected, scans: Scans) -> None:
    if _is_a_note(survey, name):
        _warn_of_note(survey, name, "changed")
        return
    crcs = expected.sealed.tensor_crc32
    tensors: list[str | None] = [
        extent.label
        for extent in survey.contents[name].extents
        if extent.dtype and crcs.get(extent.label) not in (None, scans.extents[extent].crc32)
    ]
    if tensors or not any(fault.problem.file == name for fault in survey.faults):
        message = f"it has changed since the manifest was written: its {expected.algorithm} differs"
        survey.faults += [
            Fault("corrupt", Problem(name, tensor, message), by_manifest=True) for tensor in tensors or [None]
        ]
