"""`rankwatch status`: a live view of a run."""

import contextlib
import time
from typing import Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, RunArgument, console, print_json

_REFRESH_S = 1.0


def command(
    run: RunArgument,
    once: Annotated[
        bool, typer.Option("--once", help="Print the view once, and do not follow the run.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show each rank's state, step and times, the goodput and the findings.

    On a terminal it follows the run until that ends or you press Ctrl-C; elsewhere it prints once.
    Exits 1 if there is a warning or a critical finding.

    Example: rankwatch status rankwatch-runs
    """
    import msgspec
    from rich.live import Live

    from rankwatch_agent.analysis.status import StatusReader
    from rankwatch_agent.cli.status_view import render
    from rankwatch_agent.store.run_folder import open_run

    out = console()
    follows = out.is_terminal and not once and not as_json
    reader = StatusReader(open_run(run, wait=not follows))
    status = reader.read()
    if follows:
        took_s = 0.0
        live = Live(console=out, auto_refresh=False, transient=True)
        with contextlib.suppress(KeyboardInterrupt), live:
            while status.live:
                live.update(render(status), refresh=True)
                # A long run takes a while to add up, and this may be a node that trains.
                time.sleep(max(_REFRESH_S, 4 * took_s))
                began_s = time.monotonic()
                status = reader.read()
                took_s = time.monotonic() - began_s
    if as_json:
        goodput = status.goodput and {
            "fraction": status.goodput.fraction,
            **msgspec.to_builtins(status.goodput),
        }
        findings = [finding.to_json() for finding in status.findings]
        ranks = msgspec.to_builtins(status.ranks)
        head = {
            "run": status.run,
            "live": status.live,
            "attempt": status.attempt,
            "training": status.training,
            "gaps": status.gaps,
            "vitals": msgspec.to_builtins(status.vitals),
        }
        print_json({**head, "ranks": ranks, "goodput": goodput, "findings": findings})
    else:
        out.print(render(status))
    raise typer.Exit(int(any(finding.severity != "info" for finding in status.findings)))
