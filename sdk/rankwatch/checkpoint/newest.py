"""Finds the newest checkpoint in a folder that can be resumed."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from rankwatch.checkpoint.candidates import Candidate, find_candidates
from rankwatch.checkpoint.examination import NO_WEIGHTS, Examination, Options
from rankwatch.checkpoint.names import TEMPORARY
from rankwatch.checkpoint.positions import doubt
from rankwatch.checkpoint.report import CheckpointError, Report, some
from rankwatch.checkpoint.siblings import Siblings
from rankwatch.checkpoint.storage import Folder
from rankwatch.checkpoint.trackers import read_tracker


@dataclass(frozen=True)
class Latest:
    """`path` is None when no checkpoint can be resumed. `passed_over` gives the reason for each newer one."""

    path: str | None
    step: int | None = None
    verdict: str | None = None
    # The path that the framework's own tracker file selects.
    tracker_selects: str | None = None
    passed_over: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """As `rankwatch checkpoint latest --json` prints it."""
        return asdict(self)


def find_latest(
    folder: Folder, options: Options, reject: Callable[[str], str | None] | None = None
) -> Latest:
    entry = folder.entry("")
    if entry is None or not entry.is_folder:
        raise CheckpointError(
            f"{folder.path}: {'not a folder of checkpoints' if entry else 'no such folder'}"
        )
    children = folder.children()
    saves, files = find_candidates(folder, children)
    siblings = Siblings(saves, files)
    passed_over: dict[str, str] = {}
    warnings: list[str] = []
    chosen: Report | None = None
    # Sound, but with less than it takes to resume.
    partial: list[Report] = []
    for save in saves:
        path = save.target.path
        reason = "it has a temporary name" if TEMPORARY.search(save.name) else reject and reject(path)
        if not reason:
            parts = (Examination(one.target, options) for one in siblings.companions(save))
            report = Examination(save.target, options).run()
            reason = _fault(report) or next(filter(None, map(_fault_of_part, parts)), None)
        if not reason:
            shortfall = siblings.shortfall(save)
            if report.can_resume and not (shortfall and shortfall.prevents_resume):
                chosen = report
                warnings += [f"{path}: {shortfall.message}"] if shortfall else []
                break
            partial.append(report)
            reason = shortfall.message if shortfall and report.can_resume else "it holds weights only"
        passed_over[path] = reason
    if chosen is None and partial:
        chosen = partial[0]
        warnings.append(
            f"no checkpoint here has all its training state; {chosen.path}: {passed_over[chosen.path]}"
        )
        paths = list(passed_over)
        passed_over = {path: passed_over[path] for path in paths[: paths.index(chosen.path)]}
    elif partial:
        warnings.append(
            f"{partial[0].path} is newer and its files are sound, but {passed_over[partial[0].path]}."
            " If it was saved so on purpose, name it yourself"
        )
    if chosen:
        warnings += _doubts(saves[len(passed_over) :])

    tracker = read_tracker(folder, children)
    selected = folder.join(tracker.selects) if tracker and tracker.selects else None
    if tracker and selected is None:
        warnings.append(f"{tracker.file}: {tracker.fault}")
    elif tracker and selected != (chosen and chosen.path):
        warnings.append(
            f"{tracker.file} selects {tracker.selects}, which the framework will load unless told otherwise"
        )
    if chosen is None:
        return Latest(None, None, None, selected, passed_over, warnings)
    return Latest(chosen.path, chosen.step, chosen.verdict, selected, passed_over, warnings)


def _fault(report: Report) -> str | None:
    return None if report.ok else f"{report.verdict}: {report.problems[0]}"


def _fault_of_part(examination: Examination) -> str | None:
    report = examination.run()
    # A scheduler's file holds no tensors.
    return None if [one.message for one in report.problems] == [NO_WEIGHTS] else _fault(report)


def _doubts(saves: list[Candidate]) -> list[str]:
    """Of the first one's being the newest."""
    by_cause: dict[str, list[str]] = {}
    for other in saves[1:]:
        if not TEMPORARY.search(other.name) and (cause := doubt(saves[0].position, other.position)):
            by_cause.setdefault(cause, []).append(other.name)
    return [
        f"{saves[0].name} is taken for the newest, but {some(names)} may be newer: {cause}"
        for cause, names in by_cause.items()
    ]
