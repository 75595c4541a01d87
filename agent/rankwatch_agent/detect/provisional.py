"""A node's own verdicts on questions that are the gateway's. They count only if the gateway is lost."""

from collections.abc import Iterable

from rankwatch.schema.findings import Finding

# A verdict that waits for no step, such as a hang, is the gateway's once it has had this long to give it.
_GATEWAY_LAG_S = 5.0


class Provisional:
    def __init__(self) -> None:
        self._raised: set[str] = set()
        self._waiting: dict[str, Finding] = {}
        self._released: set[str] = set()

    def mark(self, candidates: Iterable[Finding]) -> None:
        """These come from a detector that compares ranks."""
        self._raised.update(candidate.id for candidate in candidates)

    def hold_back(self, findings: list[Finding]) -> list[Finding]:
        """Returns the others."""
        others = []
        for finding in findings:
            if finding.id in self._raised and finding.id not in self._released:
                self._waiting[finding.id] = finding
            else:
                others.append(finding)
        return others

    def discard(self, gateway_step: int, gateway_finished: bool, now_s: float) -> None:
        """The gateway has seen the same evidence and more, and its verdict stands."""
        self._waiting = {
            key: finding
            for key, finding in self._waiting.items()
            if not gateway_finished
            and ((finding.step or 0) > gateway_step or now_s - finding.time_ns / 1e9 < _GATEWAY_LAG_S)
        }

    def release(self, reported: Iterable[Finding]) -> list[Finding]:
        """Those still open, unless the gateway reported that incident before it was lost."""
        if not self._waiting:
            return []
        known = list(reported)
        waiting, self._waiting = self._waiting.values(), {}
        released = [finding for finding in waiting if not any(is_same_incident(finding, it) for it in known)]
        self._released.update(finding.id for finding in released)
        return released


def is_same_incident(one: Finding, other: Finding) -> bool:
    """Two agents that see different ranks name the suspects differently, and may be one step apart."""
    is_alike = (one.kind, one.severity, one.training) == (other.kind, other.severity, other.training)
    return is_alike and abs((one.step or 0) - (other.step or 0)) <= 1
