"""Tells a job's own writes between two updates from a flipped bit, for one rank's weights or state."""

import math
from typing import NamedTuple

import numpy as np

from rankwatch.schema.tensors import STATE_BEFORE, TensorInfo, TensorTable
from rankwatch.tensors.fingerprint import locate
from rankwatch_agent.detect.layouts import Layout, PerTensor, Slots
from rankwatch_agent.detect.recent import Recent

# A tensor that the job has written this often stays the job's. After one write, it is for some checks.
_HABITUAL_WRITES = 2
_RECENT_CHECKS = 20
# Faults strike one tensor. When this many start to change at once, it is one sweep of the job's (a clamp,
# a mask), which can leave a single changed bit in some tensor.
_SWEEP_TENSORS = 3
# A job that writes this many tensors, or this share, may write the others too and mostly restore them.
_MANY_TENSORS, _LARGE_SHARE = 8, 0.25
# Dtype -> its precision, and the bits that rounding does not reach alone. The sign is not among them.
_FLOATS = {
    "float64": (2.0**-52, range(40, 63)),
    "float32": (2.0**-23, range(16, 31)),
    "float16": (2.0**-10, range(11, 15)),
    "bfloat16": (2.0**-7, range(8, 15)),
}


class Flip(NamedTuple):
    tensor: TensorInfo
    element: int
    bit: int

    @property
    def is_beyond_rounding(self) -> bool:
        return self.tensor.dtype in _FLOATS and self.bit in _FLOATS[self.tensor.dtype][1]


class Writes:
    def __init__(self, slots: Slots) -> None:
        self._checks = 0
        self._step: int | None = None
        # `silent` counts the writes that no version counter showed, as through `.data`. Only those leave a
        # later change in doubt. The other two hold the number of a check.
        self._history = PerTensor(slots, silent=np.int64, silent_at=np.int64, changed_at=np.int64)
        self._doubted: Recent[Flip, bool] = Recent(256)

    def note_check(self, step: int) -> None:
        self._checks += step != self._step
        self._step = step

    def compare(
        self, earlier: TensorTable, later: TensorTable, layout: Layout
    ) -> tuple[np.ndarray, list[Flip]]:
        """The slots that the job wrote, and the flips."""
        history = self._history
        if earlier.packed_ids == later.packed_ids:
            earlier_rows = rows = np.arange(len(layout.slots))
        else:
            _, earlier_rows, rows = np.intersect1d(earlier.ids, later.ids, return_indices=True)
        differs = (earlier.stats["fingerprint"][earlier_rows] != later.stats["fingerprint"][rows]).any(axis=1)
        # The check before a save reads a step's tensors ahead of that step's own check.
        differs &= (layout.slots[rows] > 0) & (history["changed_at"][layout.slots[rows]] != self._checks)
        earlier_rows, rows = earlier_rows[differs], rows[differs]
        was, now, slots = earlier.stats[earlier_rows], later.stats[rows], layout.slots[rows]
        silent = np.ones(len(rows), bool)
        if earlier.packed_versions and later.packed_versions:
            silent = earlier.versions[earlier_rows] == later.versions[rows]

        flipped = was["fingerprint"][:, 3] ^ now["fingerprint"][:, 3]
        candidates = {
            at: flip
            for at in np.flatnonzero(silent & (flipped > 0) & (flipped & (flipped - 1) == 0)).tolist()
            if (flip := _flip(layout.tensors[rows[at]], was[at], now[at], later.scope))
        }
        written = np.ones(len(rows), bool)
        written[list(candidates)] = False
        flips = []
        if candidates:
            writes, ago = history["silent"][slots], self._checks - history["silent_at"][slots]
            familiar = (writes >= _HABITUAL_WRITES) | ((writes > 0) & (ago <= _RECENT_CHECKS))
            fresh = ~familiar & silent
            is_sweep = fresh.sum() >= _SWEEP_TENSORS and 2 * (fresh & written).sum() > fresh.sum()
            writes_widely = self._writes_widely(layout, later, rows[written & silent])
            for at, flip in candidates.items():
                if is_sweep or familiar[at] or (writes_widely and not flip.is_beyond_rounding):
                    # A bad cell errs in the same bit again. The job's rounding does that in low bits only.
                    written[at] = not (flip.is_beyond_rounding and flip in self._doubted)
                    self._doubted[flip] = True
                if not written[at]:
                    flips.append(flip)
        history["changed_at"][slots] = self._checks
        history["silent"][slots[written & silent]] += 1
        history["silent_at"][slots[written & silent]] = self._checks
        return slots[written], flips

    def _writes_widely(self, layout: Layout, table: TensorTable, written_rows: np.ndarray) -> bool:
        """As sharpness-aware training does: on this step, or on most."""
        written = 2 * self._history["silent"][layout.slots] > self._checks
        written[written_rows] = True
        count = int((written & (table.stats["count"] > 1)).sum())
        return count >= _MANY_TENSORS or count > _LARGE_SHARE * len(written)


def _flip(tensor: TensorInfo, was: np.void, now: np.void, scope: str) -> Flip | None:
    """Set when exactly one bit changed, with no sign of a deliberate write."""
    count = int(now["count"])
    # Clamping a bf16 scalar, such as a temperature, often changes exactly one bit.
    is_scalar = count == 1 and not tensor.shard
    if scope != STATE_BEFORE and (is_scalar or (count > 1 and _is_clamp(tensor, was, now))):
        return None
    change = locate(was["fingerprint"], now["fingerprint"], tensor.dtype, count)
    return Flip(tensor, change.element, change.bits[0]) if change and len(change.bits) == 1 else None


def _is_clamp(tensor: TensorInfo, was: np.void, now: np.void) -> bool:
    """The extreme came back a little, to a number that a person would write."""
    precision = _FLOATS[tensor.dtype][0] if tensor.dtype in _FLOATS else 0.0
    # In 16 bits, many values lie close to a number of two digits by chance.
    digits = 1 if precision > 1e-4 else 2
    return any(
        sign * now[end] < sign * was[end]
        and math.isclose(now[end], was[end], rel_tol=0.1)
        and math.isclose(now[end], float(f"{now[end]:.{digits}g}"), rel_tol=precision / 2)
        for end, sign in (("max", 1), ("min", -1))
    )
