"""`rankwatch run` lasts until its run is delivered, or says what is left."""

import sys
import time

import pytest

from rankwatch_agent.store.run_folder import open_run
from rig import clean_env, cli
from rig.peers import Backend, stored_items

# It needs no framework, so it starts quickly.
JOB = "import rankwatch, sys; rankwatch.step(); rankwatch.step(); sys.exit(7)"


@pytest.mark.parametrize("recovers", [True, False])
def test_run_waits_for_a_backend_that_is_unwell(tmp_path, keep, recovers):
    first_s = []

    def answer(seen):
        first_s.append(time.monotonic())
        return None if recovers and time.monotonic() > first_s[0] + 2 else (503, {"Retry-After": 1}, b"")

    backend = keep(Backend(answer))
    env = clean_env(
        OTEL_EXPORTER_OTLP_ENDPOINT=backend.url,
        RANKWATCH_DIR=tmp_path,
        RANKWATCH_DRAIN_SECONDS=120 if recovers else 0.5,
    )

    done = cli("run", "--", sys.executable, "-c", JOB, env=env)
    delivered = backend.span_names()

    run = open_run(tmp_path)
    assert done.returncode == 7
    assert (f"to send them: rankwatch flush {run.path}" in done.stderr) != recovers
    assert (delivered == [span.name for _, span in stored_items(run, "traces")]) == recovers
