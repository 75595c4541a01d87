"""`rankwatch preflight`: tests nodes before training."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rankwatch.settings.core import DIR
from rankwatch.settings.sharing import GROUP
from rankwatch_agent.cli.common import JsonOption, checked_settings, console, print_json
from rankwatch_agent.errors import CommandError

_SPARE_S = 120.0
_MAX_S = 24 * 3600


def command(
    seconds: Annotated[float, typer.Option(help="Length of the matmul stress on each device.")] = 3.0,
    timeout: Annotated[
        float | None,
        typer.Option(help="Seconds that one check may take.", show_default=f"--seconds plus {_SPARE_S:g}"),
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Test the CPU, even where there are GPUs.")] = False,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also judge speed against this --json output of a healthy node."),
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The health history.", show_default="RANKWATCH_DIR/.preflight"),
    ] = None,
    exclude_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the hosts that failed here, one on each line.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Test this node, or under torchrun or srun all the job's nodes, before training.

    Checks matmul against known answers, memory, copies and all-reduce, and judges each node's speed
    against its peers and its own history. Exits 1 if a check fails.

    Example: srun --ntasks-per-node 1 rankwatch preflight --exclude-file bad-hosts.txt
    """
    import msgspec

    from rankwatch_agent.preflight.cluster import find_placement
    from rankwatch_agent.preflight.export import canaries, export, preflight_destinations
    from rankwatch_agent.preflight.history import HISTORY_FOLDER, read_baseline
    from rankwatch_agent.preflight.procedure import Options, run_preflight
    from rankwatch_agent.preflight.results import Report
    from rankwatch_agent.preflight.table import render, verdict_line

    settings = checked_settings()
    if not 0 <= seconds <= _MAX_S:
        raise CommandError(f"--seconds: expected a number from 0 to {_MAX_S}")
    if timeout is not None and not seconds < timeout <= 2 * _MAX_S:
        raise CommandError(f"--timeout: expected a number above --seconds ({seconds:g}), up to {2 * _MAX_S}")
    placement = find_placement(os.environ)
    if not placement.leads_node:
        return
    options = Options(
        stress_s=seconds,
        timeout_s=timeout or seconds + _SPARE_S,
        cpu_only=cpu,
        history_dir=history or Path(settings[DIR]).expanduser() / HISTORY_FOLDER,
        baseline=read_baseline(baseline) if baseline else {},
        group=settings[GROUP],
    )
    # A wrong path or address should not come to light only after the tests.
    destinations = preflight_destinations(settings)
    if exclude_file and placement.node == 0:
        exclude_file.open("a").close()
    options.history_dir.mkdir(parents=True, exist_ok=True)

    def send(own: Report) -> None:
        for problem in export(own, destinations):
            print(f"rankwatch: {problem}", file=sys.stderr)

    def show(whole: Report) -> None:
        if exclude_file:
            exclude_file.write_text("".join(f"{host}\n" for host in whole.exclude))
        if as_json:
            print_json(msgspec.to_builtins(whole))
        else:
            console().print(render(whole))
        sys.stdout.flush()
        for finding in canaries(whole):
            print(finding.line(), file=sys.stderr)

    report = run_preflight(placement, options, send, show)
    if placement.node != 0 and report.verdict != "pass":
        console(stderr=True).print(verdict_line(report))
    raise typer.Exit(0 if report.verdict == "pass" else 1)
