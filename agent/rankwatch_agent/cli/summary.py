"""A run's summary for the terminal: the verdict, each finding, and what was and was not checked."""

import shlex

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rankwatch.schema.findings import Finding, printable
from rankwatch_agent.analysis import wording
from rankwatch_agent.analysis.coverage import run_coverage
from rankwatch_agent.analysis.saves import last_good, list_saves
from rankwatch_agent.store.run_folder import Run

SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "dim", "clean": "bold green"}


def print_summary(out: Console, run: Run, findings: list[Finding]) -> None:
    coverage = run_coverage(run)
    severity, verdict = wording.verdict(findings, coverage)
    out.print(f"Run {printable(run.name)}: {wording.extent(coverage)}", style="bold", soft_wrap=True)
    out.print(verdict, style=SEVERITY_STYLES[severity])
    for finding in findings:
        _print_finding(out, finding, show_attempt=coverage.attempts > 1)
    if severity == "critical":
        _print_resume_point(out, run)
    _print_rows(out, "Checked", wording.check_rows(coverage))
    _print_rows(out, "Not checked", wording.gap_rows(coverage))


def point_to_report(out: Console, run: Run) -> None:
    out.print(f"\nSee the whole run: rankwatch report {shlex.quote(str(run.path))}", soft_wrap=True)


def _print_finding(out: Console, finding: Finding, show_attempt: bool) -> None:
    attempt = f" (attempt {finding.attempt})" if show_attempt else ""
    label = (f"{finding.severity} {finding.kind}{attempt}", SEVERITY_STYLES[finding.severity])
    out.print(Text.assemble("\n", label, f": {printable(finding.message)}"), soft_wrap=True)
    if symptoms := wording.symptoms(finding):
        out.print(f"  Followed by: {symptoms}", soft_wrap=True)


def _print_resume_point(out: Console, run: Run) -> None:
    saves = list_saves(run)
    if good := last_good(saves):
        out.print(
            f"\nLast good checkpoint: {printable(str(good.location))} (step {good.step})", soft_wrap=True
        )
    elif saves:
        out.print("\nNo checkpoint of this run is both whole and from before the fault.")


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
