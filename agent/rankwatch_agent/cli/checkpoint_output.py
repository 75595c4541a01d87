"""What the `checkpoint` commands print for people."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich import filesize, progress
from rich.table import Table
from rich.text import Text

from rankwatch.checkpoint import CheckpointError, Comparison, Difference, Latest, Report
from rankwatch.checkpoint.report import counted
from rankwatch.safety.scrub import scrub_text
from rankwatch.schema.findings import printable
from rankwatch_agent.cli.common import console
from rankwatch_agent.errors import CommandError

if TYPE_CHECKING:
    from rankwatch_agent.analysis.saves import Save

_STYLES = {
    "valid": "green",
    "unverified": "yellow",
    "in_progress": "yellow",
    "incomplete": "red",
    "corrupt": "red",
}
_MAX_LINES = 20


@contextlib.contextmanager
def working(label: str, in_bytes: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a progress bar's callback on a terminal, and turns the library's errors into the command's."""
    screen = console(stderr=True)
    amount = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        if in_bytes
        else [progress.TaskProgressColumn()]
    )
    bar = progress.Progress(
        label, progress.BarColumn(), *amount, progress.TimeRemainingColumn(), console=screen, transient=True
    )
    try:
        if not screen.is_terminal:
            yield None
            return
        with bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
    except CheckpointError as error:
        raise CommandError(printable(scrub_text(str(error)))) from error


def print_report(report: Report, quick: bool = False) -> None:
    _print_verdict(report.verdict, report)
    checked = report.checked
    if report.verdict == "valid":
        _say(f"  The content matches {'its manifest' if checked.sealed else 'the checksums in its files'}.")
    elif report.ok and quick:
        _say("  Complete and well formed. Without --quick, the content is read too.")
    elif report.ok:
        _say("  Complete and well formed, but its content has no checksum. Seal it to catch later damage.")
    elif report.weights_load:
        _say("  The weights load, but training cannot resume from it.")


def print_sealed(report: Report, algorithm: str) -> None:
    _print_verdict("sealed" if report.ok else report.verdict, report)
    _say(f"  Hashed with {algorithm}." if report.ok else "  It is not sealed.")
    if any("manifest" in problem.message for problem in report.problems):
        _say("  If it was changed on purpose, seal it with --replace.")


def _print_verdict(word: str, report: Report) -> None:
    checked = report.checked
    facts = [
        report.format,
        *([] if report.step is None else [f"step {report.step}"]),
        counted(checked.files, "file"),
    ]
    facts += [counted(checked.tensors, "tensor")] * bool(checked.tensors) + [
        f"{filesize.decimal(checked.bytes)} read"
    ] * bool(checked.bytes)
    line = Text.assemble(
        (word, f"bold {_STYLES[report.verdict]}"), printable(f": {report.path} ({', '.join(facts)})")
    )
    console().print(line, soft_wrap=True)
    _print_some([str(problem) for problem in report.problems], "  ")
    _print_some([str(warning) for warning in report.warnings], "  warning: ")


def print_latest(found: Latest, parent: str) -> None:
    """Only the path goes to stdout."""
    lines = [f"passed over {path}: {reason}" for path, reason in found.passed_over.items()]
    lines += [f"warning: {warning}" for warning in found.warnings]
    if found.path is None:
        lines.append(f"no checkpoint in {parent} can be resumed")
    for line in lines:
        print(f"rankwatch: {printable(line)}", file=sys.stderr)
    if found.path is not None:
        sys.stdout.buffer.write(os.fsencode(found.path) + b"\n")


def print_saves(saves: "list[Save]") -> None:
    for save in saves:
        facts = [f"attempt {save.attempt}"] * any(each.attempt for each in saves[-1:])
        facts += [f"training {save.line}"] * bool(save.line) + [f"step {save.step}", f"files {save.verdict}"]
        if save.location is None:
            facts.append("not visible from here" if save.is_out_of_sight else "written over")
        word = save.verdict if save.problems else save.standing.word
        reason = next(iter(save.problems), save.standing.reason)
        _say(f"{word}: {save.location or save.path} ({', '.join(facts)}){f': {reason}' if reason else ''}")
    if not saves:
        _say("No save was seen in this run.")


def print_comparison(comparison: Comparison, show_all: bool) -> None:
    rows = [row for row in comparison.tensors if show_all or not row.identical]
    if rows:
        table = Table(box=None, pad_edge=False)
        table.add_column("tensor", overflow="fold")
        for header in ("shape", "elements", "differing", "L2", "cosine", "largest", "identical"):
            table.add_column(header, justify="right", no_wrap=True)
        for row in rows:
            table.add_row(*_cells(row))
        screen = console()
        screen.width = screen.width if screen.is_terminal else 4096
        screen.print(table)
    _print_some(comparison.only_in_a, "only in A: ")
    _print_some(comparison.only_in_b, "only in B: ")
    _print_some([str(problem) for problem in comparison.problems], "problem: ")
    _print_some(comparison.notes, "note: ")
    _say(_summary(comparison))


def _cells(row: Difference) -> list[str]:
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in row.shapes]
    if row.dtypes[0] != row.dtypes[1]:
        shapes = [f"{shape} {dtype}" for shape, dtype in zip(shapes, row.dtypes, strict=True)]
    figures = ((row.differing_elements, ","), (row.l2, ".3g"), (row.cosine, ".6f"), (row.max_abs_diff, ".3g"))
    return [
        printable(row.name or "(the tensor)"),
        " vs ".join(dict.fromkeys(shapes)),
        f"{row.elements:,}",
        *("-" if value is None else format(value, spec) for value, spec in figures),
        "yes" if row.identical else "no",
    ]


def _summary(comparison: Comparison) -> str:
    total = counted(len(comparison.tensors), "tensor")
    if comparison.identical:
        return f"identical: {total}"
    if not comparison.differs:
        return f"within the tolerance of {comparison.tolerance:g}: {total}"
    beyond = sum(row.exceeds(comparison.tolerance) for row in comparison.tensors)
    counts = {
        "only in A": len(comparison.only_in_a),
        "only in B": len(comparison.only_in_b),
        "with unequal copies": len(comparison.problems),
    }
    return ", ".join(
        [
            f"different: {beyond:,} of {total}",
            *(f"{count:,} {what}" for what, count in counts.items() if count),
        ]
    )


def _print_some(lines: list[str], prefix: str) -> None:
    for line in lines[:_MAX_LINES]:
        _say(prefix + line)
    if len(lines) > _MAX_LINES:
        _say(f"{prefix}and {len(lines) - _MAX_LINES:,} more, which --json lists")


def _say(line: str) -> None:
    print(printable(line))
