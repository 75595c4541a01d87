"""Adds to each step the time that it lost to garbage collection, to compilation and to a crowded CPU."""

import contextlib
import functools
import gc
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable

from rankwatch.probes.cpu_wait import CpuWait
from rankwatch.schema.liveness import COMPILE, GC
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

# A reading costs tens of microseconds, so short steps share one. It goes to the last of them.
_SHORTEST_PERIOD_NS = 40_000_000


class LostTime(Probe):
    name = "lost time"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._collected_s = deque([0.0], maxlen=1)
        self._on_collection = _collection_timer(self._collected_s)
        self._cpu_wait: CpuWait | None = None
        self._gc_s = 0.0
        self._compile_ns = self._due_ns = 0

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)
        # It serves only to compare ranks.
        if self.recorder.rank.placement.world_size != 1:
            self._cpu_wait = CpuWait(self.recorder)

    def step_end(self, step: Step) -> None:
        if (now_ns := time.monotonic_ns()) < self._due_ns:
            return
        self._due_ns = now_ns + _SHORTEST_PERIOD_NS
        # The total is far below zero while another thread collects.
        if (gc_s := self._collected_s[0]) > self._gc_s:
            step.add_seconds(GC, gc_s - self._gc_s)
            self._gc_s = gc_s
        if self._cpu_wait:
            self._cpu_wait.add_to(step)
        if (compile_ns := self.recorder.runtime.compile_ns()) > self._compile_ns:
            step.add_seconds(COMPILE, (compile_ns - self._compile_ns) / 1e9)
        self._compile_ns = compile_ns

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)


def _collection_timer(total_s: deque[float]) -> Callable[[str, dict[str, int]], object]:
    """A callback for `gc` that runs no Python code: each call subtracts or adds the time, in turn.

    In a Python function the compiler would see a frame, and the exception from a signal handler, such as
    KeyboardInterrupt, would be raised there after a long collection and be lost. Multiplying long integers
    runs signal handlers too, hence the floats.
    """
    signed_s = map(operator.mul, itertools.cycle((-1.0, 1.0)), iter(time.perf_counter, None))
    advance = functools.partial(next, map(total_s.append, itertools.accumulate(signed_s)))

    class Timer:
        start = stop = property(advance)

    return functools.partial(getattr, Timer())
