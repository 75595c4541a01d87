"""The counter of findings, by kind, severity and suspect."""

import time
from collections import Counter
from collections.abc import Mapping

from rankwatch.identity.resource import KUBERNETES_NODE
from rankwatch.schema.findings import FINDINGS, KINDS, Finding
from rankwatch.schema.records import Attribute, RankInfo, Reading
from rankwatch.schema.telemetry import SUSPECT_DEVICE, SUSPECT_HOST, SUSPECT_NODE

# A finding that lists more has no suspect to speak of.
_MAX_NAMED = 8
# Further combinations are counted without their suspects.
_MAX_SUSPECT_SERIES = 1000
# Prometheus refuses a whole request over two values of a series in one millisecond.
_MILLISECOND_NS = 1_000_000

_Labels = tuple[tuple[str, Attribute], ...]


def suspects_of(finding: Finding, ranks: Mapping[int | None, RankInfo]) -> dict[str, Attribute]:
    infos = [ranks[rank] for rank in finding.ranks if rank in ranks]
    hosts = set(finding.hosts) or {info.host for info in infos}
    # A fault of a node names no rank.
    nodes = {str(info.resource.get(KUBERNETES_NODE, "")) for info in ranks.values() if info.host in hosts} - {
        ""
    }
    named = {SUSPECT_HOST: hosts, SUSPECT_NODE: nodes, SUSPECT_DEVICE: set(finding.devices)}
    return {key: ",".join(sorted(names)) for key, names in named.items() if 0 < len(names) <= _MAX_NAMED}


class FindingCounts:
    """Each series starts at zero, or its first finding would show no increase."""

    def __init__(self) -> None:
        self.has_news = True
        self._counts: Counter[_Labels] = Counter(
            {_labels(kind, severity): 0 for kind, severities in KINDS.items() for severity in severities}
        )
        self._unborn: list[_Labels] = []
        self._time_ns = 0

    def add(self, finding: Finding, suspects: Mapping[str, Attribute], is_new: bool = True) -> None:
        """`is_new` is false for one that an earlier agent has counted, whose series goes on."""
        plain = _labels(finding.kind, finding.severity)
        labels = (*plain, *suspects.items())
        if labels not in self._counts and len(self._counts) >= _MAX_SUSPECT_SERIES:
            labels = plain
        if is_new and not self._counts[labels]:
            self._unborn.append(labels)
        self._counts[labels] += 1
        self.has_news = True

    def readings(self) -> list[Reading]:
        self._time_ns = max(time.time_ns(), self._time_ns + 2 * _MILLISECOND_NS)
        points = [(labels, 0, self._time_ns - _MILLISECOND_NS) for labels in self._unborn]
        points += [(labels, count, self._time_ns) for labels, count in self._counts.items()]
        self.has_news, self._unborn = False, []
        return [
            Reading(metric=FINDINGS.name, value=count, time_ns=time_ns, attributes=dict(labels))
            for labels, count, time_ns in points
        ]


def _labels(kind: str, severity: str) -> _Labels:
    return ("kind", kind), ("severity", severity)
