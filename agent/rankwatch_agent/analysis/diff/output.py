"""Shows an explanation in the terminal, and writes it as a spreadsheet."""

import csv
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rankwatch.environment.config_files import UNREAD
from rankwatch_agent.analysis.diff.divergence import Divergence
from rankwatch_agent.analysis.diff.explain import MEASURED, Explanation
from rankwatch_agent.detect.config.settings import Difference
from rankwatch_agent.detect.config.values import shown
from rankwatch_agent.detect.wording import format_ranks
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.spreadsheet import keep_as_text

_HEADER = ("Setting", "A", "B", "About", "Where", "Ranks", "Detail")
_ROWS_SHOWN = 40
_CELL_CHARS = 160


def print_explanation(console: Console, result: Explanation, everything: bool) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(Text(shown(text), style), soft_wrap=True)

    say(f"A: {result.a}")
    say(f"B: {result.b}")
    console.print()
    agreement = "No difference." if result.all_read else "The settings that could be read agree."
    say(f"Most likely cause: {_phrase(result.differences[0])}" if result.differences else agreement, "bold")
    if result.parting:
        say(_divergence_line(result.parting))
    elif result.compared and result.compared.steps:
        steps, tensors, batches = result.compared
        say(
            f"The numbers agree bit for bit on {steps} steps "
            f"(every weight on {tensors}, the batch on {batches})."
        )
    settings = [each for each in result.differences if each.topic != MEASURED]
    rows = settings + result.noise if everything else settings[:_ROWS_SHOWN]
    if rows:
        console.print()
        console.print(_table(rows, None if everything else _CELL_CHARS))
    if hidden := len(settings) + len(result.noise) - len(rows):
        what = (
            "less likely or noise"
            if len(settings) > len(rows)
            else "noise such as ports, times and output paths"
        )
        say(f"{hidden} more not shown ({what}); --all shows them.", "dim")
    for note in result.notes:
        say(f"Note: {note}.", "dim")


def _phrase(cause: Difference) -> str:
    if cause.topic == MEASURED:
        return cause.detail
    a, b = (_cut(shown(value), _CELL_CHARS) for value in (cause.a, cause.b))
    if cause.name == UNREAD:
        return f"text that was not understood differs: {a} in A, {b} in B"
    return f"{cause.name} is {a} in A and {b} in B"


def _divergence_line(divergence: Divergence) -> str:
    equal = (
        ""
        if divergence.last_equal_step is None
        else f" All weights were equal entering step {divergence.last_equal_step}."
    )
    training = f" of training {divergence.training}" if divergence.training else ""
    return (
        f"The runs part at step {divergence.step}{training} on {format_ranks(divergence.ranks)}; "
        f"{divergence.first.replace('_', ' ')} went first: {divergence.detail}.{equal}"
    )


def _table(rows: list[Difference], cell_chars: int | None) -> Table:
    table = Table(
        *(Column(name, overflow="fold") for name in _HEADER[:5]), box=box.SIMPLE_HEAD, show_edge=False
    )
    for each in rows:
        where = ", ".join(each.where) + (f" ({format_ranks(each.ranks)})" if each.ranks else "")
        table.add_row(
            *(Text(_cut(shown(cell), cell_chars)) for cell in (each.name, each.a, each.b, each.topic, where))
        )
    return table


def _cut(text: str, chars: int | None) -> str:
    return text if chars is None or len(text) <= chars else f"{text[:chars]}..."


def check_spreadsheet_name(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise CommandError(f"{path}: the name must end in .csv or .xlsx")


def write_spreadsheet(path: Path, result: Explanation, everything: bool) -> None:
    divergence = _divergence_line(result.parting) if result.parting else ""
    rows = [_HEADER, *(_cells(each, divergence) for each in result.differences + result.noise * everything)]
    if path.suffix.lower() == ".xlsx":
        _write_xlsx(path, rows)
        return
    # The byte-order mark is how Excel knows that it is UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(keep_as_text, row) for row in rows)


def _cells(each: Difference, divergence: str) -> tuple[str, ...]:
    values = ("", "") if each.topic == MEASURED else (each.a, each.b)
    cells = (
        each.name,
        *values,
        each.topic,
        ", ".join(each.where),
        " ".join(map(str, each.ranks)),
        f"{each.detail}. {divergence}" if each.topic == MEASURED else "",
    )
    return tuple(map(shown, cells))


def _write_xlsx(path: Path, rows: list[tuple[str, ...]]) -> None:
    try:
        from openpyxl import Workbook
    except ImportError as error:
        raise CommandError(
            "an .xlsx file needs the `xlsx` extra (openpyxl); a .csv file needs nothing"
        ) from error
    book = Workbook()
    sheet = book.active
    sheet.title, sheet.freeze_panes = "Differences", "A2"
    for row in rows:
        sheet.append(row)
    for column in sheet.columns:
        width = max(len(cell.value or "") for cell in column)
        sheet.column_dimensions[column[0].column_letter].width = min(width + 2, 60)
        for cell in column:
            # Otherwise text that starts with "=" is stored as a formula.
            cell.data_type = "s"
    book.save(path)
