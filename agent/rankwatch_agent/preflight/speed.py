"""Decides whether a time is slow, against peers, a device's history or a baseline."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median_low

import msgspec
from msgspec.structs import replace

from rankwatch_agent.preflight.results import Check

SLOW_RATIO = 1.1


class Reference(msgspec.Struct, frozen=True):
    seconds: float
    noise_seconds: float

    def allows(self, seconds: float, own_noise_seconds: float = 0.0) -> bool:
        return seconds <= SLOW_RATIO * (self.seconds + max(self.noise_seconds, own_noise_seconds))


def references(checks: Iterable[Check], at_least: int) -> dict[str, Reference]:
    """By `Check.kind`. Of two times the faster is taken, so that one slow peer cannot vouch for itself."""
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for check in checks:
        if check.status == "pass" and check.seconds:
            times[check.kind].append((check.seconds, check.noise_seconds))
    return {kind: _typical(found) for kind, found in times.items() if len(found) >= at_least}


def _typical(times: list[tuple[float, float]]) -> Reference:
    middle = median_low(seconds for seconds, _ in times)
    between = median_low(abs(seconds - middle) for seconds, _ in times)
    within = median_low(noise for _, noise in times)
    return Reference(middle, within + 3 * between)


def judged(check: Check, against: dict[str, Reference | None]) -> Check:
    """`against` is keyed by how the message calls each reference."""
    if check.status != "pass" or check.seconds is None:
        return check
    known = {name: reference for name, reference in against.items() if reference}
    for name, reference in known.items():
        if not reference.allows(check.seconds, check.noise_seconds):
            detail = (
                f"{check.seconds / reference.seconds:.2f} times as slow as {name}"
                f" ({check.seconds * 1e3:.3g} ms against {reference.seconds * 1e3:.3g} ms)"
            )
            return replace(check, status="fail", fault="slow", detail=detail, compared_with=list(known))
    if not all(reference.allows(check.seconds) for reference in known.values()):
        return replace(check, detail=f"{check.detail}; too noisy to judge its speed")
    return replace(check, compared_with=list(known))
