"""Ranks nodes and devices by the evidence against them, and writes the list for a scheduler."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rankwatch_agent.analysis.fleet.summary import Evidence
from rankwatch_agent.errors import CommandError

# One slow job may have given that rank more work. In this many jobs, hints list a node, and exclude it.
HINTS_TO_LIST, HINTS_TO_EXCLUDE = 2, 3
DEFAULT_MAX_PERCENT = 10.0
# Anything else could mean more than one host to a scheduler, as n[1-9] does.
_HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class Suspect(msgspec.Struct):
    # For a device, where it was last at fault.
    host: str
    device: str | None
    exclude: bool
    runs: list[str]
    evidence: list[Evidence]


def rank_suspects(
    evidence: Iterable[Evidence], repairs: dict[str, int]
) -> tuple[list[Suspect], list[Suspect]]:
    """Nodes and devices, the worst first."""
    by_host, by_device = defaultdict(list), defaultdict(list)
    for each in sorted(evidence, key=lambda each: (each.time_ns, each.run, each.message)):
        if each.time_ns >= repairs.get(each.host, 0):
            by_host[each.host].append(each)
            if each.device:
                # A UUID follows its GPU to another node.
                by_device["" if each.device.startswith("GPU-") else each.host, each.device].append(each)
    return (
        _ranked((None, found) for found in by_host.values()),
        _ranked((device, found) for (_, device), found in by_device.items()),
    )


def _ranked(groups: Iterable[tuple[str | None, list[Evidence]]]) -> list[Suspect]:
    scored = []
    for device, found in groups:
        # A run counts once, however many findings its fault gave. So do all preflights together.
        proofs = len({each.run for each in found if each.weight == "proof"})
        hints = len({each.run for each in found if each.weight == "hint"})
        if hints >= HINTS_TO_LIST or any(each.kind != "straggler" for each in found):
            runs = list(dict.fromkeys(each.run for each in found if each.run))
            suspect = Suspect(found[-1].host, device, proofs > 0 or hints >= HINTS_TO_EXCLUDE, runs, found)
            scored.append(((-proofs, -hints, -found[-1].time_ns, suspect.host), suspect))
    return [suspect for _, suspect in sorted(scored, key=lambda pair: pair[0])]


def write_exclude_file(path: Path, hosts: list[str], nodes: int, max_percent: float | None) -> None:
    """With no `max_percent`, one node may always be named, unless it is the only one."""
    percent = DEFAULT_MAX_PERCENT if max_percent is None else max_percent
    is_one_of_several = max_percent is None and len(hosts) == 1 < nodes
    if len(hosts) * 100 > percent * nodes and not is_one_of_several:
        raise CommandError(
            f"{path} is left as it was: {len(hosts):,} of the {nodes:,} nodes seen is over {percent:g}%. "
            "Look for a cause that they share, or raise --max-percent"
        )
    if odd := [host for host in hosts if not _HOST_NAME.fullmatch(host)]:
        raise CommandError(f"{path} is left as it was: {odd[0]!r} is not a host's name")
    text, target = "".join(f"{host}\n" for host in sorted(hosts)), path.resolve()
    if (path.exists() and not path.is_file()) or not os.access(target.parent, os.W_OK):
        path.write_text(text)
        return
    # A scheduler that reads it meanwhile must not find it empty.
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(text)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
