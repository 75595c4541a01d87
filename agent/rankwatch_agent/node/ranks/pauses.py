"""Notices that a rank has stopped making progress, and finds out where it stands."""

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Iterator

import psutil
from msgspec.structs import replace

from rankwatch.liveness.limit import pause_limit_s
from rankwatch.liveness.page import (
    ASKED,
    CLOSED,
    PROGRESS_NS,
    SNAPSHOT,
    STEP,
    STEPS_DONE,
    TAKES_SIGNAL,
    THREAD,
    Header,
    Page,
    Snapshot,
)
from rankwatch.liveness.stacks import dumped_stacks, is_standard_library, with_code
from rankwatch.schema.liveness import Frame, RankPause, RankResumed
from rankwatch.schema.steps import DATA

_RECENT_S = 3600.0
# A rank's export thread looks at its page once a second.
_ANSWER_S = 3.0
# One look cannot tell a rank that stands still from one that is at work.
_LOOKS = 3
_MAX_WORKERS = 16
_DUMP_WAIT_S = 3.0


def hang_limit_s(header: Header, slowest_pause_s: float | None) -> float:
    return pause_limit_s(header.hang_seconds, header.collective_timeout_s, slowest_pause_s)


class Pauses:
    def __init__(self, page: Page, header: Header) -> None:
        self._page = page
        self._header = header
        self._clock_s = 0.0
        self._progress_ns, self._steps = page.words[PROGRESS_NS], page.words[STEPS_DONE]
        self._progress_s = self._step_s = min(self._progress_ns / 1e9 - time.time(), 0.0)
        self._recent: deque[tuple[float, float]] = deque()
        self._samples: _PauseSamples | None = None
        self._reported_s: float | None = None

    def poll(self, elapsed_s: float) -> Iterator[RankPause | RankResumed]:
        self._clock_s += elapsed_s
        if self._note_progress() and self._reported_s is not None:
            self._reported_s = None
            yield RankResumed()
        page = self._page
        if page.words[CLOSED] or (self._header.interactive and not page.phase):
            return
        slowest_s = max((length_s for _, length_s in self._recent), default=0.0)
        limit_s = hang_limit_s(self._header, slowest_s if self._steps else None)
        if self._clock_s - self._step_s < limit_s / 4:
            return
        pause = RankPause(
            time_ns=time.time_ns(),
            step=page.words[STEP],
            phase=page.phase,
            idle_s=self._clock_s - self._progress_s,
            limit_s=limit_s,
            limit_is_auto=self._header.hang_seconds == "auto",
            collective_timeout_s=self._header.collective_timeout_s,
            state="moving",
        )
        if pause.idle_s >= limit_s / 4:
            self._samples = self._samples or _PauseSamples(page, self._header.pid)
            report = self._samples.advance(pause)
        else:
            # Ranks that wait for this one must be known to wait for a rank that is at work.
            report = pause if self._clock_s - (self._reported_s or self._step_s) >= limit_s / 2 else None
        if report:
            self._reported_s = self._clock_s
            yield report

    def _note_progress(self) -> bool:
        """Returns whether what was last reported is over."""
        progress_ns, steps = self._page.words[PROGRESS_NS], self._page.words[STEPS_DONE]
        is_over = False
        if progress_ns != self._progress_ns:
            if self._steps and (length_s := self._clock_s - self._progress_s) >= 1:
                self._recent.append((self._clock_s, length_s))
            while self._recent and self._clock_s - self._recent[0][0] > _RECENT_S:
                self._recent.popleft()
            is_over, self._samples = self._samples is not None, None
            self._progress_ns, self._progress_s = progress_ns, self._clock_s
        if steps != self._steps:
            is_over, self._steps, self._step_s = True, steps, self._clock_s
        return is_over


class _PauseSamples:
    """The looks at a rank during one pause. Times are seconds into the pause."""

    def __init__(self, page: Page, pid: int) -> None:
        self._page = page
        self._pid = pid
        self._asked_s: float | None = None
        self._next_look_s = self._next_report_s = 0.0
        self._moved_s: float | None = None
        self._looks = 0
        self._latest = Snapshot(0, [], [])

    def advance(self, pause: RankPause) -> RankPause | None:
        idle_s, limit_s = pause.idle_s, pause.limit_s
        self._look(idle_s)
        if idle_s < max(self._next_report_s, limit_s / 2):
            return None
        if self._is_stopped():
            report = replace(pause, state="stopped")
        elif self._asked_s is not None and idle_s - self._asked_s > _ANSWER_S:
            # A signal can cut a sleep in native code short, so it is the last resort.
            stacks = self._dump([self._pid], self._page.words[THREAD]) if idle_s >= limit_s else []
            report = replace(pause, state="silent", stack=stacks[0] if stacks else [])
        elif self._looks >= _LOOKS and self._latest.stack:
            is_moving = self._moved_s is not None and idle_s - self._moved_s < max(limit_s / 2, idle_s / 4, 3)
            stuck_on_input = pause.phase == DATA and not is_moving and idle_s >= limit_s
            report = replace(
                pause,
                state="moving" if is_moving else "still",
                stack=with_code(self._latest.stack),
                collectives=self._latest.collectives or [],
                device=self._latest.device,
                worker_stacks=self._worker_stacks() if stuck_on_input else [],
            )
        else:
            return None
        self._next_report_s = limit_s if idle_s < limit_s else idle_s + max(idle_s / 16, 0.5)
        return report

    def _look(self, idle_s: float) -> None:
        words = self._page.words
        if self._asked_s is not None and (seen := self._page.read(SNAPSHOT)) and seen.asked == words[ASKED]:
            if self._looks and (seen.collectives is None or _place(seen) != _place(self._latest)):
                self._moved_s = idle_s
            self._latest, self._asked_s, self._next_look_s = seen, None, idle_s * 1.02
            self._looks += 1
        if self._asked_s is None and idle_s >= self._next_look_s:
            words[ASKED] += 1
            self._asked_s = idle_s

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def _worker_stacks(self) -> list[list[Frame]]:
        """A fork has its parent's command line, and inherits its signal handler."""
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(self._pid)
            own = rank.as_dict(["cmdline"])
            forks = [child.pid for child in rank.children() if child.as_dict(["cmdline"]) == own]
            return self._dump(forks[:_MAX_WORKERS], None)
        return []

    def _dump(self, pids: list[int], thread: int | None) -> list[list[Frame]]:
        """One after another, since they write to the same file."""
        page, deadline = self._page, time.monotonic() + _DUMP_WAIT_S
        start = page.dumps_end()
        for pid in pids if page.words[TAKES_SIGNAL] else ():
            before = seen = page.dumps_end()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGURG)
            while time.monotonic() < deadline:
                time.sleep(0.05)
                seen, earlier = page.dumps_end(), seen
                if before < seen == earlier:
                    break
        return [with_code(stack) for stack in dumped_stacks(page.dumps(start), thread)]


def _place(snapshot: Snapshot) -> object:
    """A loop that spins in one function goes nowhere, nor does one that polls through Python's library."""
    frames = [(frame.file, frame.function) for frame in snapshot.stack if not is_standard_library(frame)]
    return frames, snapshot.collectives, snapshot.device
