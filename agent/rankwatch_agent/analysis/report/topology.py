"""The ranks of a run's latest attempt, by host."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from rankwatch.schema.findings import Finding
from rankwatch.schema.records import RankInfo

_MAX_RANKS = 2048


class RankPlacement(NamedTuple):
    rank: int | None
    # The gravest finding that names it: "critical", "warning" or "".
    severity: str
    description: str


class Topology(NamedTuple):
    axes: dict[str, int]
    hosts: dict[str, list[RankPlacement]]
    hosts_left_out: int


def topology(ranks: Mapping[int | None, RankInfo], findings: list[Finding]) -> Topology:
    named: dict[int | None, str] = {}
    for severity in ("warning", "critical"):
        named.update(
            {rank: severity for found in findings if found.severity == severity for rank in found.ranks}
        )
    hosts = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: rank or 0):
        info = ranks[rank]
        facts = [
            *(f"{name} {axis.rank}/{axis.size}" for name, axis in info.mesh.items()),
            info.device,
            f"pid {info.pid}",
        ]
        hosts[info.host].append(RankPlacement(rank, named.get(rank, ""), ", ".join(filter(None, facts))))

    kept, seats = set(), 0
    for host in sorted(hosts, key=lambda host: not any(seat.severity for seat in hosts[host])):
        if seats < _MAX_RANKS:
            kept.add(host)
            seats += len(hosts[host])
    axes = {name: axis.size for info in ranks.values() for name, axis in info.mesh.items()}
    return Topology(axes, {host: hosts[host] for host in hosts if host in kept}, len(hosts) - len(kept))
