"""Arguments and output that commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rankwatch.schema.findings import strict_json
from rankwatch.settings.load import Settings, load_settings
from rankwatch_agent.errors import CommandError

RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, or a parent folder for its newest run.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]


def console(stderr: bool = False) -> Console:
    """Markup is off, so that users' names stay text. Style with `rich.text.Text`."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(value: Any) -> None:
    print(json.dumps(strict_json(value), indent=2, allow_nan=False))


def checked_settings(**arguments: Any) -> Settings:
    """On the command line a bad value is refused by name."""
    settings = load_settings(**arguments)
    if settings.problems:
        raise CommandError("; ".join(settings.problems))
    return settings
