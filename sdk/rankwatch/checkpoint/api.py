"""The four public functions."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rankwatch.checkpoint.by_run import has_record, latest_by_run
from rankwatch.checkpoint.comparison import Comparison, compare_targets
from rankwatch.checkpoint.examination import Examination, Options
from rankwatch.checkpoint.newest import Latest, find_latest
from rankwatch.checkpoint.report import CheckpointError, Damage, Problem, Report, Verdict
from rankwatch.checkpoint.scan import HASHES
from rankwatch.checkpoint.storage import Target, folder_at, target_at
from rankwatch.checkpoint.trackers import Tracker, read_tracker

_Path = str | os.PathLike[str]
_Progress = Callable[[int, int], None] | None
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp")


def verify(
    path: _Path,
    *,
    quick: bool = False,
    manifest: _Path | None = None,
    node_local: bool = False,
    progress: _Progress = None,
) -> Report:
    """The verdict on a file or folder. Of a Megatron or DeepSpeed parent folder, on the save that it selects.

    `quick` reads headers and sizes only. `manifest` names one to use in place of the checkpoint's seal.
    With `node_local`, the files of other nodes' ranks may be absent. `progress(done, total)` is called from
    the reading threads. Raises CheckpointError if there is nothing to give a verdict on.

        >>> verify("checkpoints/step_200").ok  # doctest: +SKIP
        True
    """
    options = Options(quick=quick, manifest=manifest, node_local=node_local, progress=progress)
    with _as_checkpoint_error():
        given = target_at(path)
        tracker = None if manifest else _tracker_of(given)
        if tracker is None:
            return Examination(given, options).run()
        if tracker.selects:
            report = Examination(_selected(given), options).run()
        else:
            verdict: Verdict = "corrupt" if tracker.is_garbled else "incomplete"
            report = Report(given.path, verdict, tracker.format, [Problem(tracker.file, None, tracker.fault)])
        newest = find_latest(given.folder, Options(quick=quick or report.ok, node_local=node_local)).path
        if newest in (None, report.path):
            return report
        selected = f"selects {tracker.selects}, but " if tracker.selects else ""
        warning = Problem(tracker.file, None, f"{selected}the newest save that can be resumed is {newest}")
        return dataclasses.replace(report, warnings=[warning, *report.warnings])


def seal(
    path: _Path, *, algorithm: str = "xxh3_128", replace: bool = False, progress: _Progress = None
) -> Report:
    """Verify a checkpoint and, only if `report.ok`, write its manifest and commit marker beside it.

    `algorithm` is "xxh3_128", "sha256" or "crc32c". A checkpoint that differs from an earlier seal is
    refused, unless `replace` says that it was changed on purpose.
    """
    if algorithm not in HASHES:
        raise CheckpointError(f"no hash is named {algorithm!r}; there are {', '.join(HASHES)}")
    with _as_checkpoint_error():
        examination = Examination(
            _selected(target_at(path)), Options(algorithm=algorithm, ignores_seal=replace, progress=progress)
        )
        report = examination.run()
        return examination.seal(report) if report.ok else report


def latest(
    parent: _Path,
    *,
    quick: bool = False,
    reject: Callable[[str], str | None] | None = None,
    run: _Path | None = None,
    progress: _Progress = None,
) -> Latest:
    """The newest checkpoint in `parent` that passes `verify` and can be resumed.

    `reject(path)` may return a reason to pass over a checkpoint that is intact. With `run`, a run folder or
    the parent of some, the saves that may hold its critical faults are passed over. It is made for the top
    of a training script, so neither folder needs to exist yet.
    """
    if run is not None and reject is not None:
        raise CheckpointError("give either `run` or `reject`, not both")
    with _as_checkpoint_error():
        folder, options = folder_at(parent), Options(quick=quick, progress=progress)
        if run is None:
            return find_latest(folder, options, reject)
        if folder.entry("") is None:
            return Latest(None, warnings=[f"{folder.path} does not exist yet"])
        if has_record(run := Path(run).expanduser()):
            return latest_by_run(folder.path, run, quick)
        found = find_latest(folder, options)
        unchecked = [f"{run} holds no run, so only the files were checked"] if found.path else []
        return dataclasses.replace(found, warnings=[*found.warnings, *unchecked])


def compare(a: _Path, b: _Path, *, tolerance: float = 0.0, progress: _Progress = None) -> Comparison:
    """Compare two checkpoints tensor by tensor, across formats and Megatron's parallel layouts.

    `tolerance` is the largest absolute difference of an element that does not count.
    """
    if not tolerance >= 0:
        raise CheckpointError(f"the tolerance must be 0 or more, not {tolerance}")
    with _as_checkpoint_error():
        return compare_targets(_selected(target_at(a)), _selected(target_at(b)), tolerance, progress)


def _tracker_of(target: Target) -> Tracker | None:
    """None for a checkpoint that has a tracker inside it, as Trainer's has under DeepSpeed."""
    if target.file is not None:
        return None
    children = target.folder.children()
    is_checkpoint = any(name.endswith(_WEIGHT_SUFFIXES) or name == "trainer_state.json" for name in children)
    return None if is_checkpoint else read_tracker(target.folder, children)


def _selected(target: Target) -> Target:
    tracker = _tracker_of(target)
    if tracker is None:
        return target
    if tracker.selects is None:
        raise CheckpointError(f"{target.folder.join(tracker.file)}: {tracker.fault}; name one save")
    return target_at(target.folder.join(tracker.selects))


@contextlib.contextmanager
def _as_checkpoint_error() -> Iterator[None]:
    try:
        yield
    except Damage as error:
        raise CheckpointError(f"a file changed while it was read: {error}") from error
    except OSError as error:
        raise CheckpointError(
            f"{error.filename}: {error.strerror}" if error.filename else str(error)
        ) from error
