"""`rankwatch run`: a command, watched, and then its summary."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rankwatch_agent.cli.common import checked_settings, console

# Options after the command's name are the command's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    job: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The training command.")],
) -> None:
    """Run a command with RANKWATCH=1, print the run's summary on stderr, and return its exit status.

    With a backend set, it first waits up to RANKWATCH_DRAIN_SECONDS for the run to be delivered.

    Example: rankwatch run -- torchrun --nproc-per-node 4 train.py
    """
    from rankwatch.settings.core import AGENT, DIR
    from rankwatch_agent.cli.draining import await_delivery
    from rankwatch_agent.cli.launch import launch
    from rankwatch_agent.cli.summary import point_to_report, print_summary
    from rankwatch_agent.errors import CommandError

    settings = checked_settings()
    launched = launch(job, Path(settings[DIR]).expanduser(), {})
    out = console(stderr=True)
    try:
        for run in launched.runs:
            out.print()
            print_summary(out, run, run.findings())
            point_to_report(out, run)
        await_delivery(launched.runs, settings, lambda line: print(line, file=sys.stderr, flush=True))
    except (CommandError, OSError) as error:
        # The job's status matters more than its summary.
        out.print(f"rankwatch: {error}", soft_wrap=True)
    if not launched.runs:
        cause = (
            f"the run is kept by the agent at {settings[AGENT]}"
            if settings[AGENT]
            else f"no process trained in a Python that has rankwatch installed (it is in {sys.prefix})"
        )
        out.print(f"rankwatch: no summary: {cause}", soft_wrap=True)
    raise typer.Exit(launched.status)
