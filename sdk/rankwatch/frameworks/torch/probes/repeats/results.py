"""Compares the two results of each replay of a step. On a GPU, the device does so while the host goes on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankwatch.frameworks.torch.probes.repeats.origin import in_backward
from rankwatch.frameworks.torch.probes.repeats.sampling import Lane
from rankwatch.frameworks.torch.probes.repeats.second_run import surely_equal
from rankwatch.schema.integrity import Difference, Outcome, ReplayedKernel
from rankwatch.tensors import Measurement, measure
from rankwatch.tensors.device import all_done, record_event, seconds_between
from rankwatch.tensors.watched import dtype_name

# The operator, its dtype, and the shapes of its factors.
Kernel = tuple[str, str, tuple[tuple[int, ...], ...]]

_MAX_PENDING = 4096
_MAX_DIFFERENCES = 8


class _Comparison(NamedTuple):
    kernel: Kernel
    # Of each pair of results in turn.
    measurement: Measurement
    dtypes: list[str]
    is_block: bool
    module: str
    in_backward: bool


class Results:
    def __init__(self, running_module: Callable[[], str]) -> None:
        self._running_module = running_module
        self._kernels: dict[Kernel, ReplayedKernel] = {}
        self._pending: list[_Comparison] = []
        self._timed: list[tuple[Lane, Any, Any]] = []
        self.count = self.whole_count = 0
        self.device = ""
        self.has_difference = False

    @property
    def has_room(self) -> bool:
        return len(self._pending) < _MAX_PENDING

    @property
    def pending(self) -> int:
        return len(self._pending)

    def start(self, factor: torch.Tensor) -> Any:
        """Before the second run. What it returns goes to `compare`."""
        self.device = str(factor.device)
        return None if factor.is_cpu else record_event(factor.device, timed=True)

    def compare(
        self, kernel: Kernel, pairs: list[tuple[Any, Any]], is_block: bool, lane: Lane, started: Any
    ) -> None:
        if all(surely_equal(*pair) for pair in pairs):
            self._tally(kernel).agreed += 1
        else:
            measurement = measure([each for pair in pairs for each in pair])
            if started is not None:
                self._timed.append((lane, started, record_event(pairs[0][0].device, timed=True)))
            if measurement.skipped:
                return
            dtypes = [dtype_name(first.dtype) for first, _ in pairs]
            comparison = _Comparison(
                kernel, measurement, dtypes, is_block, self._running_module(), in_backward()
            )
            if started is None:
                self._judge(comparison)
            else:
                self._pending.append(comparison)
        self.count += 1
        self.whole_count += not is_block

    def ready(self) -> bool:
        is_timed = all_done([ended for _, _, ended in self._timed])
        return is_timed and all(each.measurement.ready() for each in self._pending)

    def finish(self) -> tuple[list[ReplayedKernel], float]:
        """Once `ready`, on any thread. Also gives the device's time."""
        for comparison in self._pending:
            self._judge(comparison)
        device_s = 0.0
        for lane, started, ended in self._timed:
            (seconds,) = seconds_between(started, [ended])
            lane.note_cost(seconds)
            device_s += seconds
        return list(self._kernels.values()), device_s

    def _tally(self, kernel: Kernel) -> ReplayedKernel:
        if kernel not in self._kernels:
            self._kernels[kernel] = ReplayedKernel(*kernel)
        return self._kernels[kernel]

    def _judge(self, comparison: _Comparison) -> None:
        tally = self._tally(comparison.kernel)
        outcomes = list(map(Outcome.of, comparison.measurement.stats()))
        for dtype, first, second in zip(comparison.dtypes, outcomes[::2], outcomes[1::2], strict=True):
            if first.fingerprint != second.fingerprint:
                self.has_difference = True
                tally.differed += 1
                if len(tally.differences) < _MAX_DIFFERENCES:
                    tally.differences.append(
                        Difference(
                            first,
                            second,
                            dtype,
                            comparison.module,
                            comparison.in_backward,
                            comparison.is_block,
                        )
                    )
                return
        tally.agreed += 1
