"""The fleet in the terminal: the runs, and below them, where the eye lands, the suspects."""

import time
from collections import Counter
from datetime import timedelta

from rich.console import Console
from rich.text import Text

from rankwatch.schema.findings import printable
from rankwatch_agent.analysis.fleet.summary import RunSummary
from rankwatch_agent.analysis.fleet.survey import Survey
from rankwatch_agent.analysis.fleet.suspects import Suspect
from rankwatch_agent.analysis.wording import counted
from rankwatch_agent.detect.wording import abridged

_LATEST_RUNS = 20
_UNREAD_SHOWN = 5


def print_fleet(
    out: Console, found: Survey, nodes: list[Suspect], devices: list[Suspect], all_runs: bool
) -> None:
    shown = found.runs if all_runs else found.runs[-_LATEST_RUNS:]
    heads = ("run", "started", "state", "ranks", "attempts", "time", "goodput", "findings")
    _print_table(out, heads, [_run_row(run) for run in shown])
    for what, suspects in (("node", nodes), ("device", devices)):
        _print_table(out, (what, "verdict", "evidence", "last", "runs"), list(map(_suspect_row, suspects)))
    for cause in found.unread[:_UNREAD_SHOWN]:
        out.print(f"Not read: {printable(cause)}", soft_wrap=True)
    unread = f"; {len(found.unread):,} could not be read" if found.unread else ""
    out.print(f"{_totals(found, len(shown))}{unread}.", soft_wrap=True)
    if bad := [printable(node.host) for node in nodes if node.exclude]:
        out.print(f"Keep jobs off {abridged(bad)}.", style="bold red", soft_wrap=True)
    else:
        verdict = "Too little evidence to exclude a node." if nodes else "No evidence against any node."
        out.print(verdict, style="bold green")


def _totals(found: Survey, shown: int) -> str:
    text = f"{counted(len(found.runs), 'run')} on {counted(len(found.hosts), 'node')}"
    text += f" (the latest {shown} are listed)" if shown < len(found.runs) else ""
    if wall_s := sum((run.wall_seconds or 0) * run.ranks for run in found.runs):
        useful_s = sum((run.wall_seconds or 0) * run.ranks * (run.goodput or 0) for run in found.runs)
        text += f", with {useful_s / wall_s:.0%} of the ranks' time in productive steps"
    return text


def _run_row(run: RunSummary) -> tuple[str, ...]:
    findings = [f"{run.criticals} critical"] * bool(run.criticals)
    findings += [counted(run.warnings, "warning")] * bool(run.warnings)
    return (
        run.name if run.path else f"{run.name} (pruned)",
        _when(run.started_ns),
        run.state,
        f"{run.ranks:,}",
        str(run.attempts),
        "" if run.wall_seconds is None else str(timedelta(seconds=round(run.wall_seconds))),
        "" if run.goodput is None else f"{run.goodput:.0%}",
        ", ".join(findings),
    )


def _suspect_row(suspect: Suspect) -> tuple[str, ...]:
    kinds = Counter(each.kind for each in suspect.evidence)
    return (
        f"{suspect.host} {suspect.device or ''}".strip(),
        "exclude" if suspect.exclude else "watch",
        ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()),
        _when(suspect.evidence[-1].time_ns),
        abridged(suspect.runs[::-1]),
    )


def _when(time_ns: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(time_ns / 1e9)) if time_ns else ""


def _print_table(out: Console, heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    """No cell is folded or cut, so that a name can be copied, and found with grep."""
    if not rows:
        return
    lines = [heads, *(tuple(map(printable, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    head, *body = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    out.print(Text.assemble((head, "bold"), "\n", "\n".join(body), "\n"), soft_wrap=True)
