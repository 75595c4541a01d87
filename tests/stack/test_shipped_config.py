"""The compose file, the rules and the dashboards agree with each other and with the code."""

import json
import re
import runpy
import subprocess

import jsonschema
import pytest
import yaml

from rankwatch.schema import telemetry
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
SUSPECTS = {
    telemetry.SUSPECT_HOST.replace(".", "_"): "pod-2",
    telemetry.SUSPECT_NODE.replace(".", "_"): "n2",
    telemetry.SUSPECT_DEVICE.replace(".", "_"): "GPU-1a",
}


def alert_for(kind):
    return f"Rankwatch{kind.title().replace('_', '')}"


def test_each_kind_that_can_alarm_has_a_rule_and_each_rule_a_runbook():
    assert {alert_for(kind) for kind in ALARMING} <= ALERTS.keys()
    headings = re.findall(r"^#+ (.*)", (REPO / "docs" / "runbooks.md").read_text(), re.MULTILINE)
    entries = {f"docs/runbooks.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook"] for rule in ALERTS.values()} <= entries


def test_each_alert_links_to_its_runbook_in_grafana():
    board = json.loads((CONFIG / "grafana" / "dashboards" / "runbooks.json").read_text())
    panels = {f"http://localhost:3000/d/{board['uid']}?viewPanel={one['id']}": one for one in board["panels"]}

    assert len(panels) == len(board["panels"])
    for rule in ALERTS.values():
        panel = panels[rule["annotations"]["runbook_url"]]
        assert rule["annotations"]["runbook"].endswith(f"#{panel['title'].lower().replace(' ', '-')}")
        assert panel["options"]["content"]


def test_every_graph_shows_its_legend():
    panels = [panel for path in DASHBOARDS for panel in json.loads(path.read_text())["panels"]]
    legends = [panel["options"]["legend"] for panel in panels if panel["type"] == "timeseries"]

    assert legends and all(legend["showLegend"] and legend["displayMode"] != "hidden" for legend in legends)


def test_the_stack_s_stores_last_and_stay_small():
    services = read(REPO / "docker-compose.yml")["services"]
    indexing = read(CONFIG / "loki.yaml")["limits_config"]["otlp_config"]["resource_attributes"]

    (indexed,) = indexing["attributes_config"]
    assert indexing["ignore_defaults"] and "service.instance.id" not in indexed["attributes"]
    assert any("retention" in flag for flag in services["prometheus"]["command"])
    assert "grafana:/var/lib/grafana" in services["grafana"]["volumes"]


@pytest.mark.parametrize("path", [RULES, *DASHBOARDS], ids=lambda path: path.name)
def test_only_metrics_of_the_catalogue_are_used(path):
    used = set(re.findall(r"\b(?:rankwatch|hw|system|process)_\w+", path.read_text()))
    labels = {key.replace(".", "_") for each in metrics().values() for key in (*each.attributes, *PROMOTED)}
    labels |= SUSPECTS.keys()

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
    assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "text"} == {
        "loki",
        "prometheus",
    }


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
    if "description" in annotations:
        is_named = SUSPECTS.keys() <= labels.keys()
        annotations["description"] = (
            "Suspect: pod-2, on node n2, GPU GPU-1a." if is_named else "No host is singled out."
        )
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


def series_of(name, **labels):
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def incident_cases():
    run = {"job": "j", "rankwatch_run_id": "r"}
    first, second = ({**run, "rankwatch_run_attempt": attempt} for attempt in "01")
    progress, finished = "rankwatch_train_last_progress_seconds", "rankwatch_train_finished"

    # The gateway counts it, and the alert names the other node. Then samples stop for a while.
    labels = {**first, "kind": "weight_corruption", "severity": "critical", **SUSPECTS}
    counter = series_of("rankwatch_findings_total", **labels, host_name="gateway")
    for gap in (10, 45):
        quiet = dict.fromkeys(range(22, 120, 2), False)
        yield case(
            "RankwatchWeightCorruption", {counter: f"_x4 1x25 _x{gap} 1x80"}, {6: True, **quiet}, labels
        )

    labels = {**first, "kind": "hang", "severity": "critical"}
    hang = {series_of("rankwatch_findings_total", **labels): "0x14 1x100"}
    lasting = dict.fromkeys(range(16, 110, 3), True)
    # Its ranks report, or cannot; it hangs before its first step; it goes on; it ends.
    for others, firing in [
        ({progress: "0+60x10 600x100", finished: "0x110"}, lasting),
        ({progress: "0+60x10", finished: "0x10"}, lasting),
        ({finished: "0x110"}, lasting),
        ({progress: "0+60x10 600x39 3060+60x60", finished: "0x110"}, {49: True, 53: False, 100: False}),
        ({progress: "0+60x10 600x100", finished: "0x50 1x60"}, {49: True, 53: False}),
    ]:
        series = {series_of(name, **first): values for name, values in others.items()}
        yield case("RankwatchHang", {**hang, **series}, {14: False, **firing}, labels)

    # The first attempt fails, and the second vanishes; then the first vanishes, and the second finishes.
    attempts = {series_of(progress, **first): "0+60x5", series_of(progress, **second): "_x10 600+60x10"}
    failure = series_of("rankwatch_findings_total", **first, kind="rank_failure")
    warning = {**run, "severity": "warning"}
    yield case("RankwatchRunSilent", {**attempts, failure: "0x4 1"}, {45: False, 55: True}, warning)
    ended = series_of(finished, **second)
    yield case("RankwatchRunSilent", {**attempts, ended: "_x10 0x9 1"}, {45: False, 55: False}, warning)

    # The only destination stops taking data, so the 1 never arrives. An agent whose job is over is no news.
    paused = series_of("rankwatch_agent_paused", **first, destination="d", signal="metrics")
    labels = {"destination": "d", "severity": "warning"}
    yield case(
        "RankwatchForwardingPaused", {paused: "0x10 _x20 0x5"}, {12: False, 20: True, 33: False}, labels
    )
    ended = series_of(finished, **first)
    yield case("RankwatchForwardingPaused", {paused: "0x10", ended: "0x9 1"}, {20: False, 60: False}, labels)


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
    cases += [*incident_cases(), *other_cases()]
    fired = {test["alertname"] for each in cases for test in each["alert_rule_test"] if test["exp_alerts"]}
    assert fired == ALERTS.keys()

    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    check("promtool", "test", "rules", tmp_path / "cases.yml")
