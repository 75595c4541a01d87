"""The time that JAX spends tracing, lowering and compiling."""

from typing import Any

import jax
from jax._src.core import trace_state_clean

from rankwatch.safety.guard import guarded
from rankwatch.schema.liveness import COMPILE
from rankwatch.session.session import Session

_EVENTS = "/jax/core/compile/"
_BACKEND_EVENT = f"{_EVENTS}backend_compile_duration"
# Every operation outside a compiled function is compiled too, once, in far less than this.
_MIN_SPAN_S = 0.1


def time_compilations(session: Session) -> None:
    @guarded("the compile time")
    def on_span(event: str, start_s: float, end_s: float, fun_name: str = "", **_: Any) -> None:
        # The trace of an inner function lies within that of the outer one.
        if not event.startswith(_EVENTS) or "rankwatch_" in fun_name or not trace_state_clean():
            return
        if session.exporter is not None:
            session.step.add_seconds(COMPILE, end_s - start_s)
        if event == _BACKEND_EVENT and end_s - start_s >= _MIN_SPAN_S:
            session.record_span(
                "jax.compile", int(start_s * 1e9), session.step.number, {"function": fun_name}
            )

    jax.monitoring.register_event_time_span_listener(on_span)
