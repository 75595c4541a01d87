"""Samples the training thread's stack for two seconds at a time, when there is something to explain."""

import functools
import math
import os
import sys
import threading
import time
from collections import Counter, deque
from types import FrameType

from rankwatch.liveness.page import PHASE, PHASES
from rankwatch.liveness.stacks import is_standard_library, stack_of, users_frame
from rankwatch.safety.guard import guarded
from rankwatch.schema.causes import Place, StackSamples
from rankwatch.schema.liveness import Frame
from rankwatch.schema.steps import BACKWARD, FORWARD
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

_PART = "the stack sampling"
_PARTS, _PART_S, _PART_STEPS, _LONGEST_PART_S = 2, 1.0, 3, 120.0
_SHORTEST_INTERVAL_S = 0.01
_MAX_PLACES = 12
# A burst is set off by this many periods in a row that are so much slower than the usual ones.
_SLOW_PERIODS, _SLOWER = 5, 1.2
# Or by this share of a step, of at least this long, that lies between its phases.
_UNATTRIBUTED, _LEAST_GAP_S = 0.2, 0.01
_REST_S = 30.0
_FIRST_STEP, _STEPS_APART = 8, 1024
_TORCH = f"{os.sep}torch{os.sep}"


class StackSampling:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._latest: deque[float] = deque(maxlen=_SLOW_PERIODS)
        self._usual_s = math.inf
        self._noted = (0, 0)
        self._next_step = _FIRST_STEP
        self._sampled = (-math.inf, 0.0)
        self._thread: threading.Thread | None = None
        self._closing = False

    def note(self, step: Step, now_ns: int) -> None:
        """At the end of a step, every few hundredths of a second."""
        done = self._recorder.steps_done
        (done_then, then_ns), self._noted = self._noted, (done, now_ns)
        if done <= done_then:
            return
        self._latest.append((now_ns - then_ns) / 1e9 / (done - done_then))
        step_s = min(self._latest)
        # It falls at once, and takes a lasting rise for usual after some hundred periods.
        self._usual_s = min(step_s * 1.05, self._usual_s * 1.002)
        sampled_s, sampled_step_s = self._sampled
        is_due = step_s > _SLOWER * self._usual_s and (
            now_ns / 1e9 - sampled_s > _REST_S or step_s > _SLOWER * sampled_step_s
        )
        if done >= self._next_step:
            self._next_step = min(1 << done.bit_length(), (done // _STEPS_APART + 1) * _STEPS_APART)
            is_due |= self._has_hidden_waits() or _has_gaps(step)
        if is_due and not (self._thread and self._thread.is_alive()):
            self._sampled = now_ns / 1e9, step_s
            run = functools.partial(guarded(_PART)(self._sample), threading.get_ident(), step_s)
            self._thread = threading.Thread(target=run, name="rankwatch-stacks", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closing = True
        if self._thread:
            self._thread.join(4 * _SHORTEST_INTERVAL_S)

    def _has_hidden_waits(self) -> bool:
        """Sharded ranks wait for each other inside their passes. On a GPU the host does not."""
        recorder = self._recorder
        is_sharded = getattr(recorder.source, "gathers_weights", False)
        return is_sharded and recorder.rank.placement.world_size != 1 and recorder.rank.device == "cpu"

    def _sample(self, thread: int, step_s: float) -> None:
        recorder, interval_s = self._recorder, max(_SHORTEST_INTERVAL_S, step_s / 32)
        for _ in range(_PARTS):
            first_step, done, began_s = recorder.step.number, recorder.steps_done, time.monotonic()
            seen: Counter[tuple[int, tuple[tuple[str, int, str], ...]] | None] = Counter()
            while not self._closing and (elapsed_s := time.monotonic() - began_s) < _LONGEST_PART_S:
                if elapsed_s >= _PART_S and recorder.steps_done - done >= _PART_STEPS:
                    break
                # Uneven, so as not to keep step with the loop.
                time.sleep(interval_s * (0.5 + seen.total() * 0.618 % 1))
                frames = _frames(sys._current_frames().get(thread))
                seen[
                    None
                    if recorder.runtime.is_in_collective(file for file, _, _ in frames)
                    else (recorder.progress[PHASE], frames)
                ] += 1
            samples, waiting = seen.total(), seen.pop(None, 0)
            places: Counter[tuple[str, Frame]] = Counter()
            for key, count in seen.items():
                if key and (frame := _telling_frame(stack_of(key[1]))):
                    places[PHASES[key[0]], frame] += count
            if samples:
                commonest = [
                    Place(phase, frame, count) for (phase, frame), count in places.most_common(_MAX_PLACES)
                ]
                recorder.emit(
                    StackSamples(
                        first_step=first_step,
                        step=recorder.step.number,
                        samples=samples,
                        waiting=waiting,
                        places=commonest,
                    )
                )


def _telling_frame(stack: list[Frame]) -> Frame | None:
    """The user's line, unless that only starts a trainer: then the innermost outside torch and Python."""
    own = users_frame(stack)
    inside = stack[: stack.index(own)] if own else []
    if any(each.file.endswith(f"{os.sep}trainer.py") for each in inside):
        return next((each for each in inside if not (_TORCH in each.file or is_standard_library(each))), own)
    return own


def _has_gaps(step: Step) -> bool:
    phases = step.phases
    if not {FORWARD, BACKWARD} <= {name for name, _, _ in phases}:
        return False
    gaps_s = (phases[-1][2] - phases[0][1] - sum(end - start for _, start, end in phases)) / 1e9
    return gaps_s >= max(_LEAST_GAP_S, _UNATTRIBUTED * (phases[-1][2] - step.start_ns) / 1e9)


def _frames(frame: FrameType | None) -> tuple[tuple[str, int, str], ...]:
    """Without the frames themselves, which hold the job's tensors."""
    found = []
    while frame:
        found.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(found)
