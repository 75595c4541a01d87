"""Examines one checkpoint: its listing, its headers, its seal and its content."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from rankwatch.checkpoint.formats import read_headers
from rankwatch.checkpoint.formats.contents import OPAQUE, FileContents
from rankwatch.checkpoint.layouts import dcp, layout_of
from rankwatch.checkpoint.manifest import (
    FORMAT_VERSION,
    SEAL_FILE,
    Expected,
    Manifest,
    SealedFile,
    read_given,
    read_seals,
    seal_names,
    write_seal,
)
from rankwatch.checkpoint.manifest_checks import check_digests, check_sizes, name_changed_tensors
from rankwatch.checkpoint.names import (
    CLUTTER,
    COMPANION,
    LOGS,
    NOTES,
    TEMPORARY,
    TRAINING_STATE_FILE,
    named_step,
    owner_of,
)
from rankwatch.checkpoint.report import (
    Checked,
    CheckpointError,
    Damage,
    Fault,
    Problem,
    Report,
    Verdict,
    some,
)
from rankwatch.checkpoint.scan import Progress, Scans, Wanted, scan
from rankwatch.checkpoint.storage import Target
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.values import judge_arrays, judge_decoded, judge_extents
from rankwatch.checkpoint.writers import unfinished_writes

NO_WEIGHTS = "it holds no weights"
_MAX_LISTED = 1000
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num")
# The first that any fault has is the verdict.
_BAD_VERDICTS: tuple[Verdict, ...] = ("in_progress", "corrupt", "incomplete")


@dataclass(frozen=True)
class Options:
    quick: bool = False
    manifest: str | os.PathLike[str] | None = None
    node_local: bool = False
    progress: Progress | None = None
    # The hash to seal with. Every file is then read in full.
    algorithm: str | None = None
    ignores_seal: bool = False
    # A node's agent reads only its own ranks' files, and compares them with their memory.
    selects: Callable[[str], bool] = lambda _: True
    fingerprints: bool = False
    # False for a file that may hold any tensors, such as a batch with missing values.
    expects_weights: bool = True


class Examination:
    def __init__(self, target: Target, options: Options) -> None:
        self.options = options
        self.scans = Scans()
        self._listing = target.files(seal_names)
        entries = {name: entry for name, entry in self._listing.items() if not SEAL_FILE.fullmatch(name)}
        self._clutter = [name for name in entries if name != target.file and CLUTTER.search(name)]
        for name in self._clutter:
            del entries[name]
        self.survey = Survey(target, entries, thorough=not options.quick, selects=options.selects)
        self._expected: dict[str, Expected] = {}
        self._read: set[str] = set()
        self._matches_manifest: set[str] = set()

    def run(self) -> Report:
        survey = self.survey
        writes = unfinished_writes(survey.target)
        if not self._listing and not writes and survey.target.folder.entry("") is None:
            raise CheckpointError(f"{survey.target.path}: no such file or folder")
        try:
            self.read_structure()
            self._read_content()
        except (FileNotFoundError, Damage) as error:
            # Only a file that is being changed ends sooner than the listing and its headers say.
            writes.append(
                Fault("in_progress", Problem(None, None, f"a file changed while it was read: {error}"))
            )
        survey.faults[:0] = writes or self._changes()
        return self._report()

    def read_structure(self) -> None:
        survey = self.survey
        for name in [name for name, entry in survey.entries.items() if entry.broken_link]:
            del survey.entries[name]
            if not LOGS.search(name):
                survey.faults.append(
                    Fault("incomplete", Problem(name, None, "missing: it is a link to nothing"))
                )
        survey.contents.update(
            zip(survey.entries, survey.target.folder.in_parallel(self._headers, survey.entries), strict=True)
        )
        for directory in survey.directories() if survey.target.file is None else ():
            if layout := layout_of(directory):
                survey.format = survey.format or layout.FORMAT
                layout.check(directory)
        for contents in survey.contents.values():
            survey.faults += contents.faults
            survey.warnings += contents.warnings
        formats = [
            contents.format for contents in survey.contents.values() if contents.tensors or contents.faults
        ]
        survey.format = survey.format or (formats[0] if formats else OPAQUE)

    def _headers(self, name: str) -> FileContents:
        if not self.options.selects(name):
            return FileContents(has_unlisted=not COMPANION.search(posixpath.basename(name)))
        if name != self.survey.target.file and TEMPORARY.search(posixpath.basename(name)):
            return FileContents(warnings=[Problem(name, None, "stray: a writer's temporary file")])
        if name.endswith(dcp.SHARD_SUFFIX):
            if name == self.survey.target.file:
                raise CheckpointError(f"{name} is one shard of a distributed checkpoint; name its folder")
            return FileContents(dcp.FORMAT)
        with self.survey.open(name) as source:
            return read_headers(source, name)

    def _read_content(self) -> None:
        survey, options = self.survey, self.options
        if options.manifest is not None:
            self._expected = read_given(options.manifest, survey)
        elif not options.ignores_seal:
            seals = {name: entry for name, entry in self._listing.items() if SEAL_FILE.fullmatch(name)}
            self._expected = read_seals(survey, seals, replacing=options.algorithm is not None)
        if self._expected and self._clutter:
            message = f"left by a file manager or an editor, and not checked: {some(self._clutter)}"
            survey.warnings.append(Problem(None, None, message))
        # An earlier release sealed such files too.
        self._expected = {
            name: one
            for name, one in self._expected.items()
            if name in survey.entries or not CLUTTER.search(name)
        }
        resized = check_sizes(survey, self._expected)
        if options.expects_weights and not survey.faults and not self._has_weights():
            survey.faults.append(
                Fault(
                    "incomplete",
                    Problem(
                        survey.target.file,
                        None,
                        NO_WEIGHTS if survey.entries else "the folder is empty",
                    ),
                )
            )
        if options.algorithm and survey.faults:
            return

        wanted = [one for name in survey.entries if name not in resized and (one := self._wanted_from(name))]
        self.scans = scan(survey, wanted, options.progress)
        self._read = {one.file for one in wanted}
        matches = check_digests(survey, self._expected, wanted, self.scans)
        self._matches_manifest = {name for name in matches if matches[name]}
        changed = [name for name in matches if not matches[name]]
        if changed:
            closer = scan(survey, [Wanted(name, extents=True, all_crcs=True) for name in changed])
            self.scans.extents |= closer.extents
        judge_extents(survey, self.scans)
        for name in changed:
            name_changed_tensors(survey, name, self._expected[name], self.scans)
        if not options.quick:
            judge_decoded(survey)
            judge_arrays(survey)

    def _has_weights(self) -> bool:
        survey = self.survey
        for name, contents in survey.contents.items():
            base = posixpath.basename(name)
            if name != survey.target.file and (
                NOTES.search(base) or COMPANION.search(base) or TEMPORARY.search(base) or LOGS.search(name)
            ):
                continue
            is_unknown = contents.format == OPAQUE and base != ".metadata" and survey.entries[name].size_bytes
            if (
                is_unknown
                or contents.has_unlisted
                or any(tensor.count for tensor in contents.tensors.values())
            ):
                return True
        return False

    def _wanted_from(self, name: str) -> Wanted | None:
        options, expected = self.options, self._expected.get(name)
        has_extents = bool(self.survey.contents[name].extents)
        if not options.selects(name):
            return None
        if options.algorithm:
            return Wanted(
                name, options.algorithm, extents=True, all_crcs=True, fingerprints=options.fingerprints
            )
        if options.quick:
            # Copies change times, so a newer file is read again and not condemned.
            is_newer = expected and self.survey.entries[name].modified_ns > expected.manifest_modified_ns
            return Wanted(name, expected.algorithm) if expected and is_newer else None
        if expected:
            return Wanted(
                name,
                expected.algorithm,
                extents=options.fingerprints or not expected.vouches,
                fingerprints=options.fingerprints,
            )
        return Wanted(name, extents=True, fingerprints=options.fingerprints) if has_extents else None

    def _changes(self) -> list[Fault]:
        now = self.survey.target.files(seal_names)
        changed = sorted(
            name for name in now.keys() | self._listing.keys() if now.get(name) != self._listing.get(name)
        )
        return [
            Fault("in_progress", Problem(name, None, "it changed while the checkpoint was read"))
            for name in changed
            if not LOGS.search(name) and not SEAL_FILE.fullmatch(name) and self.options.selects(name)
        ]

    def _report(self) -> Report:
        survey, options = self.survey, self.options
        if not options.expects_weights:
            survey.faults = [fault for fault in survey.faults if not fault.non_finite]
        if options.node_local:
            survey.warnings += [fault.problem for fault in survey.faults if fault.may_be_elsewhere]
            survey.faults = [fault for fault in survey.faults if not fault.may_be_elsewhere]
        faults = survey.faults
        checksummed = self._checksummed()
        verdicts = {fault.verdict for fault in faults}
        good: Verdict = (
            "valid" if checksummed and not self.lacking_checksums() and not options.quick else "unverified"
        )
        return Report(
            path=survey.target.path,
            verdict=next((verdict for verdict in _BAD_VERDICTS if verdict in verdicts), good),
            format=survey.format or OPAQUE,
            problems=_first([fault.problem for fault in faults]),
            warnings=_first(survey.warnings),
            checked=Checked(
                files=len(survey.entries),
                tensors=sum(map(len, survey.assembled.values()))
                + sum(len(one.tensors) for one in survey.contents.values() if one.format != dcp.FORMAT),
                bytes=sum(survey.entries[name].size_bytes for name in self._read),
                checksummed_bytes=sum(survey.entries[name].size_bytes for name in checksummed),
                sealed=bool(self._expected),
            ),
            step=self.step(),
            weights_load=all(map(self.spares_weights, faults)),
            can_resume=not faults and survey.has_training_state,
        )

    def _checksummed(self) -> set[str]:
        by_format = {
            name for name in self._read - self._expected.keys() if self.survey.contents[name].checksummed
        }
        return (self._matches_manifest | by_format) - {fault.problem.file for fault in self.survey.faults}

    def lacking_checksums(self) -> list[str]:
        """The files that may hold tensors and were held against no checksum."""
        survey, checksummed = self.survey, self._checksummed()
        return [
            name
            for name, contents in survey.contents.items()
            if name not in checksummed
            and (
                contents.tensors
                or contents.has_unlisted
                or (
                    contents.format == OPAQUE
                    and survey.format in (OPAQUE, "orbax")
                    and not (LOGS.search(name) or NOTES.search(name))
                )
            )
        ]

    def spares_weights(self, fault: Fault) -> bool:
        file = fault.problem.file or ""
        if fault.spares_weights or file == self.survey.target.file or fault.verdict == "in_progress":
            return fault.spares_weights
        # Under ZeRO stage 3 the optimizer's files hold the weights.
        return bool(TRAINING_STATE_FILE.search(file)) and not any(
            "zero_pp_rank" in name and name.endswith("_model_states.pt") for name in self.survey.entries
        )

    def step(self) -> int | None:
        survey, file = self.survey, self.survey.target.file
        scalars = survey.contents[file].scalars if file in survey.contents else {}
        steps = (named_step(file or survey.target.folder.name), survey.step, *map(scalars.get, _STEP_KEYS))
        return next((step for step in steps if type(step) is int), None)

    def seal(self, report: Report, owners: Mapping[str, str] | None = None) -> Report:
        """After a `run` with an algorithm that passed. `owners` adds to what the files' names tell."""
        survey, files, by_owner = self.survey, [], defaultdict(list)
        for name, entry in survey.entries.items():
            if LOGS.search(name) and name != survey.target.file:
                continue
            unguarded = (
                extent for extent in survey.contents[name].extents if extent.dtype and extent.crc32 is None
            )
            crcs = {extent.label: self.scans.extents[extent].crc32 for extent in unguarded}
            files.append(SealedFile(name, entry.size_bytes, self.scans.digests[name], crcs))
            if owner := (owners or {}).get(name) or owner_of(name):
                by_owner[owner].append(name)
        write_seal(survey.target, Manifest(FORMAT_VERSION, self.options.algorithm or "", files), by_owner)
        total_bytes = sum(file.size_bytes for file in files)
        return replace(
            report,
            verdict="valid",
            checked=replace(report.checked, checksummed_bytes=total_bytes, sealed=True),
        )


def _first(problems: list[Problem]) -> list[Problem]:
    problems = list(dict.fromkeys(problems))
    rest = len(problems) - _MAX_LISTED
    return problems if rest <= 0 else [*problems[:_MAX_LISTED], Problem(None, None, f"and {rest:,} more")]
