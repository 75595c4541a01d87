"""`rankwatch findings`: the list of a run's findings."""

from typing import Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, RunArgument, console, print_json


def command(
    run: RunArgument,
    coverage: Annotated[
        bool, typer.Option("--coverage", help="List every check, and all that was left out.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List a run's findings, with what was checked. Exits 1 if any is a warning or critical.

    Example: rankwatch findings rankwatch-runs --json
    """
    from rankwatch_agent.cli.summary import print_summary
    from rankwatch_agent.store.run_folder import open_run

    opened = open_run(run)
    findings = opened.findings()
    if as_json:
        print_json([finding.to_json() for finding in findings])
    else:
        print_summary(console(), opened, findings, in_full=coverage)
    raise typer.Exit(int(any(finding.severity != "info" for finding in findings)))
