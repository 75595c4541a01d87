"""`rankwatch fleet`: many runs, and the nodes that they speak against."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, console, print_json
from rankwatch_agent.errors import CommandError


def command(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or their parents.")],
    exclude_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the nodes to avoid here, one on each line.")
    ] = None,
    max_percent: Annotated[
        float | None,
        typer.Option(
            help="Refuse to write a larger share of the nodes seen.", show_default="10, or one node"
        ),
    ] = None,
    repaired: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST", help="From now on, pass over the earlier evidence against it. Repeatable."
        ),
    ] = None,
    history: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A preflight history besides DIR/.preflight. Repeatable."),
    ] = None,
    all_runs: Annotated[bool, typer.Option("--all", help="List every run, not only the latest 20.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List runs with their state and goodput, and rank nodes and devices by the evidence against them.

    Only evidence about hardware counts, never a bug in a job. Exits 1 if a node should be avoided.

    Example: rankwatch fleet /scratch/rankwatch-runs --exclude-file bad-hosts.txt
    """
    import msgspec

    from rankwatch.schema.findings import printable
    from rankwatch_agent.analysis.fleet.archive import Archive
    from rankwatch_agent.analysis.fleet.files import stores_in
    from rankwatch_agent.analysis.fleet.survey import survey
    from rankwatch_agent.analysis.fleet.suspects import rank_suspects, write_exclude_file
    from rankwatch_agent.cli.fleet_view import print_fleet

    if max_percent is not None and not 0 <= max_percent <= 100:
        raise CommandError("--max-percent: expected a number from 0 to 100")
    if missing := [path for path in (*folders, *(history or ())) if not path.expanduser().is_dir()]:
        raise CommandError(f"{missing[0]}: no such folder")
    found = survey(folders, history or ())
    if not found.runs and not found.hosts:
        cause = f"nothing could be read: {found.unread[0]}" if found.unread else f"{folders[0]} holds no run"
        raise CommandError(printable(cause))
    if unknown := set(repaired or ()) - found.hosts:
        raise CommandError(f"--repaired: no run and no preflight knows a node {min(unknown)!r}")
    first = folders[0].expanduser().resolve()
    for host in repaired or ():
        found.repairs[host] = Archive(first.parent if stores_in(first) else first).note_repair(host)
    nodes, devices = rank_suspects(found.evidence, found.repairs)
    exclude = [node.host for node in nodes if node.exclude]
    if as_json:
        view = {"runs": found.runs, "nodes": nodes, "devices": devices, "exclude": sorted(exclude)}
        print_json(msgspec.to_builtins({**view, "nodes_seen": len(found.hosts), "unread": found.unread}))
    else:
        print_fleet(console(), found, nodes, devices, all_runs)
    sys.stdout.flush()
    if exclude_file:
        write_exclude_file(exclude_file, exclude, len(found.hosts.union(exclude)), max_percent)
    raise typer.Exit(int(bool(exclude)))
