"""A run's summary for the terminal: the verdict, each finding, and what was and was not checked."""

import shlex

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rankwatch.schema.findings import Finding, printable
from rankwatch_agent.analysis import wording
from rankwatch_agent.analysis.coverage import run_coverage
from rankwatch_agent.analysis.history import History, TrainingKey
from rankwatch_agent.analysis.saves import saves_of, where_to_resume
from rankwatch_agent.store.run_folder import Run

SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "dim", "clean": "bold green"}
_MAX_TRAININGS = 20


def print_summary(out: Console, run: Run, findings: list[Finding], in_full: bool = False) -> None:
    """`in_full` lists every check and every gap."""
    history = History(run)
    coverage = run_coverage(run, history.timeline)
    lines = sorted({history.timeline.line(key) for key in history.timeline.trainings})
    severity, verdict = wording.verdict(findings, coverage)
    trainings = f", {len(lines):,} trainings" if len(lines) > 1 else ""
    out.print(
        f"Run {printable(run.name)}: {wording.extent(coverage)}{trainings}", style="bold", soft_wrap=True
    )
    out.print(verdict, style=SEVERITY_STYLES[severity])
    for finding in findings:
        places = [f"attempt {finding.attempt}"] * (coverage.attempts > 1)
        places += [f"training {_line_of(finding, history)}"] * (len(lines) > 1)
        _print_finding(out, finding, ", ".join(places))
    if len(lines) > 1:
        _print_trainings(out, history, findings, lines)
    elif (severity == "critical" or coverage.breaks) and (saves := saves_of(history)):
        out.print(f"\n{printable(where_to_resume(saves))}", soft_wrap=True)
    gaps = wording.gap_rows(coverage, that_matter=not in_full)
    if in_full:
        _print_rows(out, "Checked", wording.check_rows(coverage))
    elif line := wording.coverage_line(coverage):
        out.print(f"\n{line}" if findings or trainings else line, soft_wrap=True)
    _print_rows(out, "Not checked", gaps)
    if len(wording.gap_rows(coverage)) > len(gaps):
        hint = f"What else was left out: rankwatch findings {shlex.quote(str(run.path))} --coverage"
        out.print(printable(hint), style="dim", soft_wrap=True)


def point_to_report(out: Console, run: Run) -> None:
    out.print(f"\nSee the whole run: rankwatch report {shlex.quote(str(run.path))}", soft_wrap=True)


def _print_finding(out: Console, finding: Finding, place: str) -> None:
    place = f" ({place})" if place else ""
    label = (f"{finding.severity} {finding.kind}{place}", SEVERITY_STYLES[finding.severity])
    out.print(Text.assemble("\n", label, f": {printable(finding.message)}"), soft_wrap=True)
    if symptoms := wording.symptoms(finding):
        out.print(f"  Followed by: {symptoms}", soft_wrap=True)


def _line_of(finding: Finding, history: History) -> int:
    return history.timeline.line(TrainingKey(finding.attempt, finding.training))


def _print_trainings(out: Console, history: History, findings: list[Finding], lines: list[int]) -> None:
    """A verdict for each. Of very many, those with an alarm."""
    saves, timeline = saves_of(history), history.timeline
    alarms = [finding for finding in findings if finding.severity != "info"]
    alarmed = {_line_of(finding, history) for finding in alarms}
    shown = sorted(sorted(lines, key=lambda line: line not in alarmed)[:_MAX_TRAININGS])
    out.print()
    for line in shown:
        parts = [one for key, one in timeline.trainings.items() if timeline.line(key) == line]
        steps = sum(max(map(one.steps, one.last_steps), default=0) for one in parts)
        kinds = dict.fromkeys(
            f"{one.severity} {one.kind}" for one in alarms if _line_of(one, history) == line
        )
        own = [save for save in saves if save.line == line]
        verdict = f"Training {line}, {wording.counted(steps, 'step')}: {', '.join(kinds) or 'no alarm'}."
        out.print(printable(f"{verdict} {where_to_resume(own)}" if own else verdict), soft_wrap=True)
    if len(lines) > len(shown):
        out.print(f"and {len(lines) - len(shown):,} more trainings")


def _print_rows(out: Console, title: str, rows: list[tuple[str, str]]) -> None:
    if not rows:
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    out.print(f"\n{title}", style="bold")
    out.print(Padding(table, (0, 2), expand=False))
