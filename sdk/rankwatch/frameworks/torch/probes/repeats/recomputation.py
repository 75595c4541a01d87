"""Reads module outputs in forward, and again when activation checkpointing recomputes them.

Calls are not paired: a recomputed output must equal one of that module's forward outputs of the step. So it
serves any implementation of checkpointing, and any order of micro-batches.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rankwatch.frameworks.torch.module_calls import Call, Listener, outputs_of
from rankwatch.schema.integrity import Comparison, Outcome
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.tables import Readings
from rankwatch.tensors import Measurement

# Many micro-batches must not grow a step without bound.
_MAX_CALLS = 20_000


class Recomputation(Listener):
    def __init__(self, recomputed: set[str]) -> None:
        # The modules known to be recomputed, which it adds to. Only these are read in forward.
        self._recomputed = recomputed
        # Those whose recomputation was cut short, as the early stop does with a block's last module.
        self.unfinished: set[str] = set()
        self._first: list[Readings] = []
        self._second: list[tuple[Readings, bool]] = []

    @property
    def size(self) -> int:
        return len(self._second)

    def returned(self, call: Call, output: Any) -> None:
        if call.recomputing:
            self._recomputed.add(call.name)
            if self._first and len(self._first) < _MAX_CALLS and len(self._second) < _MAX_CALLS:
                self._second.append((Readings.of(outputs_of(call, output)), call.module.training))
        elif call.name in self._recomputed and len(self._first) < _MAX_CALLS:
            self._first.append(Readings.of(outputs_of(call, output)))

    def raised(self, call: Call) -> None:
        if call.recomputing:
            self.unfinished.add(call.name)

    def measurements(self) -> list[Measurement]:
        return [each.measurement for each in (*self._first, *(readings for readings, _ in self._second))]

    def comparisons(self) -> list[Comparison]:
        """On the export thread."""
        forward: dict[TensorInfo, list[Outcome]] = defaultdict(list)
        for readings in self._first:
            for info, outcome in _outcomes(readings):
                forward[info].append(outcome)
        again = [(*each, training) for readings, training in self._second for each in _outcomes(readings)]
        known = {(info, outcome.fingerprint) for info, outcomes in forward.items() for outcome in outcomes}
        repeated = {(info, outcome.fingerprint) for info, outcome, _ in again}

        comparisons = []
        for info, outcome, training in again:
            module, _, what = info.name.rpartition(":")
            comparison = Comparison(module, what, info.dtype, info.name if training else f"{info.name} eval")
            if (info, outcome.fingerprint) not in known:
                left = [first for first in forward[info] if (info, first.fingerprint) not in repeated]
                # With none left over, the forward call was made where it is not watched.
                if not left:
                    continue
                comparison.differing = min(left, key=lambda first: abs(first.norm - outcome.norm)), outcome
            comparisons.append(comparison)
        return comparisons


def _outcomes(readings: Readings) -> Iterator[tuple[TensorInfo, Outcome]]:
    for row, (info, stats) in enumerate(zip(readings.infos, readings.measurement.stats(), strict=True)):
        if row not in readings.measurement.skipped:
            yield info, Outcome.of(stats)
