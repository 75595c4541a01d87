"""Makes the spans of the job's own OpenTelemetry tracer children of the step in which they begin.

It wraps the SDK's `start_span` once the job imports that, and adds nothing to a step. Making the step the
current span would not do: steps end inside the job's `with` blocks, which then restore an earlier one.
"""

import functools
import inspect
import sys
import time
from types import ModuleType
from typing import Any

from rankwatch.safety import guard
from rankwatch.safety.patching import when_imported
from rankwatch.schema.records import Span
from rankwatch.schema.steps import MAX_RANKS_PER_TRACE, StepRecord, step_span_id, trace_id
from rankwatch.schema.telemetry import UNFINISHED_STEP_SPAN
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step

_SDK = "opentelemetry.sdk.trace"
# The export thread learns the run's name just after the first step begins. One span may wait for it.
_IDENTITY_WAIT_S = 0.25


class JobSpans(Probe):
    name = "tracer"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        # The latest step that a span has joined, and its number at that time.
        self._joined: tuple[Step, int] | None = None
        self._wait_ends_s: float | None = None

    def start(self) -> None:
        # Waiting for an import takes wrapt, which imports asyncio. Any job with a framework has it already.
        if _SDK in sys.modules:
            self._wrap(sys.modules[_SDK])
        elif "wrapt" in sys.modules:
            when_imported(_SDK, self.part, self._wrap)

    def close(self) -> None:
        if self._joined and self._joined[0] is self.recorder.step:
            self._stand_in(self._joined[1], self.recorder.step.start_ns, time.time_ns())

    def _wrap(self, sdk: ModuleType) -> None:
        from opentelemetry import trace

        self._api = trace
        original = sdk.Tracer.start_span
        names = list(inspect.signature(original).parameters)[1:]
        join = guard.guarded(self.part)(self._join)

        @functools.wraps(original)
        def start_span(tracer: Any, *args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            if len(given) == len(args) + len(kwargs) and (changed := join(tracer, given)):
                return original(tracer, **{**given, **changed})
            return original(tracer, *args, **kwargs)

        sdk.Tracer.start_span = start_span

    def _join(self, tracer: Any, given: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments to change. A span that has a parent keeps it, and gets a link to the step."""
        api, recorder = self._api, self.recorder
        # A span with a context or a past of its own, or one that serves a request, is no part of the step.
        if given.get("context") is not None or given.get("start_time") is not None:
            return None
        if given.get("kind") in (api.SpanKind.SERVER, api.SpanKind.CONSUMER) or not self._is_traced_rank():
            return None
        assert recorder.identity is not None
        source, step = recorder.identity.source, recorder.step
        key = (source.run, source.attempt, step.number)
        trace = int.from_bytes(trace_id(*key, recorder.training), "big")
        span = int.from_bytes(step_span_id(*key, source.rank, recorder.training), "big")
        parent = api.get_current_span().get_span_context()
        if parent.trace_id == trace or (parent.is_valid and not parent.trace_flags.sampled):
            return None
        # The job's sampler decides as it would for a root, so it keeps the same share as without us.
        as_root = (
            None,
            trace,
            given.get("name"),
            given.get("kind"),
            given.get("attributes"),
            given.get("links"),
        )
        is_kept = parent.is_valid or tracer.sampler.should_sample(*as_root).decision.is_sampled()
        context = api.SpanContext(trace, span, is_remote=False, trace_flags=api.TraceFlags(int(is_kept)))
        if is_kept:
            self._have_exported(step)
        if parent.is_valid:
            return {"links": [*(given.get("links") or ()), api.Link(context)]}
        # A root draws its trace id from Python's generator, which must go on as it would without us.
        tracer.id_generator.generate_trace_id()
        return {"context": api.set_span_in_context(api.NonRecordingSpan(context))}

    def _is_traced_rank(self) -> bool:
        recorder = self.recorder
        if not (recorder.is_open and recorder.exporter):
            return False
        self._wait_ends_s = self._wait_ends_s or time.monotonic() + _IDENTITY_WAIT_S
        while recorder.identity is None and time.monotonic() < self._wait_ends_s:
            time.sleep(0.001)
        return recorder.identity is not None and (recorder.rank.placement.rank or 0) < MAX_RANKS_PER_TRACE

    def _have_exported(self, step: Step) -> None:
        if self._joined != (step, step.number):
            self._joined = (step, step.number)
            step.defer(None, functools.partial(self._trace, step.number))

    def _trace(self, joined_as: int, record: StepRecord) -> None:
        record.traced = True
        # The first step after a load learns its number only at its update.
        if record.step != joined_as:
            self._stand_in(joined_as, record.start_ns, record.end_ns)

    def _stand_in(self, step: int, start_ns: int, end_ns: int) -> None:
        self.recorder.emit(Span(name=UNFINISHED_STEP_SPAN, start_ns=start_ns, end_ns=end_ns, step=step))
