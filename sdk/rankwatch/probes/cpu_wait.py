"""How long the training thread was ready to run and had no core. That time is no fault of its rank."""

import contextlib
import os

from rankwatch.schema.liveness import CPU_RUN, CPU_WAIT, INPUT_CPU_WAIT
from rankwatch.schema.steps import FORWARD
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

_CROWDED_NS = 5_000_000


class CpuWait(Probe):
    """Joins the session's probes only once the CPU is crowded, to time the wait before the forward pass."""

    name = "CPU wait"

    def __init__(self, recorder: Recorder) -> None:
        """On the training thread."""
        super().__init__(recorder)
        self._schedstat: int | None = None
        with contextlib.suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._run_ns = self._total_ns = 0
        self._run_ns, self._total_ns = self._read_ns()
        self._has_joined = self._awaits_forward = False

    def add_to(self, step: Step) -> None:
        """All waiting since the last call."""
        ran_ns, before_ns = self._run_ns, self._total_ns
        self._run_ns, self._total_ns = self._read_ns()
        step.add_seconds(CPU_RUN, (self._run_ns - ran_ns) / 1e9)
        step.add_seconds(CPU_WAIT, (self._total_ns - before_ns) / 1e9)
        self._awaits_forward = self._total_ns - before_ns > _CROWDED_NS
        # That part serves only to compare ranks.
        if self._awaits_forward and not self._has_joined and self.recorder.rank.placement.world_size != 1:
            self._has_joined = True
            self.recorder.add_probe("framework", self)

    def phase_begin(self, name: str) -> None:
        if self._awaits_forward and name == FORWARD:
            self._awaits_forward = False
            self.recorder.step.add_seconds(INPUT_CPU_WAIT, (self._read_ns()[1] - self._total_ns) / 1e9)

    def _read_ns(self) -> tuple[int, int]:
        """How long the thread has run, and how long it has waited to."""
        if self._schedstat is not None:
            try:
                ran, waited, *_ = os.pread(self._schedstat, 64, 0).split()
                return int(ran), int(waited)
            except OSError:
                # The thread that ran the first step has ended.
                self._schedstat = None
        return self._run_ns, self._total_ns
