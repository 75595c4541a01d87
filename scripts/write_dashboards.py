"""Writes the Grafana dashboards under collector-config/: `make references`."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import dashboard, logs, loki, prometheus, stat, text, timeseries
from grafana_foundation_sdk.builders.common import VizLegendOptions, VizTooltipOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model

FOLDER = Path(__file__).parents[1] / "collector-config" / "grafana" / "dashboards"
RUNBOOKS = Path(__file__).parents[1] / "docs" / "runbooks.md"
PROMETHEUS = common.DataSourceRef(type_val="prometheus", uid="prometheus")
LOKI = common.DataSourceRef(type_val="loki", uid="loki")

RUN = 'rankwatch_run_id="$run"'
TENSORS = f'{RUN}, scope="$scope", tensor=~"$tensor"'
BY_RANK = "rank {{dl_rank}}"


def graph(title: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """`queries` maps a legend to its expression."""
    panel = timeseries.Panel().title(title).unit(unit).datasource(PROMETHEUS).span(8).height(8)
    # The builder's own default hides both.
    shown = VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)
    panel.legend(shown.placement(common.LegendPlacement.BOTTOM))
    panel.tooltip(VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING))
    for position, (legend, expression) in enumerate(queries.items()):
        panel.with_target(
            prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(f"Q{position}")
        )
    return panel


def figure(title: str, unit: str, expression: str, alarm_colour: str | None = None) -> stat.Panel:
    """With `alarm_colour`, the figure is green at zero and has that colour above."""
    steps = [model.Threshold(value=None, color="green" if alarm_colour else "text")]
    steps += [model.Threshold(value=1, color=alarm_colour)] if alarm_colour else []
    thresholds = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    panel = (
        stat.Panel().title(title).unit(unit).datasource(PROMETHEUS).span(4).height(4).thresholds(thresholds)
    )
    return panel.with_target(prometheus.Dataquery().expr(expression).ref_id("Q0"))


def findings_figure(title: str, severity: str, colour: str) -> stat.Panel:
    counts = f'last_over_time(rankwatch_findings_total{{{RUN}, severity="{severity}"}}[$__range])'
    return figure(title, "none", f"sum({counts})", colour)


def choice(name: str, series: str, label: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(PROMETHEUS).query(f"label_values({series}, {label})")
    # The builder fills in an interval variable's defaults, which Grafana's schema refuses here.
    built = variable.build()
    built.auto = built.auto_count = built.auto_min = None
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def board(name: str, panels: list[Any], variables: tuple[Any, ...] = ()) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("rankwatch").type(model.DashboardLinkType.DASHBOARDS).tags(["rankwatch"])
    built = dashboard.Dashboard(f"rankwatch: {name}").uid(f"rankwatch-{name}").tags(["rankwatch"])
    built.refresh("30s").time("now-1h", "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    built.link(others.include_vars(True).keep_time(True))
    runs = choice("run", "rankwatch_train_step", "rankwatch_run_id").sort(
        model.VariableSort.ALPHABETICAL_DESC
    )
    for variable in (runs, *variables):
        built.with_variable(variable)
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    return built


def of_run(metric: str) -> str:
    return f"{metric}{{{RUN}}}"


def job() -> dashboard.Dashboard:
    step_s = of_run("rankwatch_train_step_duration_seconds")
    loss = of_run("rankwatch_train_loss")
    phases = of_run("rankwatch_train_phase_duration_seconds")
    gpu = "rank {{dl_rank}} {{hw_name}}"

    def per_second(title: str, unit: str, counter: str) -> timeseries.Panel:
        return graph(title, unit, {"all ranks": f"sum(rate({of_run(counter)}[$__rate_interval]))"})

    return board(
        "job",
        [
            figure("Step", "none", f"max({of_run('rankwatch_train_step')})"),
            figure("Step time", "s", f"avg({step_s})"),
            figure("Ranks running", "none", f"sum(1 - {of_run('rankwatch_train_finished')})"),
            figure(
                "Last good checkpoint", "s", f"min({of_run('rankwatch_checkpoint_last_good_age_seconds')})"
            ),
            findings_figure("Critical findings", "critical", "red"),
            findings_figure("Warnings", "warning", "orange"),
            graph("Loss over ranks", "none", {kind: f"{kind}({loss})" for kind in ("avg", "min", "max")}),
            graph("Gradient norm", "none", {"largest": f"max({of_run('rankwatch_train_gradient_norm')})"}),
            graph("Learning rate", "sci", {"rate": f"max({of_run('rankwatch_train_learning_rate')})"}),
            per_second("Samples a second", "short", "rankwatch_train_samples_total"),
            per_second("Tokens a second", "short", "rankwatch_train_tokens_total"),
            per_second("FLOP/s", "flops", "rankwatch_train_flops_total"),
            graph(
                "Share of peak FLOP/s",
                "percentunit",
                {"mean": f"avg({of_run('rankwatch_train_utilization_ratio')})"},
            ),
            graph(
                "Memory between steps, highest",
                "bytes",
                {"{{place}}": f"max by (place) ({of_run('rankwatch_train_memory_bytes')})"},
            ),
            graph("Step time, slowest ranks", "s", {BY_RANK: f"topk(8, {step_s})"}),
            graph("Time per step by phase", "s", {"{{phase}}": f"avg by (phase) ({phases})"}),
            graph(
                "Logged by the job",
                "none",
                {"{{name}}": f"avg by (name) ({of_run('rankwatch_train_logged')})"},
            ),
            graph(
                "GPU use, lowest", "percentunit", {gpu: f"bottomk(8, {of_run('hw_gpu_utilization_ratio')})"}
            ),
            graph("GPU memory, highest", "bytes", {gpu: f"topk(8, {of_run('hw_gpu_memory_usage_bytes')})"}),
            graph(
                "GPU temperature, highest", "celsius", {gpu: f"topk(8, {of_run('hw_temperature_celsius')})"}
            ),
            graph(
                "CPU use",
                "percentunit",
                {"{{host_name}}": f"topk(8, {of_run('system_cpu_utilization_ratio')})"},
            ),
            graph(
                "Rank memory, highest", "bytes", {BY_RANK: f"topk(8, {of_run('process_memory_usage_bytes')})"}
            ),
            graph(
                "Checkpoint time",
                "s",
                {"{{operation}}": f"max by (operation) ({of_run('rankwatch_checkpoint_duration_seconds')})"},
            ),
        ],
    )


def layers() -> dashboard.Dashboard:
    def by_tensor(title: str, statistic: str, lowest: bool = False) -> timeseries.Panel:
        pick, over_ranks = ("bottomk", "min") if lowest else ("topk", "max")
        expression = f"{pick}(20, {over_ranks} by (tensor) (rankwatch_tensor_{statistic}{{{TENSORS}}}))"
        return graph(title, "none", {"{{tensor}}": expression}).span(12)

    tensor = choice("tensor", f'rankwatch_tensor_norm{{{RUN}, scope="$scope"}}', "tensor")
    return board(
        "layers",
        [
            by_tensor("Largest norms", "norm"),
            by_tensor("Smallest norms", "norm", lowest=True),
            by_tensor("Largest values", "max"),
            by_tensor("Smallest values", "min", lowest=True),
            by_tensor("Means", "mean"),
            by_tensor("Zeros", "zeros"),
            by_tensor("NaNs", "nans"),
            by_tensor("Infinities", "infs"),
        ],
        (
            choice("scope", of_run("rankwatch_tensor_norm"), "scope"),
            tensor.multi(True).include_all(True).all_value(".*"),
        ),
    )


def integrity() -> dashboard.Dashboard:
    events = f'{{service_name=~".+"}} | event_name="rankwatch.finding" | {RUN}'
    findings = logs.Panel().title("Findings: open one for the link to its step's trace").datasource(LOKI)
    findings.with_target(loki.Dataquery().expr(events).ref_id("Q0")).span(24).height(10)

    def total(metric: str, label: str = "") -> str:
        return f"sum by ({label}) ({of_run(metric)})"

    def of_kinds(title: str, kinds: str) -> timeseries.Panel:
        counts = f'sum by (kind) (rankwatch_findings_total{{{RUN}, kind=~"{kinds}"}})'
        return graph(title, "none", {"{{kind}}": counts})

    return board(
        "integrity",
        [
            findings.show_time(True).wrap_log_message(True).enable_log_details(True),
            graph(
                "Findings",
                "none",
                {
                    "{{severity}} {{kind}} {{rankwatch_suspect_host}}": total(
                        "rankwatch_findings_total", "kind, severity, rankwatch_suspect_host"
                    )
                    + " > 0"
                },
            ),
            of_kinds("Loop, data and resume", "training_loop|repeated_data|no_learning|resume"),
            of_kinds("Speed and memory", "slowdown|straggler|memory_growth"),
            graph(
                "Steps that were not finite, or skipped",
                "none",
                {
                    "not finite": f"max({of_run('rankwatch_train_non_finite_steps_total')})",
                    "skipped": f"max({of_run('rankwatch_train_skipped_steps_total')})",
                },
            ),
            graph("Loss scale", "none", {"lowest": f"min({of_run('rankwatch_train_loss_scale')})"}),
            graph(
                "Checkpoints",
                "none",
                {"{{verdict}}": total("rankwatch_checkpoint_verified_total", "verdict")},
            ),
            graph(
                "GPU errors",
                "none",
                {"{{host_name}} {{error_type}}": total("hw_errors_total", "host_name, error_type")},
            ),
            graph(
                "Share of steps checked, lowest rank",
                "percentunit",
                {"{{check}}": f"min by (check) ({of_run('rankwatch_sdk_coverage')})"},
            ),
            graph(
                "Steps between checks", "none", {"interval": f"max({of_run('rankwatch_sdk_check_interval')})"}
            ),
            graph(
                "Records that ranks dropped",
                "none",
                {"dropped": total("rankwatch_sdk_dropped_records_total")},
            ),
            graph(
                "Waiting for a backend",
                "none",
                {"{{destination}}": "sum by (destination) (rankwatch_agent_queued)"},
            ),
            graph(
                "Dropped by agents", "none", {"{{reason}}": "sum by (reason) (rankwatch_agent_dropped_total)"}
            ),
        ],
    )


def runbooks() -> dashboard.Dashboard:
    """An alert's link opens one panel, whose id follows from its heading and so never changes."""
    built = dashboard.Dashboard("rankwatch: runbooks").uid("rankwatch-runbooks").tags(["rankwatch"])
    for heading, entry in re.findall(r"^### (.*?)\n(.*?)(?=^##|\Z)", RUNBOOKS.read_text(), re.M | re.S):
        # Grafana cannot follow links among the manual's files.
        content = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", entry).strip()
        panel_id = zlib.crc32(heading.lower().replace(" ", "-").encode()) % 100_000
        built.with_panel(text.Panel().title(heading).content(content).id(panel_id).span(12).height(7))
    return built


def dashboards() -> dict[str, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    makers = (job, layers, integrity, runbooks)
    return {f"{make.__name__}.json": f"{encoder.encode(make().build())}\n" for make in makers}


if __name__ == "__main__":
    for name, content in dashboards().items():
        (FOLDER / name).write_text(content)
