"""Shows a plan against the even split, and writes its settings."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.table import Column, Table

from rankwatch_agent.balance import frameworks
from rankwatch_agent.balance.costs import KIND_ORDER, NONE
from rankwatch_agent.balance.drawing import LEGEND, schedule_svg, schedule_text
from rankwatch_agent.balance.measured import MeasuredPipeline
from rankwatch_agent.balance.plan import Plan
from rankwatch_agent.balance.planner import Outcome
from rankwatch_agent.detect.config.values import shown

_MAX_DRAWING_COLUMNS = 140


def to_json(outcome: Outcome, measured: MeasuredPipeline | None) -> dict[str, Any]:
    best, even = outcome.best, outcome.even
    costs, limit_mb = best.problem.costs, best.problem.limit_mb
    return {
        **_figures(best),
        "offset": frameworks.offsets(best),
        **frameworks.recompute_lists(best),
        "kinds": list(best.kinds),
        **{f"even_{name}": value for name, value in _figures(even).items()},
        "even_fits": even.fits,
        "memory_limit": limit_mb if math.isfinite(limit_mb) else None,
        "time_unit": costs.time_unit or None,
        "optimal": bool(outcome.optimal),
        "lower_bound": float(outcome.lower_bound),
        "estimated": costs.estimated,
        "megatron": frameworks.megatron_arguments(best),
        "torch": frameworks.torch_settings(best),
        "mindformers": frameworks.mindformers_settings(best),
        "measured": measured and asdict(measured),
        "notes": _notes(outcome),
    }


def _figures(plan: Plan) -> dict[str, Any]:
    return {
        "layers": plan.by_chunk(plan.sizes),
        "step_time": plan.step_time,
        "bubble": plan.bubble,
        "stage_times": plan.stage_times,
        "memory": plan.memory_mb,
    }


def print_measured(console: Console, measured: MeasuredPipeline) -> None:
    stages = ", ".join(map(_number, measured.stage_times))
    console.print(
        f"Measured over {measured.steps} steps: {_number(measured.step_time)} ms a step, "
        f"bubble {measured.bubble:.1%}. The stages are busy for {stages} ms.",
        soft_wrap=True,
    )


def print_outcome(console: Console, outcome: Outcome) -> None:
    def say(text: str = "", style: str | None = None) -> None:
        console.print(shown(text), style=style, soft_wrap=True)

    best, even = outcome.best, outcome.even
    problem, schedule = best.problem, best.problem.schedule
    chunks = f" of {schedule.chunks} chunks" if schedule.chunks > 1 else ""
    limit = f", {_number(problem.limit_mb)} MB each" if math.isfinite(problem.limit_mb) else ""
    say(
        f"{len(best.kinds)} layers on {schedule.stages} stages{chunks}{limit}, "
        f"{schedule.micro_batches} micro-batches"
    )
    if problem.costs.estimated:
        say("These costs are estimates from the model's sizes, not measurements.", "bold")
    gain = f", {1 - best.step_time / even.step_time:.1%} less than the even split" if even.fits else ""
    say(f"Plan:       {_summary(best)}{gain}", "bold")
    say(f"Even split: {_summary(even)}{'' if even.fits else ', over the memory limit'}")
    say()
    console.print(_stage_table(best, even))
    say()
    width = max(20, min(console.width - 5, _MAX_DRAWING_COLUMNS))
    for stage, line in enumerate(schedule_text(best, width)):
        say(f"{stage:>3} {line}")
    say(f"    {LEGEND}", "dim")
    say()
    say(f"Megatron:    {shlex.join(frameworks.megatron_arguments(best))}")
    torch = frameworks.torch_settings(best)
    say(f"torch:       {torch['schedule']}, split before {', '.join(torch['split_spec']) or 'nothing'}")
    if torch["checkpoint"]:
        say(f"             checkpoint {', '.join(_recomputed_ranges(best))}")
    mindformers = frameworks.mindformers_settings(best)
    say(f"MindFormers: offset: {mindformers['model']['model_config']['offset']}")
    for name, counts in mindformers["recompute_config"].items():
        say(f"             {name}: {json.dumps(counts)}")
    for note in _notes(outcome):
        say(f"Note: {note}.", "dim")


def write_settings(folder: Path, outcome: Outcome) -> list[str]:
    """Returns the names of the files."""
    best = outcome.best
    drawn = {f"Plan: {_summary(best)}": best, f"Even split: {_summary(outcome.even)}": outcome.even}
    files = {
        "megatron.args": shlex.join(frameworks.megatron_arguments(best)) + "\n",
        "torch.json": json.dumps(frameworks.torch_settings(best), indent=2) + "\n",
        "mindformers.yaml": yaml.safe_dump(frameworks.mindformers_settings(best), default_flow_style=None),
        "schedule.svg": schedule_svg(drawn),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    return list(files)


def _recomputed_ranges(plan: Plan) -> Iterator[str]:
    for kind, run in groupby(range(len(plan.kinds)), plan.kinds.__getitem__):
        first, *rest = map(plan.problem.costs.layer_name, run)
        if kind != NONE:
            yield f"{' to '.join([first, *rest[-1:]])} ({kind})"


def _summary(plan: Plan) -> str:
    time = f"{_number(plan.step_time)} {plan.problem.costs.time_unit}".strip()
    return f"{time} a step, bubble {plan.bubble:.1%}, peak {_number(max(plan.memory_mb))} MB"


def _stage_table(best: Plan, even: Plan) -> Table:
    header = ("Stage", "Layers", "Recompute", "Time", "MB", "Even: layers", "Time", "MB")
    columns = (
        Column(name, justify="left" if name == "Recompute" else "right", overflow="fold") for name in header
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    schedule = best.problem.schedule

    def cells(plan: Plan, stage: int) -> list[str]:
        layers = "+".join(str(plan.sizes[slot]) for slot in schedule.slots_of(stage))
        return [layers, _number(plan.stage_times[stage]), _number(plan.memory_mb[stage])]

    for stage in range(schedule.stages):
        kinds = Counter(best.kinds[index] for slot in schedule.slots_of(stage) for index in best.spans[slot])
        recomputed = ", ".join(f"{kinds[kind]} {kind}" for kind in KIND_ORDER if kinds[kind] and kind != NONE)
        layers, *figures = cells(best, stage)
        table.add_row(str(stage), layers, recomputed or NONE, *figures, *cells(even, stage))
    return table


def _notes(outcome: Outcome) -> list[str]:
    best = outcome.best
    notes = list(best.problem.costs.notes)
    if not outcome.optimal:
        gap = 1 - outcome.lower_bound / best.step_time
        notes.append(f"--time-limit ended the search; no plan can be more than {max(gap, 1e-4):.2%} faster")
    schedule = best.problem.schedule
    if schedule.chunks > 1 and schedule.micro_batches % schedule.stages:
        notes.append("frameworks may refuse to interleave unless the stages divide the micro-batches")
    megatron = frameworks.as_megatron_runs_it(best)
    if megatron is None or list(megatron.kinds) != list(best.kinds):
        effect = f": {_summary(megatron)}" if megatron else ""
        notes.append(
            f"Megatron has one recomputation setting for all stages, so its arguments differ{effect}"
        )
    if not frameworks.lists_are_exact(best):
        notes.append(
            "MindFormers' lists count a stage's first layers, but this plan picks others: see torch's list"
        )
    return notes


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
