"""Draws a plan's simulated schedule: as text for the terminal, and as SVG."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import NamedTuple

import numpy as np

from rankwatch_agent.balance.plan import Plan
from rankwatch_agent.balance.schedule import Task

LEGEND = "f F forward, b B backward (the case alternates by micro-batch), . idle"

_WIDTH, _MARGIN, _ROW = 1200, 70, 22
# By direction, then by whether the chunk is odd.
_COLOURS = {False: ("#4c8eda", "#9cc3ee"), True: ("#3f9d6b", "#9fd6b6")}
_LABELLED_WIDTH = 14


class _Bar(NamedTuple):
    task: Task
    stage: int
    start: float
    end: float


def _bars(plan: Plan) -> Iterator[_Bar]:
    schedule = plan.problem.schedule
    ends = schedule.end_times(plan.durations)
    starts = ends - plan.durations[schedule.duration_rows]
    for task, start, end in zip(schedule.tasks, starts.tolist(), ends.tolist(), strict=True):
        yield _Bar(task, task.slot % schedule.stages, start, end)


def schedule_text(plan: Plan, width: int) -> list[str]:
    """One line for each stage. A column shows what runs at its middle."""
    rows = np.full((plan.problem.schedule.stages, width), ".")
    scale = width / plan.step_time
    for task, stage, start, end in _bars(plan):
        letter = ("bB" if task.backward else "fF")[task.micro_batch % 2]
        rows[stage, round(start * scale) : round(end * scale)] = letter
    return ["".join(row) for row in rows]


def schedule_svg(plans: Mapping[str, Plan]) -> str:
    """The plans one above the other, on one time axis, under their titles."""
    scale = (_WIDTH - _MARGIN - 10) / max(plan.step_time for plan in plans.values())
    shapes, top = [], 0
    for title, plan in plans.items():
        stages = plan.problem.schedule.stages
        shapes.append(f'<text x="8" y="{top + 24}" font-size="14" font-weight="bold">{escape(title)}</text>')
        top += 34
        shapes += [
            f'<text x="8" y="{top + stage * _ROW + 14}">stage {stage}</text>' for stage in range(stages)
        ]
        for task, stage, start, end in _bars(plan):
            x, y, width = _MARGIN + start * scale, top + stage * _ROW, (end - start) * scale
            colour = _COLOURS[task.backward][task.slot // stages % 2]
            shapes.append(
                f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{_ROW - 2}" fill="{colour}" '
                'stroke="white" stroke-width="0.5"/>'
            )
            if width >= _LABELLED_WIDTH:
                shapes.append(
                    f'<text x="{x + width / 2:.1f}" y="{y + 14}" text-anchor="middle">'
                    f"{task.micro_batch}</text>"
                )
        top += stages * _ROW
    shapes.append(
        f'<text x="8" y="{top + 22}">Blue is forward and green is backward; numbers are micro-batches.</text>'
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top + 34}" font-family="sans-serif" '
        f'font-size="11">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
