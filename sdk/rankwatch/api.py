"""The recording calls of the public API. When rankwatch is off they do nothing."""

import contextlib
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from rankwatch import startup
from rankwatch.safety.guard import guarded, warn_once

if TYPE_CHECKING:
    from rankwatch.session.session import Session


def watch(model_or_chunks: Any, optimizer: Any = None) -> None:
    """Say which model to watch, when it is not found or not named as you would name it.

    `model_or_chunks` is a module, or a list of virtual pipeline chunks. `optimizer` is an optimizer or a
    list of them; only those then end a step.
    """
    if session := _session():
        guarded("rankwatch.watch")(session.watch)(model_or_chunks, optimizer)


def step() -> None:
    """End the current step. From the first call on, steps end only here and not at optimizer updates."""
    if session := _session():
        guarded("rankwatch.step")(session.end_step_by_hand)()


def span(name: str) -> AbstractContextManager[None]:
    """Time a block as a span on the current step's trace: `with rankwatch.span("evaluate"): ...`."""
    session = _session()
    return _timed(session, name) if session else contextlib.nullcontext()


def event(name: str, /, **attrs: Any) -> None:
    """Record a log event on the current step's trace. Secrets in the attributes are scrubbed."""
    if session := _session():
        guarded("rankwatch.event")(session.record_event)(name, attrs)


def log(**metrics: Any) -> None:
    """Record numbers or one-element tensors with the current step. It never waits for the device."""
    if session := _session():
        for name in guarded("rankwatch.log")(session.log)(metrics) or ():
            warn_once(f"log({name}=...) is left out: it takes a number or a tensor of one element")


def findings() -> list[dict[str, Any]]:
    """The findings so far in this run, in the shape of `rankwatch findings --json`.

    It waits up to two seconds for the verdict on the last finished step, so do not call it on every step.
    """
    session = _session()
    found = guarded("rankwatch.findings")(session.await_findings)() if session else None
    return [finding.to_json() for finding in found or ()]


def _session() -> "Session | None":
    # A compiled function must not trace into us, and records nothing.
    compiler = sys.modules.get("torch.compiler")
    if compiler is not None and compiler.is_compiling():
        return None
    session = startup.session()
    return session if session and session.is_open else None


@contextlib.contextmanager
def _timed(session: "Session", name: str) -> Iterator[None]:
    start_ns, started_in, failure = time.time_ns(), session.step.number, None
    try:
        yield
    except Exception as error:
        failure = type(error).__name__
        raise
    finally:
        guarded("rankwatch.span")(session.record_span)(name, start_ns, step=started_in, error=failure)
