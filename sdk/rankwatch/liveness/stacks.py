"""Python stacks, innermost frame first: from live frames, or from what faulthandler wrote."""

import linecache
import os
import re
from collections.abc import Iterable

import msgspec

from rankwatch.safety.scrub import scrub_text
from rankwatch.safety.user_text import packable
from rankwatch.schema.liveness import Frame

_MAX_FRAMES = 80
_MAX_CHARS = 160
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD = re.compile(r"/lib(64)?/python\d|^<(?!string>|stdin>)")
_DUMPED_THREAD = re.compile(r"^(Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def stack_of(frames: Iterable[tuple[str, int | None, str]]) -> list[Frame]:
    """From (file, line, function), innermost first. Our own wrappers are left out."""
    stack = [
        Frame(packable(file[-_MAX_CHARS:]), line or 0, packable(function[:_MAX_CHARS]))
        for file, line, function in frames
        if not file.startswith(_OURS)
    ]
    if len(stack) > _MAX_FRAMES:
        del stack[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return stack


def dumped_stacks(dump: str, thread: int | None = None) -> list[list[Frame]]:
    """The stacks of `thread`, or else of the threads that took the signal."""
    return [
        stack_of((file, int(line), function) for file, line, function in _DUMPED_FRAME.findall(frames))
        for current, ident, frames in _DUMPED_THREAD.findall(dump)
        if (current != "T" if thread is None else int(ident, 16) == thread)
    ]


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
