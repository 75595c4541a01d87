"""`rankwatch snapshot`: packs an environment into a file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rankwatch_agent.errors import CommandError


def command(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[CONFIG_OR_SCRIPT]...",
            help="YAML, JSON, TOML, Python or shell files. A run folder stands in for this machine.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where to write it. By default it is printed."),
    ] = None,
) -> None:
    """Pack variables, packages, hardware, git state and hyperparameters, without secrets, for `diff`.

    Example: rankwatch snapshot -o gpu.json launch.sh config.yaml
    """
    from rankwatch_agent.analysis.snapshot.files import encode_snapshot, is_snapshot, take_snapshot

    # `-o config.yaml launch.sh`, with the name forgotten, must not cost the user their config.
    if output and output.is_file() and output.stat().st_size and not is_snapshot(output):
        raise CommandError(f"{output} exists and is not a snapshot; name another file")
    sections = take_snapshot(paths or [])
    if output is None:
        sys.stdout.buffer.write(encode_snapshot(sections))
        return
    output.write_bytes(encode_snapshot(sections))
    print(f"Wrote {output}: {', '.join(f'{name} ({len(values)})' for name, values in sections.items())}")
