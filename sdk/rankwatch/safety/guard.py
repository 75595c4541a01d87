"""The one guard between our code and the user's training."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rankwatch.safety.scrub import scrub_text

P = ParamSpec("P")
T = TypeVar("T")

# Part -> the error that switched it off, in short and in full.
disabled: dict[str, str] = {}
tracebacks: dict[str, str] = {}
# Set from the `strict` setting; the variable alone serves until the settings are read.
strict = os.environ.get("RANKWATCH_STRICT", "").strip().lower() in ("1", "true", "yes", "on")

_warned: set[str] = set()
# Without these parts no record reaches the run folder.
_CARRIERS = ("rankwatch", "the export", "the export at exit")
_MAX_FRAMES = 30
_MAX_CAUSES = 2


def set_strict(value: bool) -> None:
    global strict
    strict = value


def say(line: str) -> None:
    """One write to descriptor 2: it takes no lock that a fork could inherit, and cannot fail the job."""
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="replace"))


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        say(f"rankwatch: {scrub_text(message)}")


def fail(part: str, error: Exception) -> None:
    """Switch `part` off after an error of ours."""
    if strict:
        raise error
    tracebacks[part], disabled[part] = _traceback(error), _summary(error)
    where = "RANKWATCH_STRICT=1 shows" if part in _CARRIERS else "the run folder's *.errors.txt gets"
    warn_once(
        f"{part} is switched off after an error; training is not affected ({disabled[part]}); "
        f"{where} the traceback"
    )


def _summary(error: BaseException) -> str:
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    return _clean(" ".join(text.split()))


def _traceback(error: BaseException, causes: int = _MAX_CAUSES) -> str:
    """Not by the `traceback` module, which reads source files and imports on first use."""
    places, entry = [], error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        places.append(f'  File "{code.co_filename}", line {entry.tb_lineno}, in {code.co_name}')
        entry = entry.tb_next
    if len(places) > _MAX_FRAMES:
        places[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2] = ["  ..."]
    text = "\n".join(["Traceback (most recent call last):", *map(_clean, places), _summary(error)])
    cause = error.__cause__ or error.__context__
    return f"{_traceback(cause, causes - 1)}\nThat led to:\n{text}" if causes and cause is not None else text


def _clean(line: str) -> str:
    # A lone surrogate, as from an undecodable path, cannot be packed.
    return scrub_text(line).encode(errors="backslashreplace").decode()[:300]


def guarded(part: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """For every function of ours that the user's code ends up calling. Gives None once `part` has failed."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if part in disabled:
                return None
            try:
                return function(*args, **kwargs)
            except Exception as error:
                fail(part, error)
                return None

        return call

    return decorate
