"""Divides one step's time among the parts of a model, by the clock of the device that it runs on."""

import bisect
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from rankwatch.frameworks.torch.probes.layers.chunks import Part
from rankwatch.tensors.device import all_done, record_event, seconds_between

# Thousands of micro-batches in one step must not grow it without bound.
_MAX_MARKS = 100_000


@dataclass
class Mark:
    """From here until the next mark, the work is this part's. None is a pause."""

    part: Part | None
    backward: bool
    # A device event, or seconds on the host.
    moment: Any
    # The number that autograd gives its next node.
    sequence: int


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = None if device.type == "cpu" else device
        self._marks: list[Mark] = []

    @property
    def overflowed(self) -> bool:
        return len(self._marks) >= _MAX_MARKS

    def switch(self, part: Part | None, backward: bool = False) -> Mark:
        moment = record_event(self._device, timed=True) if self._device else time.perf_counter()
        mark = Mark(part, backward, moment, torch._C._autograd._get_sequence_nr())
        if not self.overflowed:
            self._marks.append(mark)
        return mark

    def makers(self, sequences: list[int]) -> list[Part | None]:
        """The part whose forward made each of these autograd nodes."""
        forwards = [mark for mark in self._marks if not mark.backward]
        starts = [mark.sequence for mark in forwards]
        found = (bisect.bisect_right(starts, sequence) for sequence in sequences)
        return [forwards[after - 1].part if after else None for after in found]

    def ready(self) -> bool:
        return not self._device or all_done([mark.moment for mark in self._marks])

    def seconds(self) -> dict[tuple[Part | None, bool], float]:
        """By part, and by whether it was backward."""
        moments = [mark.moment for mark in self._marks]
        times = seconds_between(moments[0], moments) if self._device else moments
        totals: dict[tuple[Part | None, bool], float] = defaultdict(float)
        for mark, start, end in zip(self._marks, times, times[1:], strict=False):
            totals[mark.part, mark.backward] += max(end - start, 0.0)
        return totals
