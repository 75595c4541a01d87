"""The entry point that `opentelemetry-instrument` loads, and that a job can call itself."""

import os
from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from rankwatch import startup
from rankwatch.safety.guard import guarded


class RankwatchInstrumentor(BaseInstrumentor):
    def instrumentation_dependencies(self) -> Collection[str]:
        # Whichever framework the job imports is watched; none has to be installed.
        return ()

    def _instrument(self, tracer_provider: Any = None, meter_provider: Any = None, **_: Any) -> None:
        """With a provider, step spans or job metrics go through it. The agent still judges the job."""
        # The agent and the helpers that we start are kept out with RANKWATCH=0.
        if os.environ.get("RANKWATCH", "").strip().lower() in ("0", "false", "no", "off"):
            return
        startup.activate()
        if tracer_provider or meter_provider:
            guarded("the providers probe")(_use_providers)(tracer_provider, meter_provider)

    def _uninstrument(self, **_: Any) -> None:
        startup.deactivate()


def _use_providers(tracer_provider: Any, meter_provider: Any) -> None:
    from rankwatch.probes.providers import Providers

    if session := startup.session():
        session.add_probe("last", Providers(session, tracer_provider, meter_provider))
