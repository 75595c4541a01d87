"""Python stacks, innermost frame first: from live frames, or from what faulthandler wrote."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable

import msgspec

from rankwatch.safety.scrub import scrub_text
from rankwatch.safety.user_text import packable
from rankwatch.schema.liveness import Frame

# A thread whose innermost frame is in here waits for other ranks.
WAITING_CODE = re.compile(r"/torch/distributed/(distributed_c10d|rendezvous|utils)\.py$")

_MAX_FRAMES = 80
_MAX_CHARS = 160
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = re.compile(r"/lib(64)?/python\d|^<(?!string>|stdin>)")
_Place = tuple[str, int | None, str]
_DUMPED_THREAD = re.compile(r"^(Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def stack_of(frames: Iterable[_Place]) -> list[Frame]:
    """From (file, line, function), innermost first. Our own wrappers are left out."""
    stack = [
        Frame(packable(file[-_MAX_CHARS:]), line or 0, packable(function[:_MAX_CHARS]))
        for file, line, function in frames
        if not file.startswith(_OURS)
    ]
    if len(stack) > _MAX_FRAMES:
        del stack[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return stack


def live_stack(thread: int) -> list[Frame]:
    threads: dict[int, list[_Place]] = {
        ident: [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_stack(top)
        ]
        for ident, top in sys._current_frames().items()
    }
    return _with_backward(threads.pop(thread, []), threads.values())


def dumped_stacks(dump: str, thread: int | None = None) -> list[list[Frame]]:
    """The stacks of `thread`, or else of the threads that took the signal."""
    chosen: list[list[_Place]] = []
    others: list[list[_Place]] = []
    for current, ident, frames in _DUMPED_THREAD.findall(dump):
        is_chosen = current != "T" if thread is None else int(ident, 16) == thread
        places = [(file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(frames)]
        (chosen if is_chosen else others).append([*places])
    return [_with_backward(places, () if thread is None else others) for places in chosen]


def _with_backward(own: list[_Place], others: Iterable[list[_Place]]) -> list[Frame]:
    """On a GPU, backward runs on a thread that Python did not start, while its caller waits."""
    if own and "/torch/autograd/" in own[0][0]:
        foreign = (places for places in others if places and not _is_pythons_own(places[-1]))
        own = max(foreign, key=len, default=[]) + own
    return stack_of(own)


def _is_pythons_own(outermost: _Place) -> bool:
    file, _, function = outermost
    return file.endswith("/threading.py") or function == "<module>"


def is_standard_library(frame: Frame) -> bool:
    return bool(_STANDARD.search(frame.file)) and not _INSTALLED.search(frame.file)


def users_frame(stack: list[Frame]) -> Frame | None:
    """The innermost frame outside libraries, or else the innermost of all."""
    own = (frame for frame in stack if not (_INSTALLED.search(frame.file) or _STANDARD.search(frame.file)))
    return next(own, next(iter(stack), None))


def with_code(stack: list[Frame]) -> list[Frame]:
    """Reads a source file, so it is for the agent, and for a rank that is failing anyway."""
    chosen = users_frame(stack)
    if chosen is None or not os.path.isfile(chosen.file):
        return stack
    code = scrub_text(linecache.getline(chosen.file, chosen.line).strip())[:_MAX_CHARS]
    return [msgspec.structs.replace(frame, code=code) if frame is chosen else frame for frame in stack]
