"""The compose file, the rules and the dashboards agree with each other and with the code."""

import json
import re
import runpy
import subprocess

import jsonschema
import pytest
import yaml

from rankwatch.schema.catalogue import metrics
from rankwatch.schema.findings import KINDS
from rankwatch_agent.enrich.exposition import PROMOTED
from rankwatch_agent.otlp.prometheus_names import metric_name
from rig import REPO
from stack.servers import CONFIG, TOOLS

RULES = CONFIG / "prometheus" / "rules.yml"
DASHBOARDS = sorted((CONFIG / "grafana" / "dashboards").glob("*.json"))


def read(path):
    return yaml.safe_load(path.read_text())


ALERTS = {
    rule["alert"]: rule for group in read(RULES)["groups"] for rule in group["rules"] if "alert" in rule
}
ALARMING = {kind: set(severities) - {"info"} for kind, severities in KINDS.items() if severities != ("info",)}


def alert_for(kind):
    return f"Rankwatch{kind.title().replace('_', '')}"


def test_each_kind_that_can_alarm_has_a_rule_and_each_rule_a_runbook():
    assert {alert_for(kind) for kind in ALARMING} <= ALERTS.keys()
    headings = re.findall(r"^#+ (.*)", (REPO / "docs" / "runbooks.md").read_text(), re.MULTILINE)
    entries = {f"docs/runbooks.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook"] for rule in ALERTS.values()} <= entries


@pytest.mark.parametrize("path", [RULES, *DASHBOARDS], ids=lambda path: path.name)
def test_only_metrics_of_the_catalogue_are_used(path):
    used = set(re.findall(r"\b(?:rankwatch|hw|system|process)_\w+", path.read_text()))
    labels = {key.replace(".", "_") for each in metrics().values() for key in (*each.attributes, *PROMOTED)}

    assert used - labels
    assert used - labels <= {metric_name(each.name, each.unit, each.kind) for each in metrics().values()}


def test_push_promotes_the_labels_that_a_scrape_has():
    assert (
        tuple(read(CONFIG / "prometheus" / "prometheus.yml")["otlp"]["promote_resource_attributes"])
        == PROMOTED
    )


def test_the_dashboards_are_those_that_the_script_writes():
    written = runpy.run_path(str(REPO / "scripts" / "write_dashboards.py"))["dashboards"]()

    assert {path.name: path.read_text() for path in DASHBOARDS} == written, "run `make references`"


def test_images_are_pinned_ports_are_on_loopback_and_addresses_name_services():
    services = read(REPO / "docker-compose.yml")["services"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        mounted = [
            volume.partition(":")[0] for volume in service.get("volumes", ()) if volume.startswith("./")
        ]
        assert all((REPO / path).exists() for path in mounted)

    texts = [path.read_text() for path in (REPO / "docker-compose.yml", *CONFIG.rglob("*.y*ml"))]
    hosts = {host for text in texts for host in re.findall(r"[ /\[]([a-z]+):\d{4,5}\b", text)}
    assert hosts - {"localhost"} == {"agent", "alertmanager", "collector", "jaeger", "loki", "prometheus"}
    assert hosts - {"localhost"} <= services.keys()

    collector = read(CONFIG / "collector.yaml")
    for pipeline in collector["service"]["pipelines"].values():
        assert all(set(names) <= collector[role].keys() for role, names in pipeline.items())


def test_a_finding_links_to_its_trace():
    sources = read(CONFIG / "grafana" / "provisioning" / "datasources" / "rankwatch.yaml")["datasources"]
    by_uid = {source["uid"]: source for source in sources}

    (link,) = by_uid["loki"]["jsonData"]["derivedFields"]
    assert (link["matcherRegex"], by_uid[link["datasourceUid"]]["type"]) == ("trace_id", "jaeger")
    panels = [panel for path in DASHBOARDS for panel in json.loads(path.read_text())["panels"]]
    assert {panel["datasource"]["uid"] for panel in panels} == {"loki", "prometheus"}


def check(*command):
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.servers
def test_the_real_tools_accept_the_files():
    check(TOOLS / "docker-compose", "config", "--quiet")
    check("promtool", "check", "config", CONFIG / "prometheus" / "scrape.yml")
    check("amtool", "check-config", CONFIG / "alertmanager.yml")
    schema = json.loads((REPO / ".tools" / "grafana-schema" / "dashboard.json").read_text())
    for path in DASHBOARDS:
        jsonschema.validate(json.loads(path.read_text()), schema)


def case(alert, series, firing, labels):
    """`series` has one value a minute; `firing` says for some minutes whether the alert fires then."""
    annotations = {
        name: re.sub(r"{{ \$labels\.(\w+) }}", lambda label: labels[label[1]], text)
        for name, text in ALERTS[alert]["annotations"].items()
    }
    expected = [{"exp_labels": labels, "exp_annotations": annotations}]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [
            {"eval_time": f"{minute}m", "alertname": alert, "exp_alerts": expected if fires else []}
            for minute, fires in firing.items()
        ],
    }


def finding_cases(kind, severity):
    labels = {"job": "j", "rankwatch_run_id": "r", "kind": kind, "severity": severity}
    counter = (
        f'rankwatch_findings_total{{job="j", rankwatch_run_id="r", kind="{kind}", severity="{severity}"}}'
    )
    # It rises, stays, and rises again; then its only sample ever is a 1.
    yield case(
        alert_for(kind),
        {counter: "0x19 1x29 2x5"},
        {19: False, 20: True, 34: True, 36: False, 50: True},
        labels,
    )
    yield case(alert_for(kind), {counter: "_x3 1"}, {2: False, 4: True, 15: True, 20: False}, labels)
    yield case(alert_for(kind), {counter.replace(f'"{severity}"', '"info"'): "0 1x5"}, {3: False}, labels)


def other_cases():
    run, of_run = (
        {"job": "j", "rankwatch_run_id": "r", "severity": "warning"},
        '{job="j", rankwatch_run_id="r"}',
    )
    progress = {f"rankwatch_train_last_progress_seconds{of_run}": "0+60x10"}
    yield case("RankwatchRunSilent", progress, {39: False, 42: True}, run)
    for excuse, values in [
        (f"rankwatch_train_finished{of_run}", "0x9 1"),
        (f"rankwatch_train_step{of_run}", "5x60"),
        ('rankwatch_findings_total{job="j", rankwatch_run_id="r", kind="rank_failure"}', "0x9 1"),
    ]:
        yield case("RankwatchRunSilent", {**progress, excuse: values}, {42: False}, run)
    paused = {'rankwatch_agent_paused{destination="d"}': "0 1x4 0"}
    labels = {"destination": "d", "severity": "warning"}
    yield case("RankwatchForwardingPaused", paused, {2: False, 4: True, 6: False}, labels)
    for counter in ("sdk_dropped_records", "agent_dropped", "agent_rejected"):
        series = {f"rankwatch_{counter}_total{of_run}": "0x5 3x30"}
        yield case("RankwatchDataLost", series, {5: False, 7: True, 25: False}, run)
    preflight = {
        'rankwatch_preflight_failed{host_name="a", check="matmul"}': "0",
        'rankwatch_preflight_failed{host_name="b", check="matmul"}': "1",
    }
    labels = {"host_name": "b", "check": "matmul", "severity": "critical"}
    yield case("RankwatchPreflightFailed", preflight, {10: True, 20: False}, labels)


@pytest.mark.servers
def test_promtool_passes_a_case_for_every_rule(tmp_path):
    cases = [
        each for kind in ALARMING for severity in ALARMING[kind] for each in finding_cases(kind, severity)
    ]
    cases += other_cases()
    fired = {test["alertname"] for each in cases for test in each["alert_rule_test"] if test["exp_alerts"]}
    assert fired == ALERTS.keys()

    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    check("promtool", "test", "rules", tmp_path / "cases.yml")
