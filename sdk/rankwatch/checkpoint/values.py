"""Turns what a scan saw in the extents into faults and warnings that name tensors."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from rankwatch.checkpoint.arrays import floating_arrays
from rankwatch.checkpoint.names import is_optimizer_state
from rankwatch.checkpoint.reading import TensorReader
from rankwatch.checkpoint.report import Damage, Fault, PastLimit, Problem, counted
from rankwatch.checkpoint.roles import Pattern, Role, Roles
from rankwatch.checkpoint.scan import PAGE_BYTES, Scans
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Extent, Tensor, is_floating

_WEIGHTS_FILE = re.compile("model|weights|params|policy|state|ckpt|checkpoint|optim", re.IGNORECASE)


def judge_extents(survey: Survey, scans: Scans) -> None:
    suspects: dict[str, set[Extent]] = defaultdict(set)
    for file, contents in survey.contents.items():
        for extent in contents.extents:
            found = scans.extents.get(extent)
            if found is None:
                continue
            tensor = extent.label if extent.dtype else None
            if found.damage or extent.crc32 not in (None, found.crc32):
                what = "its data" if tensor is not None else f"record {extent.label}"
                survey.faults.append(
                    Fault("corrupt", Problem(file, tensor or None, f"{what} does not match its CRC-32"))
                )
            elif found.non_finite:
                suspects[file].add(extent)
            elif found.zero_pages and found.has_values and not is_optimizer_state(file, extent.label):
                amount = counted(found.zero_pages * PAGE_BYTES, "byte")
                message = f"suspect: {amount} of zeros in whole pages, from byte {found.first_zero_page:,}"
                survey.warnings.append(Problem(file, tensor, message))
    _judge_suspects(survey, suspects)


def _judge_suspects(survey: Survey, suspects: dict[str, set[Extent]]) -> None:
    """Tensor by tensor: a storage can be larger than its tensors, and the rest of it means nothing."""
    if not suspects:
        return
    roles = Roles(survey)
    with survey.reader() as reader:
        for file, extents in suspects.items():
            for name, tensor in survey.contents[file].tensors.items():
                if tensor.pieces[0].extent in extents and is_floating(tensor.dtype):
                    try:
                        _judge_values(survey, roles, reader, file, name, tensor)
                    except PastLimit as limit:
                        survey.warnings.append(
                            Problem(file, name, f"its storage has non-finite values, and {limit}")
                        )


def judge_decoded(survey: Survey) -> None:
    """The tensors that only a library can read."""
    if not any(tensor.decoder for tensors in survey.assembled.values() for tensor in tensors.values()):
        return
    roles = Roles(survey)
    with survey.reader() as reader:
        for folder, tensors in survey.assembled.items():
            for name, tensor in tensors.items():
                if not tensor.decoder:
                    continue
                try:
                    _judge_values(survey, roles, reader, folder, name, tensor)
                except Damage as damage:
                    survey.faults.append(damage.in_file(folder))
                except PastLimit as limit:
                    survey.warnings.append(Problem(folder, name, f"it is not read: {limit}"))


def judge_arrays(survey: Survey) -> None:
    """Numpy arrays. Those of one file are in memory at a time."""
    every: list[tuple[str, str, Tensor]] = []
    suspects = []
    damaged = {fault.problem.file for fault in survey.faults if not fault.non_finite}
    with survey.reader() as reader:
        for file in filter(survey.selects, survey.contents):
            try:
                for name, tensor in floating_arrays(survey, file) if file not in damaged else ():
                    every.append((file, name, replace(tensor, pieces=(), decoder=None)))
                    if not all(np.isfinite(block).all() for block in reader.blocks(tensor)):
                        suspects.append((every[-1], Pattern.of(reader.blocks(tensor))))
            except (FileNotFoundError, Damage, PastLimit):
                # The other checks report a file that is damaged or being changed.
                continue
    if not suspects:
        return
    roles = Roles(survey, every)
    for (file, name, tensor), pattern in suspects:
        may_be_weights = roles.knows_the_model or file == survey.target.file or _WEIGHTS_FILE.search(file)
        role = roles.role(file, name, tensor, pattern) if may_be_weights else "loose"
        _report(survey, file, name, tensor, pattern, role)


def _judge_values(
    survey: Survey, roles: Roles, reader: TensorReader, file: str, name: str, tensor: Tensor
) -> None:
    stats = reader.measure(tensor)
    if stats["nans"] or stats["infs"]:
        pattern = Pattern.of(reader.blocks(tensor))
        _report(survey, file, name, tensor, pattern, roles.role(file, name, tensor, pattern))


def _report(survey: Survey, file: str, name: str, tensor: Tensor, pattern: Pattern, role: Role) -> None:
    counts = ((pattern.nans, "NaN"), (pattern.infs, "infinite"))
    kinds = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
    problem = Problem(file or None, name or None, f"non-finite: {kinds} of {counted(tensor.count, 'value')}")
    if role in ("buffer", "loose"):
        survey.warnings.append(problem)
    else:
        survey.faults.append(Fault("corrupt", problem, spares_weights=role == "moment", non_finite=True))
