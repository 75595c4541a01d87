"""Tells that no other Python thread is inside a torch operator: each stands in a call that only waits."""

import dis
import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType

# A thread whose innermost frame calls one of these is in the interpreter's own C code.
_WAITING_CALLS = frozenset(
    {"_accept", "acquire", "control", "get", "poll", "select", "sleep", "waitpid"}
    | {"read", "readinto", "readline", "recv", "recv_into", "recvfrom"}
)


def others_wait() -> bool:
    return all(_waits(frame.f_code, frame.f_lasti) for frame in _of_the_job(sys._current_frames()).values())


def call_if_others_wait(action: Callable[[], object]) -> bool:
    """`action` must be C code that keeps the GIL. No other thread runs between the last look and the call."""
    everyone = sys._current_frames()
    others = _of_the_job(everyone)
    places = [frame.f_lasti for frame in others.values()]
    if not all(_waits(frame.f_code, place) for frame, place in zip(others.values(), places, strict=True)):
        return False
    # Threads change only between bytecodes. These iterators are lazy, and the last line runs them all in C.
    pick = operator.itemgetter(threading.get_ident(), *others)
    now = itertools.chain(
        map(len, itertools.starmap(sys._current_frames, [()])),
        map(pick, itertools.starmap(sys._current_frames, [()])),
        map(operator.attrgetter("f_lasti"), others.values()),
    )
    before = [len(everyone), pick(everyone), *places]
    is_unchanged = map(all, [map(operator.eq, now, before)])
    try:
        return bool(list(itertools.starmap(action, itertools.compress([()], is_unchanged))))
    except KeyError:
        return False
    finally:
        # They hold this very frame, and through it the caller's tensors.
        everyone.clear()
        before.clear()


def _of_the_job(frames: dict[int, FrameType]) -> dict[int, FrameType]:
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("rankwatch-")}
    ours.add(threading.get_ident())
    return {ident: frame for ident, frame in frames.items() if ident not in ours}


@functools.lru_cache(maxsize=256)
def _waits(code: CodeType, offset: int) -> bool:
    """Whether the line at `offset` makes one call, to something that waits, and no `@` product."""
    spans = list(code.co_lines())
    line = next((line for start, end, line in spans if start <= offset < end), None)
    on_line = [
        each
        for each in dis.get_instructions(code)
        if any(start <= each.offset < end and other == line for start, end, other in spans)
    ]
    calls = sum(each.opname.startswith("CALL") for each in on_line)
    multiplies = any("MATRIX" in each.opname or each.argrepr in ("@", "@=") for each in on_line)
    names = {each.argval for each in on_line if isinstance(each.argval, str)}
    return calls == 1 and not multiplies and not names.isdisjoint(_WAITING_CALLS)
