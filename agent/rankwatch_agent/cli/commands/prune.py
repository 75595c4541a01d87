"""`rankwatch prune`: deletes old runs."""

from pathlib import Path
from typing import Annotated

import typer

from rankwatch_agent.cli.common import JsonOption, print_json
from rankwatch_agent.errors import CommandError


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that holds the run folders.")],
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Time since a run last stored anything, such as 30d or 12h.")
    ],
    undelivered: Annotated[
        bool, typer.Option("--undelivered", help="Also delete runs that a backend has not had in full.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete old runs, and keep what `rankwatch fleet` needs of each.

    Live runs stay, and so does every file that rankwatch did not write.

    Example: rankwatch prune rankwatch-runs --older-than 30d
    """
    import msgspec

    from rankwatch.schema.findings import printable
    from rankwatch.settings.retention import duration_s
    from rankwatch_agent.analysis.fleet.prune import prune
    from rankwatch_agent.analysis.wording import counted
    from rankwatch_agent.detect.wording import abridged

    try:
        age_s = duration_s(older_than)
    except ValueError as error:
        raise CommandError(f"--older-than: {error}") from error
    results = prune(folder.expanduser(), age_s, undelivered, dry_run)
    if as_json:
        print_json(msgspec.to_builtins(list(results)))
        return
    verb, freed = "would delete" if dry_run else "deleted", []
    for result in results:
        left = f", but not {abridged(result.left)} in its folder" if result.left else ""
        print(
            printable(
                f"{verb} {result.run}{left}" if result.deleted else f"kept {result.run}: {result.reason}"
            )
        )
        freed += [result.freed_bytes] * result.deleted
    print(f"{verb.capitalize()} {counted(len(freed), 'run')}, {sum(freed) / 2**20:,.1f} MiB.")
