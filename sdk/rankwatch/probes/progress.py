"""Keeps the rank's progress page, but for the phase, and answers the agent's requests for a stack."""

import faulthandler
import os
import re
import signal
from pathlib import Path
from threading import get_ident
from time import time_ns

import psutil

from rankwatch.liveness import uncaught
from rankwatch.liveness.page import (
    ASKED,
    CLOSED,
    FAILURE,
    HEADER,
    KEPT_STEPS,
    PHASE,
    PHASE_CODES,
    PROGRESS_NS,
    RING,
    SNAPSHOT,
    STEP,
    STEPS_DONE,
    TAKES_SIGNAL,
    THREAD,
    WATCHED,
    Header,
    Page,
    Snapshot,
)
from rankwatch.liveness.signals import open_signal_pipe
from rankwatch.liveness.stacks import live_stack
from rankwatch.schema.liveness import EVALUATION, RankEnd
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.core import AGENT, DIR
from rankwatch.settings.liveness import HANG_SECONDS

_COVERS = "hangs and killed ranks"
_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)


class Progress(Probe):
    name = "progress"
    takes_signals = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._page: Page | None = None
        self._words = recorder.progress
        self._answered = 0
        self._takes_signal = self._failed = False
        self._evaluated_ns = 0

    def start(self) -> None:
        settings, placement = self.recorder.settings, self.recorder.rank.placement
        meeting = os.environ.get("MASTER_PORT") or os.getppid()
        self._header = Header(
            rank=placement.rank,
            pid=os.getpid(),
            process_start_ns=int(psutil.Process().create_time() * 1e9),
            created_ns=time_ns(),
            launch=f"{meeting} {placement.restarts} {placement.node_rank} {placement.world_size}",
            runs_dir=os.fsencode(os.path.realpath(os.path.expanduser(settings[DIR]))),
            hang_seconds=settings[HANG_SECONDS],
            collective_timeout_s=self.recorder.runtime.collective_timeout_s(),
            interactive=uncaught.is_interactive(),
            signal_pipe=None if uncaught.is_interactive() else open_signal_pipe(),
        )
        try:
            self._page = Page.create(self._header)
        except OSError as error:
            self.recorder.coverage.skip(_COVERS, f"no progress page: {error}")
            return
        self._words = self._page.words
        self.recorder.use_progress_page(self._page.words)
        self._words[STEP], self._words[THREAD] = self.recorder.step.number, get_ident()
        if not self.takes_signals:
            return
        caught = _caught_signals()
        if signal.SIGURG not in caught:
            faulthandler.register(signal.SIGURG, self._page.descriptor)
            self._words[TAKES_SIGNAL] = self._takes_signal = True
        # A JVM, for one, handles these signals as part of its normal work.
        if caught.isdisjoint(_FATAL_SIGNALS):
            faulthandler.enable(self._page.descriptor)

    def evaluation(self) -> None:
        words, now_ns = self._words, time_ns()
        if words[PHASE] == PHASE_CODES[EVALUATION]:
            self.recorder.step.add_seconds(EVALUATION, (now_ns - self._evaluated_ns) / 1e9)
        words[PROGRESS_NS] = self._evaluated_ns = now_ns
        words[PHASE] = words[PHASE] or PHASE_CODES[EVALUATION]

    def step_end(self, step: Step) -> None:
        words = self._words
        done = words[STEPS_DONE]
        at = RING + done % KEPT_STEPS * 3
        words[at], words[at + 1] = step.number, step.start_ns
        words[at + 2] = words[PROGRESS_NS] = time_ns()
        words[PHASE], words[STEP], words[STEPS_DONE], words[THREAD] = (
            0,
            step.number + 1,
            done + 1,
            get_ident(),
        )

    def background(self) -> None:
        # Threads that are no daemons can keep a rank that has raised from ever reaching `close`.
        self._note_failure()
        if not (page := self._page):
            return
        if self._header.source is None and (identity := self.recorder.identity):
            self._header.source = identity.source
            page.write(HEADER, self._header)
            self._header.info = self.recorder.rank.info(identity)
            page.write(HEADER, self._header)
        if not page.words[STEPS_DONE]:
            # A run that resumes learns its count during the first step.
            page.words[STEP] = self.recorder.step.number
        self._note_coverage()
        # A handler that the user installs later may take the signal as an order to stop.
        page.words[TAKES_SIGNAL] = self._takes_signal and signal.getsignal(signal.SIGURG) == signal.SIG_DFL
        if (asked := page.words[ASKED]) != self._answered:
            self._answered = asked
            stack, runtime = live_stack(page.words[THREAD]), self.recorder.runtime
            page.write(SNAPSHOT, Snapshot(asked, stack, runtime.collectives(), runtime.device_place()))

    def close(self) -> None:
        self._note_failure()
        self._note_coverage()
        self._words[CLOSED] = True
        # A sidecar that is still starting will come for the page of a rank that failed.
        if self._page and (not self._failed or self.recorder.settings[AGENT]):
            self._page.path.unlink(missing_ok=True)

    def _note_coverage(self) -> None:
        if self._words[WATCHED]:
            self.recorder.coverage.unskip(_COVERS)
        elif self._page and self.recorder.settings[AGENT]:
            self.recorder.coverage.skip(_COVERS, "RANKWATCH_AGENT is not an agent of this user on this node")

    def _note_failure(self) -> None:
        if self._failed or not (error := uncaught.uncaught_exception()):
            return
        self._failed = True
        end = RankEnd(
            cause="exception",
            detail=uncaught.summary(error),
            out_of_memory=uncaught.is_out_of_memory(error),
            time_ns=time_ns(),
            step=self.recorder.step.number,
            last_progress_ns=self._words[PROGRESS_NS],
            stack=uncaught.raised_at(error),
            last_steps=self._page.last_steps() if self._page else [],
        )
        # Both ways: a launcher may end this process before the record is out, and the agent may be remote.
        if self._page:
            self._page.write(FAILURE, end)
        self.recorder.emit(end)


def _caught_signals() -> set[int]:
    """Handlers that native code has installed are unknown to the `signal` module."""
    status = Path("/proc/self/status")
    found = re.search(rb"SigCgt:\s*(\w+)", status.read_bytes()) if status.exists() else None
    if not found:
        return set(signal.valid_signals())
    return {number for number in signal.valid_signals() if int(found[1], 16) >> (number - 1) & 1}
