"""Adds to each step the time that it lost to garbage collection, to compilation and to a crowded CPU.

The readings of memory and of the job's pace share its period.
"""

import contextlib
import functools
import gc
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable

from rankwatch.probes.cpu_wait import CpuWait
from rankwatch.probes.memory import HostMemory
from rankwatch.probes.stack_sampling import StackSampling
from rankwatch.schema.liveness import COMPILE, EVALUATION, GC
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

# A reading costs tens of microseconds, so short steps share one. It goes to the last of them.
_SHORTEST_PERIOD_NS = 40_000_000
# Memory is read with every period at first, so that a short job shows a trend too.
_OPENING_PERIODS, _MEMORY_PERIOD_NS = 128, 250_000_000


class LostTime(Probe):
    name = "lost time"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._collected_s = deque([0.0], maxlen=1)
        self._on_collection = _collection_timer(self._collected_s)
        self._stacks = StackSampling(recorder)
        self._gc_s = 0.0
        self._compile_ns = self._due_ns = self._memory_due_ns = self._periods = 0

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)
        self._cpu_wait = CpuWait(self.recorder)
        self._memory = HostMemory(self.recorder)

    def step_end(self, step: Step) -> None:
        if (now_ns := time.monotonic_ns()) < self._due_ns:
            return
        self._due_ns = now_ns + _SHORTEST_PERIOD_NS
        # The total is far below zero while another thread collects.
        if (gc_s := self._collected_s[0]) > self._gc_s:
            step.add_seconds(GC, gc_s - self._gc_s)
            self._gc_s = gc_s
        self._cpu_wait.add_to(step)
        self._stacks.note(step, now_ns)
        if now_ns >= self._memory_due_ns:
            self._periods += 1
            self._memory_due_ns = now_ns + _MEMORY_PERIOD_NS * (self._periods > _OPENING_PERIODS)
            self._memory.add_to(step)
        if (compile_ns := self.recorder.runtime.compile_ns()) > self._compile_ns:
            step.add_seconds(COMPILE, (compile_ns - self._compile_ns) / 1e9)
        self._compile_ns = compile_ns

    def evaluation(self) -> None:
        """Marks the step also where a single call is too little to be timed."""
        self.recorder.step.add_seconds(EVALUATION, 0.0)

    def close(self) -> None:
        self._stacks.close()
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
