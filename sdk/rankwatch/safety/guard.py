"""The one guard between our code and the user's training."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rankwatch.safety.scrub import scrub_text

P = ParamSpec("P")
T = TypeVar("T")

# Part -> the error that switched it off.
disabled: dict[str, str] = {}
# Set from the `strict` setting; the variable alone serves until the settings are read.
strict = os.environ.get("RANKWATCH_STRICT", "").strip().lower() in ("1", "true", "yes", "on")

_warned: set[str] = set()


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
    disabled[part] = scrub_text(" ".join(f"{type(error).__name__}: {error}".split()))[:300]
    warn_once(f"{part} is switched off after an error; training is not affected ({disabled[part]})")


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
