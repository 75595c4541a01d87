"""Chosen steps as every rank lived them: one bar for each phase, with waiting told from work."""

import statistics
from collections.abc import Collection, Mapping
from typing import Any

from rankwatch.schema.steps import BACKWARD, PHASES, UNATTRIBUTED, StepRecord

WAITING = "waiting for peers"
_MAX_RANKS = 32

_Bar = tuple[str, float, float]


def timeline(
    label: str, records: Mapping[int | None, StepRecord], suspects: Collection[int]
) -> dict[str, Any]:
    bars = {rank: _bars(record, has_peers=len(records) > 1) for rank, record in records.items()}
    own_ms = {rank: _own_ns(each) / 1e6 for rank, each in bars.items()}
    by_interest = sorted(records, key=lambda rank: (rank in suspects, own_ms[rank]), reverse=True)
    shown = sorted(by_interest[:_MAX_RANKS], key=lambda rank: rank or 0)
    zero_ns = min(records[rank].start_ns for rank in shown)

    def placed(rank: int | None) -> list[_Bar]:
        offset_ns = records[rank].start_ns - zero_ns
        return [
            (name, round((offset_ns + start) / 1e6, 3), round((end - start) / 1e6, 3))
            for name, start, end in bars[rank]
        ]

    notes = [_slowest(own_ms)] if len(records) > 1 else []
    if len(shown) < len(records):
        notes.append(f"The suspects and the slowest are shown: {len(shown)} of {len(records)} ranks.")
    if any(map(_has_totals_only, records.values())):
        notes.append("Only this step's totals are stored, so its phases are laid end to end.")
    ranks = [
        {"rank": rank, "bars": placed(rank), "restMs": round(_rest_ns(bars[rank]) / 1e6, 3)} for rank in shown
    ]
    return {"label": label, "note": " ".join(notes), "ranks": ranks}


def _bars(record: StepRecord, has_peers: bool) -> list[_Bar]:
    """The whole step comes first, and shows where no phase covers it."""
    bars: list[_Bar] = [(UNATTRIBUTED, 0, record.end_ns - record.start_ns)]
    phases: list[_Bar] = [*record.phases]
    if _has_totals_only(record):
        phases, at = [], 0.0
        for name in PHASES:
            if length := record.seconds.get(name, 0) * 1e9:
                phases.append((name, at, at := at + length))
    ready = (record.local_seconds or 0) * 1e9
    for name, start, end in phases:
        # After a rank's last gradient is ready, backward holds only the reduction and the wait for it.
        if has_peers and name == BACKWARD and start < ready < end:
            bars += [(name, start, ready), (WAITING, ready, end)]
        else:
            bars.append((name, start, end))
    return bars


def _has_totals_only(record: StepRecord) -> bool:
    return bool(record.seconds) and not any(end for *_, end in record.phases)


def _own_ns(bars: list[_Bar]) -> float:
    return bars[0][2] - sum(end - start for name, start, end in bars if name == WAITING)


def _rest_ns(bars: list[_Bar]) -> float:
    """What no phase covers. Phases can overlap, as where a forward pass is repeated inside backward."""
    rest, at = 0.0, 0.0
    for _, start, end in sorted(bars[1:], key=lambda bar: bar[1]):
        rest, at = rest + max(start - at, 0), max(at, end)
    return rest + max(bars[0][2] - at, 0)


def _slowest(own_ms: dict[int | None, float]) -> str:
    rank = max(own_ms, key=own_ms.__getitem__)
    others = statistics.median(ms for other, ms in own_ms.items() if other != rank)
    return f"Rank {rank} worked longest: {own_ms[rank]:,.1f} ms. The others' median is {others:,.1f} ms."
