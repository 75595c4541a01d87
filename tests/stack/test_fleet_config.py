"""The fleet's dashboard on real Prometheus queries, and the PrometheusRule."""

import json
import re
import runpy
import subprocess

import jsonschema
import pytest
import yaml

from rankwatch.schema.catalogue import metrics
from rankwatch.schema.telemetry import SUSPECT_DEVICE, SUSPECT_HOST, SUSPECT_NODE
from rankwatch_agent.enrich.exposition import PROMOTED
from rankwatch_agent.otlp.prometheus_names import metric_name
from rig import REPO

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(REPO / "scripts/write_fleet_config.py"))


def test_the_files_are_those_that_the_script_writes_from_our_rules_and_metrics(script):
    assert {path: path.read_text() for path in script["files"]()} == script["files"](), (
        "run `make references`"
    )
    rule, board = yaml.safe_load(script["PROMETHEUS_RULE"].read_text()), script["DASHBOARD"].read_text()
    assert rule["spec"] == yaml.safe_load(script["RULES"].read_text())

    jsonschema.validate(
        json.loads(board), json.loads((REPO / ".tools/grafana-schema/dashboard.json").read_text())
    )
    known = {key.replace(".", "_") for each in metrics().values() for key in (*each.attributes, *PROMOTED)}
    known |= {key.replace(".", "_") for key in (SUSPECT_HOST, SUSPECT_NODE, SUSPECT_DEVICE)}
    known |= {metric_name(each.name, each.unit, each.kind) for each in metrics().values()}
    assert set(re.findall(r"\brankwatch_\w+", board)) <= known


def labels(**named):
    return "{" + ", ".join(f'{key}="{value}"' for key, value in named.items()) + "}"


def finding(run, kind, severity, host, **more):
    suspect = {f"rankwatch_suspect_{key}": value for key, value in {"host": host, **more}.items()}
    return f"rankwatch_findings_total{labels(rankwatch_run_id=run, kind=kind, severity=severity, **suspect)}"


def attempt(run, number, step, finished, progress_s, minutes=0):
    of = labels(rankwatch_run_id=run, rankwatch_run_attempt=number)
    values = {"step": step, "finished": finished, "last_progress_seconds": progress_s}
    return {f"rankwatch_train_{name}{of}": f"{value}x{minutes}" for name, value in values.items()}


def test_the_dashboard_names_the_bad_node_long_after_its_runs_have_ended(script, tmp_path):
    found = [
        finding("a", "weight_corruption", "critical", "n2", device="GPU-1"),
        finding("a", "canary", "critical", "n2", device="GPU-1"),
        finding("b", "hardware", "critical", "gpt-0", device="GPU-1", k8s_node="n2"),
        finding("b", "non_finite", "critical", "n1"),
        finding("b", "weight_corruption", "info", "n1"),
        finding("b", "replica_divergence", "critical", "n1,n3"),
        finding("a", "straggler", "warning", "n1"),
        *(finding(run, "straggler", "warning", "n3") for run in "ab"),
    ]
    series = {
        **dict.fromkeys(found, "1"),
        **attempt("a", 0, step=50, finished=0, progress_s=1),
        **attempt("a", 1, step=30, finished=1, progress_s=2),
        **attempt("b", 0, step=9, finished=0, progress_s=3, minutes=60),
        f"rankwatch_preflight_failed{labels(host_name='n4', check='memory', device='cpu')}": "1",
        f"rankwatch_preflight_failed{labels(host_name='n5', check='memory', device='cpu')}": "1 0",
    }
    a, b = labels(rankwatch_run_id="a"), labels(rankwatch_run_id="b")
    expected = {
        ("Runs", "count"): {"{}": 2},
        ("Running now", "count"): {"{}": 1},
        ("Runs with a critical finding", "count"): {"{}": 2},
        ("Nodes to avoid", "count"): {"{}": 2},
        ("Nodes to avoid", "runs"): {labels(node="n2"): 2},
        ("Devices", "runs"): {labels(node="n2", device="GPU-1"): 2},
        ("The runs behind each node", "findings"): {
            labels(node="n2", rankwatch_run_id=run, kind=kind): 1
            for run, kind in (("a", "weight_corruption"), ("a", "canary"), ("b", "hardware"))
        },
        ("Failed preflights", "failed"): {labels(node="n4", check="memory", device="cpu"): 1},
        ("Nodes to watch", "runs"): {labels(node="n3", kind="straggler"): 2},
        ("Runs", "ranks running"): {b: 1},
        ("Runs", "finished"): {a: 1, b: 0},
        ("Runs", "step"): {a: 30, b: 9},
        ("Runs", "attempts"): {a: 2, b: 1},
        ("Runs", "criticals"): {a: 2, b: 3},
        ("Runs", "warnings"): {a: 2, b: 1},
    }
    queries = [
        {
            "expr": target["expr"].replace("$__range", "7d"),
            "eval_time": "60m",
            "exp_samples": [
                {"labels": row, "value": value}
                for row, value in expected[panel["title"], target["refId"]].items()
            ],
        }
        for panel in json.loads(script["DASHBOARD"].read_text())["panels"]
        for target in panel["targets"]
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": queries}
    (tmp_path / "cases.yml").write_text(json.dumps({"tests": [case]}))

    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "cases.yml"], capture_output=True, text=True
    )

    assert done.returncode == 0 and len(queries) == len(expected), done.stdout + done.stderr
