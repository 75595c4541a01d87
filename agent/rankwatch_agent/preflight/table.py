"""A report as a terminal shows it."""

from collections import Counter

from rich.console import Group
from rich.table import Table
from rich.text import Text

from rankwatch_agent.preflight.results import Report

_STYLES = {"pass": "green", "fail": "bold red", "not_checked": "yellow"}
# Above this, the rows that passed would hide the others.
_MAX_ROWS = 64


def render(report: Report) -> Group:
    brief = len(report.checks) > _MAX_ROWS
    table = Table(box=None, pad_edge=False)
    for heading in ("node", "device", "check", "result"):
        table.add_column(heading, no_wrap=True)
    table.add_column("detail", overflow="fold")
    for check in report.checks:
        if not brief or check.status != "pass":
            result = Text(check.status.replace("_", " "), _STYLES[check.status])
            table.add_row(Text(check.node), Text(check.device), Text(check.name), result, Text(check.detail))
    counts = Counter(check.status for check in report.checks)
    lines = [Text(f"{counts['pass']} passed, {counts['fail']} failed, {counts['not_checked']} not checked.")]
    timed = [check for check in report.checks if check.seconds]
    if unjudged := sum(not check.compared_with for check in timed):
        lines.append(
            Text(f"{unjudged} of {len(timed)} times were not judged against a peer, a history or a baseline.")
        )
    summary = Group(*lines, verdict_line(report))
    return Group(table, Text(), summary) if table.rows else summary


def verdict_line(report: Report) -> Text:
    culprits = ", ".join(dict.fromkeys(check.node for check in report.checks if check.status == "fail"))
    words = f"preflight failed: {culprits}" if culprits else "preflight passed"
    return Text(words, _STYLES[report.verdict])
