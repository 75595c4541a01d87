"""Writes the reference pages under docs/ from the declarations in the code: `make references`."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from rankwatch.schema.catalogue import Metric, metrics
from rankwatch.schema.findings import KINDS
from rankwatch.settings.setting import declared
from rankwatch_agent.cli import build_app

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- generated: {} -->", "<!-- end -->"
# What the usage line shows already, or goes without saying.
BOUNDS = re.compile(r" +\[(required|x>=1)\]|; x>=1")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def shown_default(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{value}`" if isinstance(value, str | int) and value != "" else ""


def settings() -> str:
    rows = (
        (f"`{setting.variable}`", shown_default(setting.default), setting.description)
        for _, setting in sorted(declared().items())
    )
    return table(("Variable", "Default", "Meaning"), rows)


def metric_table() -> str:
    def row(name: str, metric: Metric) -> tuple[str, str, str]:
        # Every GPU metric has these, so the page names them once.
        own = [each for each in metric.attributes if not each.startswith("hw.")]
        kind = f"{metric.kind}, `{metric.unit}`" if metric.unit else metric.kind
        return f"`{name}`", kind, metric.description + (f" By {code(own)}." if own else "")

    ours = sorted(name for name in metrics() if name.startswith("rankwatch."))
    rows = (row(name, metrics()[name]) for name in ours)
    standard = f"These follow OpenTelemetry's conventions: {code(sorted(metrics().keys() - ours))}."
    return f"{table(('Metric', 'Kind, unit', 'Meaning'), rows)}\n\n{standard}"


def kinds() -> str:
    by_severities = defaultdict(list)
    for kind, severities in KINDS.items():
        by_severities[", ".join(severities)].append(f"[`{kind}`](runbooks.md#{kind})")
    return table(
        ("Severities", "Kinds"), ((key, ", ".join(own)) for key, own in sorted(by_severities.items()))
    )


def leaf_commands(command: Any = None, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    command = command or typer.main.get_command(build_app())
    if not hasattr(command, "commands"):
        yield path, command
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from leaf_commands(child, (*path, name))


def commands() -> str:
    sections = []
    for path, command in leaf_commands():
        name = " ".join(("rankwatch", *path))
        context = command.make_context(name, [], resilient_parsing=True)
        described = inspect.cleandoc(command.help).partition("\n\n")[0]
        usage, explained = [name], []
        for spelling, meaning in filter(None, (each.get_help_record(context) for each in command.params)):
            spelling = re.sub(r" <(path|str|list.*)>$", "", spelling)
            if not spelling.startswith("-") or "[required]" in meaning:
                usage.append(spelling)
            # The top of the page explains these two.
            if spelling == "--json":
                usage.append("[--json]")
            elif spelling != "RUN":
                explained.append(f"- `{spelling}`: {BOUNDS.sub('', meaning).replace('  [', ' [')}")
        sections += [f"## `{' '.join(usage)}`", described]
        sections += ["\n".join(explained)] if explained else []
    return "\n\n".join(sections)


PARTS = {
    "settings.md": (settings,),
    "commands.md": (commands,),
    "telemetry.md": (metric_table, kinds),
}


def rewritten(page: str) -> str:
    text = (DOCS / page).read_text()
    for part in PARTS[page]:
        begin = BEGIN.format(part.__name__)
        before, rest = text.split(begin)
        text = f"{before}{begin}\n{part()}\n{END}{rest.split(END, 1)[1]}"
    return text


if __name__ == "__main__":
    for each in PARTS:
        (DOCS / each).write_text(rewritten(each))
