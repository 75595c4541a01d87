"""The OpenTelemetry Collector's own receiver, inside otel-tui, takes all that a real job sends."""

import re
import subprocess
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.schema.agent import SIGNALS
from rankwatch_agent.otlp.signals import SHAPES, count_items
from rankwatch_agent.store.run_folder import open_run
from rig import BIN, REPO, clean_env, cli, free_port, wait_until, watched_env

pytestmark = pytest.mark.servers

ITEMS = {"traces": "spans", "metrics": "metric_points", "logs": "log_records"}


def receiver_counts():
    """(outcome, items, transport) -> count. otel-tui serves them on a fixed port."""
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:8888/metrics")
    return {
        (*named.groups(), sample.labels["transport"]): sample.value
        for family in text_string_to_metric_families(page.read().decode())
        for sample in family.samples
        if (named := re.fullmatch("otelcol_receiver_(accepted|refused|failed)_(.*?)(?:_total)?", sample.name))
    }


@pytest.fixture
def collector(tmp_path):
    ports = {"grpc": free_port(), "http": free_port()}
    command = [REPO / ".tools/otel-tui/bin/otel-tui", "--host", "127.0.0.1"]
    command += [f"--{protocol}={port}" for protocol, port in ports.items()]
    quiet = subprocess.DEVNULL
    # In a session of its own it finds no terminal to draw on.
    with psutil.Popen(
        command, stdin=quiet, stdout=quiet, stderr=quiet, cwd=tmp_path, start_new_session=True
    ) as server:
        try:
            listening = {*ports.values(), 8888}
            wait_until(
                lambda: listening <= {one.laddr.port for one in server.net_connections()}, "otel-tui", 30
            )
            yield {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
        finally:
            server.kill()


def test_a_healthy_torchrun_job_is_accepted_whole_over_grpc_http_and_json(tmp_path, collector):
    config = tmp_path / "rankwatch.toml"
    config.write_text(f'[[destinations]]\nendpoint = "{collector["http"]}"\ncompression = "gzip"\n')
    env = watched_env(
        tmp_path,
        RANKWATCH_CONFIG=config,
        OTEL_EXPORTER_OTLP_ENDPOINT=collector["grpc"],
        OTEL_EXPORTER_OTLP_PROTOCOL="grpc",
    )
    command = [BIN / "torchrun", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += ["--nproc-per-node", "3", REPO / "examples/train_gpt.py", "--steps", "20"]

    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    assert done.returncode == 0, done.stderr
    assert "rankwatch:" not in done.stderr
    run = open_run(tmp_path / "runs")
    wait_until(lambda: not run.live, "the agent to deliver and leave")
    assert [finding for finding in run.findings() if finding.severity != "info"] == []
    stored = {
        ITEMS[signal]: sum(
            count_items(signal, SHAPES[signal].request.FromString(body)) for body in run.otlp(signal)
        )
        for signal in SIGNALS
    }
    assert all(stored.values())

    def counts(over_http):
        return {
            ("accepted", items, transport): count * times
            for items, count in stored.items()
            for transport, times in (("grpc", 1), ("http", over_http))
        }

    assert {key: count for key, count in receiver_counts().items() if count} == counts(over_http=1)

    # Under another name it is a new destination, which is sent everything again.
    endpoint = collector["http"].replace("127.0.0.1", "localhost")
    as_json = clean_env(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_PROTOCOL="http/json")
    assert cli("flush", run.path, env=as_json).returncode == 0
    assert {key: count for key, count in receiver_counts().items() if count} == counts(over_http=2)
