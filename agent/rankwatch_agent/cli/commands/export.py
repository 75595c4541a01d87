"""`rankwatch export`: a run's per-tensor figures as CSV, or its telemetry as OTLP JSON lines."""

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankwatch.schema.tensors import TensorTable
from rankwatch_agent.cli.common import JsonOption, RunArgument, console, print_json
from rankwatch_agent.errors import CommandError

if TYPE_CHECKING:
    from rankwatch_agent.store.run_folder import Run


class Format(str, Enum):
    csv = "csv"
    otlp_json = "otlp-json"


def command(
    run: RunArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the files.")
    ] = Path("rankwatch-export"),
    file_format: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="Per-tensor rows, or OTLP requests.")
    ] = Format.csv,
    steps_per_file: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Split each rank's CSV into files of N steps.")
    ] = None,
    scope: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only CSV rows of this scope. May be repeated.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's per-tensor figures as CSV for each rank, or its telemetry as OTLP JSON lines.

    Example: rankwatch export rankwatch-runs --format csv --steps-per-file 100 -o figures
    """
    from rankwatch_agent.analysis.wording import counted
    from rankwatch_agent.store.run_folder import open_run

    if file_format is not Format.csv and (steps_per_file or scope):
        raise CommandError("--steps-per-file and --scope are for --format csv")
    opened, output = open_run(run), output.expanduser()
    if output.exists() and not output.is_dir():
        raise CommandError(f"{output} is a file; -o takes a folder")
    try:
        is_csv = file_format is Format.csv
        lines = (
            _write_csv(opened, output, scope or [], steps_per_file) if is_csv else _write_otlp(opened, output)
        )
    except OSError as error:
        raise CommandError(f"{error.filename or output}: {error.strerror}") from error
    if as_json:
        print_json(
            {"files": {str(path): count for path, count in lines.items()}, "dropped": opened.dropped()}
        )
        return
    what, files = "rows" if is_csv else "requests", counted(len(lines), "file")
    console().print(f"Wrote {sum(lines.values()):,} {what} to {files} in {output}", soft_wrap=True)
    for kind, count in opened.dropped().items():
        console(stderr=True).print(f"{count:,} {kind} are no longer in the run folder")


def _write_csv(run: "Run", folder: Path, scopes: list[str], steps_per_file: int | None) -> dict[Path, int]:
    from rankwatch_agent.store.tensor_csv import RECORD_TYPES, TensorCsv

    scopes = [scope.strip().lower() for scope in scopes]
    # Before any file is replaced.
    _check_scopes(run, scopes)
    files = TensorCsv(folder, scopes, steps_per_file)
    for source, record in run.records(*RECORD_TYPES):
        files.add(source, record)
    if not files.rows:
        raise CommandError(f"{run.path} holds no tensor figures")
    return files.rows


def _check_scopes(run: "Run", scopes: list[str]) -> None:
    seen: set[str] = set()
    for _, table in run.records(TensorTable):
        assert isinstance(table, TensorTable)
        seen.add(table.scope)
        if seen.issuperset(scopes):
            return
    if seen:
        raise CommandError(
            f"the run has no scope {min(set(scopes) - seen)!r}; it has {', '.join(sorted(seen))}"
        )


def _write_otlp(run: "Run", folder: Path) -> dict[Path, int]:
    from rankwatch_agent.otlp.json_encoding import to_json
    from rankwatch_agent.otlp.signals import SHAPES

    folder.mkdir(parents=True, exist_ok=True)
    lines = {}
    for signal, shape in SHAPES.items():
        path = folder / f"{signal}.jsonl"
        lines[path] = 0
        with path.open("wb") as file:
            for body in run.otlp(signal):
                file.write(to_json(shape.request.FromString(body)) + b"\n")
                lines[path] += 1
    return lines
