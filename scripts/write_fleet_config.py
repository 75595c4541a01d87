"""Writes the fleet's dashboard, and our alert rules as a PrometheusRule: `make references`."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, table
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

ROOT = Path(__file__).parents[1]
RULES = ROOT / "collector-config/prometheus/rules.yml"
PROMETHEUS_RULE = ROOT / "examples/kubernetes/monitoring/rules.yaml"
DASHBOARD = ROOT / "collector-config/grafana/dashboards/fleet/fleet.json"
PROMETHEUS = common.DataSourceRef(type_val="prometheus", uid="prometheus")

RUN = "rankwatch_run_id"
# Several suspects are listed with commas.
ONE_HOST = 'rankwatch_suspect_host=~"[^,]+"'
PROOF = f'severity="critical", kind=~"canary|hardware|recompute_mismatch|weight_corruption", {ONE_HOST}'
# The counter does not say whether a vote had a majority, or why a rank was slow.
HINT = f'severity!="info", kind=~"replica_divergence|straggler", {ONE_HOST}'


def latest(series: str) -> str:
    """A run's series end with the run."""
    return f"last_over_time({series}[$__range])"


def copied(expression: str, labels: Mapping[str, str]) -> str:
    """`labels` maps a label to the one that gets its value."""
    for source, target in labels.items():
        expression = f'label_replace({expression}, "{target}", "$1", "{source}", "(.+)")'
    return expression


def against(selector: str) -> str:
    """With the labels node and device. A pod is known by its node."""
    names = {"host": "node", "k8s_node": "node", "device": "device"}
    counts = f"{latest(f'rankwatch_findings_total{{{selector}}}')} > 0"
    return copied(counts, {f"rankwatch_suspect_{name}": label for name, label in names.items()})


def runs_by(labels: str, selector: str) -> str:
    return f"count by ({labels}) (count by ({labels}, {RUN}) ({against(selector)}))"


def query(expression: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).instant().ref_id(name)


def figure(title: str, expression: str) -> stat.Panel:
    panel = stat.Panel().title(title).datasource(PROMETHEUS).span(6).height(4)
    return panel.with_target(query(f"count({expression}) or vector(0)", "count"))


def listing(title: str, description: str, columns: Mapping[str, str], span: int = 12) -> table.Panel:
    """One row for each set of labels, sorted by the first of `columns`."""
    panel = table.Panel().title(title).description(description).datasource(PROMETHEUS).span(span).height(9)
    for name, expression in columns.items():
        panel.with_target(query(expression, name).format(PromQueryFormat.TABLE))
    # Grafana names a column after its query only where there are several.
    names = {f"Value #{name}" if len(columns) > 1 else "Value": name for name in columns}
    steps = {
        "merge": {},
        "organize": {"excludeByName": {"Time": True}, "renameByName": {**names, RUN: "run"}},
        "sortBy": {"sort": [{"field": next(iter(columns)), "desc": True}]},
    }
    for step, options in steps.items():
        panel.with_transformation(model.DataTransformerConfig(id_val=step, options=options))
    return panel


def fleet() -> dashboard.Dashboard:
    def of_last_attempt(metric: str) -> str:
        progress = (
            f"max by ({RUN}, rankwatch_run_attempt) ({latest('rankwatch_train_last_progress_seconds')})"
        )
        return f"{latest(metric)} and on ({RUN}, rankwatch_run_attempt) topk by ({RUN}) (1, {progress})"

    def findings(severity: str) -> str:
        series = f'rankwatch_findings_total{{severity="{severity}"}}'
        return f"sum by ({RUN}) ({latest(series)})"

    steps = f"max by ({RUN}) ({of_last_attempt('rankwatch_train_step')})"
    running = f"sum by ({RUN}) (1 - rankwatch_train_finished)"
    failed = copied(f"{latest('rankwatch_preflight_failed')} > 0", {"host_name": "node"})
    attempts = (
        f"count by ({RUN}) (count by ({RUN}, rankwatch_run_attempt) ({latest('rankwatch_train_step')}))"
    )
    panels = [
        figure("Runs", steps),
        figure("Running now", f"{running} > 0"),
        figure("Runs with a critical finding", f"{findings('critical')} > 0"),
        figure("Nodes to avoid", f"{runs_by('node', PROOF)} or count by (node) ({failed})"),
        listing(
            "Nodes to avoid",
            "Corruption, wrong arithmetic or a failed GPU, with one host as the suspect.",
            {"runs": runs_by("node", PROOF)},
        ),
        listing("Devices", "The same evidence, by device.", {"runs": runs_by("node, device", PROOF)}),
        listing(
            "The runs behind each node",
            "`rankwatch findings` on the run has the details.",
            {"findings": f"sum by (node, {RUN}, kind) ({against(PROOF)})"},
        ),
        listing(
            "Failed preflights",
            "Checks whose latest result is a failure.",
            {"failed": f"max by (node, check, device) ({failed})"},
        ),
        listing(
            "Nodes to watch",
            "Slow or outvoted in several runs. A job can cause both: `rankwatch fleet` tells them apart.",
            {"runs": f"{runs_by('node, kind', HINT)} > 1"},
            span=24,
        ),
        listing(
            "Runs",
            "A run that is neither running nor finished has failed. `rankwatch fleet` has the goodput.",
            {
                "ranks running": running,
                "finished": f"min by ({RUN}) ({of_last_attempt('rankwatch_train_finished')})",
                "step": steps,
                "attempts": attempts,
                "criticals": findings("critical"),
                "warnings": findings("warning"),
            },
            span=24,
        ),
    ]
    others = dashboard.DashboardLink("rankwatch").type(model.DashboardLinkType.DASHBOARDS).tags(["rankwatch"])
    board = dashboard.Dashboard("rankwatch: fleet").uid("rankwatch-fleet").tags(["rankwatch"]).link(others)
    for number, panel in enumerate(panels, 1):
        board.with_panel(panel.id(number))
    return board.refresh("5m").time("now-7d", "now")


def prometheus_rule() -> str:
    head = """\
        # Written by `make references` from collector-config/prometheus/rules.yml.
        # It needs the Prometheus Operator, and the labels that your Prometheus selects its rules by.
        apiVersion: monitoring.coreos.com/v1
        kind: PrometheusRule
        metadata:
          name: rankwatch
        spec:
        """
    return textwrap.dedent(head) + textwrap.indent(RULES.read_text(), "  ")


def files() -> dict[Path, str]:
    board = JSONEncoder(sort_keys=True, indent=2).encode(fleet().build())
    return {DASHBOARD: f"{board}\n", PROMETHEUS_RULE: prometheus_rule()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
