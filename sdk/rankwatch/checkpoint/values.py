"""Turns what a scan saw in the extents into faults and warnings that name tensors."""

from collections import defaultdict

from rankwatch.checkpoint.names import is_optimizer_state
from rankwatch.checkpoint.reading import TensorReader
from rankwatch.checkpoint.report import Damage, Fault, PastLimit, Problem, counted
from rankwatch.checkpoint.roles import Pattern, Roles
from rankwatch.checkpoint.scan import PAGE_BYTES, Scans
from rankwatch.checkpoint.survey import Survey
from rankwatch.checkpoint.tensors import Extent, Tensor, is_floating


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


def _judge_values(
    survey: Survey, roles: Roles, reader: TensorReader, file: str, name: str, tensor: Tensor
) -> None:
    stats = reader.measure(tensor)
    nans, infs = int(stats["nans"]), int(stats["infs"])
    if not nans and not infs:
        return
    kinds = " and ".join(f"{count:,} {kind}" for count, kind in ((nans, "NaN"), (infs, "infinite")) if count)
    problem = Problem(file or None, name or None, f"non-finite: {kinds} of {counted(tensor.count, 'value')}")
    role = roles.role(file, name, tensor, Pattern.of(reader.blocks(tensor)))
    if role in ("buffer", "loose"):
        survey.warnings.append(problem)
    else:
        survey.faults.append(Fault("corrupt", problem, spares_weights=role == "moment", non_finite=True))
