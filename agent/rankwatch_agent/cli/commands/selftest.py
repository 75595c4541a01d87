"""`rankwatch selftest`: does rankwatch work, and do no harm, on this machine's own device?"""

import importlib.util

import typer
from rich.table import Table
from rich.text import Text

from rankwatch.schema.findings import printable
from rankwatch_agent.cli.common import JsonOption, console, print_json
from rankwatch_agent.errors import CommandError

_STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow", "measured": ""}


def command(as_json: JsonOption = False) -> None:
    """Prove on this machine's device that training is unchanged and faults are found, and measure the cost.

    It takes about a minute, on a GPU where there is one, and exits 1 on a failure. For several GPUs, run
    `torchrun --nproc-per-node 8 --no-python rankwatch selftest`.

    Example: rankwatch selftest
    """
    from rankwatch_agent.cli.selftest.checks import run_selftest

    if importlib.util.find_spec("torch") is None:
        raise CommandError(
            "the self-test needs PyTorch: install your own build, or rankwatch's `torch` extra"
        )
    with console(stderr=True).status("starting") as progress:
        report = run_selftest(progress.update)
    if report is None:
        return
    has_failed = any(check.status == "fail" for check in report.checks)
    if as_json:
        checks = [check._asdict() for check in report.checks]
        print_json({"passed": not has_failed, "machine": report.machine, "checks": checks})
    else:
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for check in report.checks:
            table.add_row(Text(check.status, _STYLES[check.status]), check.name, printable(check.detail))
        out = console()
        out.print(", ".join(f"{name} {value}" for name, value in report.machine.items() if value))
        out.print(table)
    raise typer.Exit(int(has_failed))
