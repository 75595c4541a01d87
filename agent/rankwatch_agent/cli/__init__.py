"""The `rankwatch` command line."""

import importlib
import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rankwatch.schema.discovery import module_names
from rankwatch_agent.errors import CommandError

_COMMANDS = "rankwatch_agent.cli.commands"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rankwatch {version('rankwatch')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Watch a training job, and name the rank, tensor and step that went wrong.

    Exit status: 0 nothing wrong, 1 something wrong was found, 2 could not do the job.

    Example: rankwatch run -- torchrun --nproc-per-node 4 train.py
    """


def build_app(only: str | None = None) -> typer.Typer:
    """The whole command line, or just the command `only` where there is one of that name."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    names = module_names(_COMMANDS)
    for name in [only] if only in names else names:
        module = importlib.import_module(f"{_COMMANDS}.{name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] or ["--help"]
    try:
        status = build_app(only=arguments[0])(arguments, prog_name="rankwatch", standalone_mode=False)
    except CommandError as error:
        status = _refuse(str(error))
    except OSError as error:
        status = _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except typer.Abort:
        status = 130
    except Exception as error:
        # Typer's usage errors have no public base class.
        if not hasattr(error, "format_message"):
            raise
        status = _refuse(error.format_message())
    sys.exit(status)


def _refuse(cause: str) -> int:
    print(f"rankwatch: {' '.join(cause.splitlines())}", file=sys.stderr)
    return 2
