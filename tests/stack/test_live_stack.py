"""A bit flipped in a real job reaches a webhook, a trace and the dashboards."""

import contextlib
import json
import os
import re
import socket
import time
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rankwatch.export import otlp
from rankwatch.schema import vitals
from rankwatch.schema.catalogue import metrics
from rankwatch.schema.records import Reading
from rig import Job, wait_until
from rig.browser import chromium
from rig.mock_agent import MockAgent
from rig.peers import AgentProcess
from stack import servers

pytestmark = pytest.mark.servers

RUN = "pretrain"

# The flip is the run's first finding, and comes on its last step.
TRAIN = """
    import rankwatch
    from rig import wait_until
    from rig.training import *

    model, called, optimizer = set_up()
    scaler = torch.amp.GradScaler("cpu", init_scale=16)
    data = torch.utils.data.TensorDataset(*(torch.cat(part) for part in zip(*map(batch, range(512)))))
    for step, (inputs, targets) in enumerate(torch.utils.data.DataLoader(data, 1024)):
        if (step, RANK) == (4, 0):
            torch.save(model.state_dict(), "step-4.pt")
        if step == 5:
            wait_until(lambda: os.path.exists("go-on"))
        if (step, RANK) == (7, 1):
            flip_bit(model.blocks[1].fc.weight, 1234, 3)
        optimizer.zero_grad()
        scaler.scale(nn.functional.mse_loss(called(inputs), targets)).backward()
        rankwatch.log(tokens=step * 1024)
        scaler.step(optimizer)
        scaler.update()
    finish()
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The job's own agent forwards to a long-lived one. Prometheus scrapes that one only after the job has
    ended, so it never sees the count of findings at zero."""
    folder = tmp_path_factory.mktemp("stack")
    with contextlib.ExitStack() as running:
        backend = running.enter_context(MockAgent())
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{backend.address}", "RANKWATCH_TOKEN": "local-stack"}
        agent = running.enter_context(contextlib.closing(AgentProcess(folder, env=env)))
        job_env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": agent.url,
            "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20local-stack",
            "OTEL_SERVICE_NAME": "training",
            "RANKWATCH_INTERVAL": 1,
            "RANKWATCH_RUN_ID": RUN,
        }
        job = running.enter_context(Job(folder / "job", TRAIN, ranks=3, env=job_env))
        wait_until(lambda: agent.samples("process_memory_usage_bytes"), "a reading of the live ranks")
        (job.folder / "go-on").touch()
        job.wait()
        assert [(finding.kind, finding.step) for finding in job.alarms()] == [("weight_corruption", 7)]
        webhook_url, alerts = running.enter_context(servers.webhook())
        alertmanager = running.enter_context(servers.alertmanager(folder, webhook_url))
        prometheus = running.enter_context(
            servers.prometheus(folder, f"127.0.0.1:{agent.port}", alertmanager)
        )
        yield SimpleNamespace(agent=agent, backend=backend, alerts=alerts, prometheus=prometheus, job=job)


def test_the_first_finding_of_a_job_that_has_ended_fires_an_alert(stack):
    (alert,) = wait_until(lambda: stack.alerts, "the webhook")

    assert alert["status"] == "firing"
    labels = {"alertname": "RankwatchWeightCorruption", "severity": "critical", "rankwatch_run_id": RUN}
    assert labels.items() <= alert["labels"].items()
    assert alert["labels"]["rankwatch_suspect_host"] == socket.gethostname()
    assert alert["annotations"]["description"].startswith(f"Suspect: {socket.gethostname()}")
    assert alert["annotations"]["runbook"] == "docs/runbooks.md#weight_corruption"


def finding_events(stack):
    requests = map(ExportLogsServiceRequest.FromString, stack.backend.bodies("logs"))
    groups = [group for request in requests for group in request.resource_logs]
    logs = [
        (group.resource, log) for group in groups for scope in group.scope_logs for log in scope.log_records
    ]
    return [(resource, log) for resource, log in logs if log.event_name == "rankwatch.finding"]


def test_the_findings_step_is_one_trace_of_three_ranks_in_jaeger(stack, tmp_path):
    _, event = wait_until(lambda: finding_events(stack), "the finding's event")[0]
    sent = sum(
        len(servers.as_zipkin(ExportTraceServiceRequest.FromString(body)))
        for body in stack.job.run.otlp("traces")
    )
    wait_until(lambda: len(stack.backend.spans()) >= sent, "the spans")
    with servers.jaeger(tmp_path) as (interface, zipkin), chromium() as browser:
        for body in stack.backend.bodies("traces"):
            servers.fetch(zipkin, servers.as_zipkin(ExportTraceServiceRequest.FromString(body)))

        def stored_spans():
            with contextlib.suppress(OSError):
                (trace,) = json.loads(servers.fetch(f"{interface}/api/traces/{event.trace_id.hex()}"))["data"]
                expected = [span for span in stack.backend.spans() if span.trace_id == event.trace_id]
                return len(trace["spans"]) == len(expected) and trace["spans"]

        spans = wait_until(stored_spans, "the trace")
        names = {str(rank): set() for rank in range(3)}
        for span in spans:
            tags = {tag["key"]: tag["value"] for tag in span["tags"]}
            names[tags["dl.rank"]].add(span["operationName"])
        phases = {"train.step", "train.data", "train.forward", "train.backward", "train.optimizer"}
        assert names == {"0": phases, "1": phases | {"rankwatch.finding"}, "2": phases}

        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.goto(f"{interface}/trace/{event.trace_id.hex()}")
        page.get_by_text("rankwatch.finding").click()
        page.get_by_text("Tags").first.click()
        page.get_by_text("weight_corruption").first.wait_for()
        # The README's picture.
        page.screenshot(path=os.environ.get("JAEGER_SCREENSHOT", tmp_path / "jaeger.png"))


def dashboard_queries(source):
    """(title, query) with the variables filled in as Grafana would."""
    values = {"$run": RUN, "$scope": "gradient", "$tensor": ".*", "$__range": "1h", "$__rate_interval": "1m"}
    for path in sorted((servers.CONFIG / "grafana" / "dashboards").glob("*.json")):
        board = json.loads(path.read_text())
        parts = [
            (panel, panel["title"], target["expr"])
            for panel in board["panels"]
            for target in panel.get("targets", ())
        ]
        parts += [
            (variable, variable["name"], variable["query"])
            for variable in board["templating"].get("list", ())
        ]
        for part, title, query in parts:
            if part["datasource"]["uid"] == source:
                yield title, re.sub(r"\$\w+", lambda name: values[name[0]], query)


def test_every_dashboard_query_returns_data(stack):
    # Stand-ins, from the catalogue: there is no GPU here, and this job has no tokens and no known peak.
    throughput = (vitals.SAMPLES, vitals.TOKENS, vitals.FLOPS, vitals.UTILIZATION, vitals.MEMORY)
    readings = [
        Reading(
            metric=name, value=1, time_ns=time.time_ns(), attributes=dict.fromkeys(metric.attributes, "0")
        )
        for name, metric in metrics().items()
        if name.startswith("hw.") or metric in throughput
    ]
    request = otlp.metrics_request({"rankwatch.run.id": RUN, "dl.rank": 0}, readings, start_ns=0)
    assert stack.agent.request("/v1/metrics", request.SerializeToString()).status == 200

    def series(query):
        return json.loads(servers.fetch(f"{stack.prometheus}/api/v1/query", query=query))["data"]["result"]

    def has_data(query):
        if variable := re.fullmatch(r"label_values\((.*), (\w+)\)", query):
            return any(variable[2] in found["metric"] for found in series(variable[1]))
        return bool(series(query))

    wait_until(lambda: series("rate(hw_errors_total[1m])"), "two scrapes")
    queries = list(dashboard_queries("prometheus"))
    assert len(queries) > 30
    assert [title for title, query in queries if not has_data(query)] == []


def test_the_findings_panel_selects_on_what_the_event_carries(stack):
    """Loki cannot run here. It turns attributes into labels by replacing their dots."""
    resource, event = wait_until(lambda: finding_events(stack), "the finding's event")[0]
    labels = {
        pair.key.replace(".", "_"): pair.value.string_value
        for pair in (*resource.attributes, *event.attributes)
    }

    ((_, query),) = dashboard_queries("loki")
    matchers = re.findall(r'(\w+)=~?"([^"]*)"', query)
    assert len(matchers) == 3
    assert all(re.fullmatch(pattern, labels[name]) for name, pattern in matchers)
