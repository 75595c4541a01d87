"""A run's status as a terminal shows it."""

from collections import Counter, defaultdict
from datetime import timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwatch.schema.findings import printable
from rankwatch_agent.analysis.goodput import LABELS, Goodput
from rankwatch_agent.analysis.status import RankStatus, State, Status
from rankwatch_agent.analysis.vitals import describe
from rankwatch_agent.cli.summary import SEVERITY_STYLES
from rankwatch_agent.detect.wording import format_ranks

# Those that need a look come first.
_STATE_STYLES: dict[State, str] = {
    "failed": "bold red",
    "stopped": "bold red",
    "lost": "yellow",
    "paused": "yellow",
    "running": "green",
    "exited": "dim",
}
_MAX_RANKS = 16
_MAX_DETAILS = _MAX_FINDINGS = 5


def render(status: Status) -> Group:
    states = Counter(rank.state for rank in status.ranks)
    counts = (
        ", ".join(f"{states[state]:,} {state}" for state in _STATE_STYLES if states[state]) or "no rank yet"
    )
    attempt = f", attempt {status.attempt}" if status.attempt else ""
    attempt += f", training {status.training}" if status.training else ""
    title = f"Run {printable(status.run)}{attempt} ({'live' if status.live else 'ended'}): {counts}"
    parts: list[RenderableType] = [Text(title, "bold")]
    if status.goodput:
        parts.append(Text(_goodput_line(status.goodput)))
    if status.vitals:
        parts += [Text(f"{label}: {printable(text)}") for label, text in describe(status.vitals)]
    if status.ranks:
        parts += [Text(), _table(_chosen(status))]
    if len(status.ranks) > _MAX_RANKS:
        parts.append(Text(f"{len(status.ranks) - _MAX_RANKS:,} more ranks; --json has them all.", "dim"))
    return Group(*parts, *_detail_lines(status.ranks), Text(), *_finding_lines(status))


def _chosen(status: Status) -> list[RankStatus]:
    """Suspects, then ranks in a bad state, then the slowest."""
    suspects = {
        rank
        for found in status.findings
        if (found.attempt, found.training) == (status.attempt, status.training)
        for rank in found.ranks
    }
    states = list(_STATE_STYLES)
    by_concern = sorted(
        status.ranks,
        key=lambda rank: (rank.rank not in suspects, states.index(rank.state), -(rank.own_seconds or 0)),
    )
    return sorted(by_concern[:_MAX_RANKS], key=lambda rank: rank.rank or 0)


def _table(ranks: list[RankStatus]) -> Table:
    table = Table(box=None, pad_edge=False)
    columns: dict[str, list[str]] = {
        "rank": ["?" if rank.rank is None else str(rank.rank) for rank in ranks],
        "host": [rank.host for rank in ranks],
        "state": [rank.state for rank in ranks],
        "step": ["" if rank.step is None else f"{rank.step:,}" for rank in ranks],
        "loss": ["" if rank.loss is None else f"{rank.loss:.4g}" for rank in ranks],
        "step time": [_duration(rank.step_seconds) for rank in ranks],
        "own time": [_duration(rank.own_seconds) for rank in ranks],
        "input": [_duration(rank.input_seconds) for rank in ranks],
        "last step": [_ago(rank.seconds_since_step) for rank in ranks],
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    for heading in shown:
        table.add_column(
            heading, justify="left" if heading in ("host", "state") else "right", overflow="fold"
        )
    for row, rank in enumerate(ranks):
        style = {"state": _STATE_STYLES[rank.state]}
        table.add_row(
            *(Text(printable(cells[row]), style.get(heading, "")) for heading, cells in shown.items())
        )
    return table


def _detail_lines(ranks: list[RankStatus]) -> list[Text]:
    """Ranks that stand in the same place share a line, and the odd ones come first."""
    groups = defaultdict(list)
    for rank in ranks:
        if rank.detail:
            groups[rank.detail].append(rank.rank)
    fewest_first = sorted(groups.items(), key=lambda group: len(group[1]))[:_MAX_DETAILS]
    lines = (
        f"{format_ranks(members, as_ranges=True)}: {printable(detail)}" for detail, members in fewest_first
    )
    return [Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines]


def _finding_lines(status: Status) -> list[Text]:
    lines = []
    alarms = [finding for finding in status.findings if finding.severity != "info"]
    for finding in (alarms or status.findings)[-_MAX_FINDINGS:]:
        label = (f"{finding.severity} {finding.kind}", SEVERITY_STYLES[finding.severity])
        lines.append(Text.assemble(label, f": {printable(finding.message)}"))
    if hidden := len(status.findings) - len(lines):
        lines.append(Text(f"{hidden:,} more; `rankwatch findings` lists them all.", "dim"))
    lines += [Text(f"The record has a gap: {printable(why)}", "yellow") for why in status.gaps]
    return lines or [Text("No findings so far." if status.live else "No findings.", "green")]


def _goodput_line(goodput: Goodput) -> str:
    lost = [
        f"{LABELS[name]} {seconds / goodput.wall_s:.0%}"
        for name, seconds in sorted(goodput.seconds.items(), key=lambda item: -item[1])
        if name != "productive" and seconds > 0.005 * goodput.wall_s
    ]
    rest = f"; {', '.join(lost)}" if lost else ""
    return f"Goodput {goodput.fraction:.0%} of {timedelta(seconds=round(goodput.wall_s))}{rest}"


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"


def _ago(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:,.0f} s ago"
