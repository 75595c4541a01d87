"""`rankwatch findings`: the list of a run's findings."""

from typing import Annotated

import typer

from rankwatch.schema.findings import printable
from rankwatch_agent.cli.common import JsonOption, RunArgument, console, print_json


def command(
    run: RunArgument,
    coverage: Annotated[
        bool, typer.Option("--coverage", help="List every check, and all that was left out.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List a run's findings, with what was checked. Exits 1 on a warning, a critical or a gap in the record.

    Example: rankwatch findings rankwatch-runs --json
    """
    from rankwatch_agent.cli.summary import print_summary
    from rankwatch_agent.store.run_folder import open_run

    opened = open_run(run)
    findings, gaps = opened.findings(), opened.gaps()
    if as_json:
        print_json([finding.to_json() for finding in findings])
        if gaps:
            typer.echo(printable(f"rankwatch: the record has a gap: {gaps[0].why}"), err=True)
    else:
        print_summary(console(), opened, findings, in_full=coverage)
    raise typer.Exit(int(bool(gaps) or any(finding.severity != "info" for finding in findings)))
