"""`rankwatch demo`: a real job, a real flipped bit, and the finding."""

import importlib.util
import sys
from pathlib import Path

from rankwatch_agent.cli.common import checked_settings, console
from rankwatch_agent.errors import CommandError


def command() -> None:
    """Train a small language model on 3 ranks, flip one bit of one weight, and show the finding.

    It needs torch and no GPU. It exits 0 when the bit was found, as it should be.

    Example: rankwatch demo
    """
    from rankwatch.settings.core import DIR
    from rankwatch_agent.cli.launch import launch
    from rankwatch_agent.cli.summary import point_to_report, print_summary

    if importlib.util.find_spec("torch") is None:
        raise CommandError("the demo needs PyTorch: install your own build, or rankwatch's `torch` extra")
    parent = Path(checked_settings()[DIR]).expanduser()
    out = console()
    out.print("Training a small language model on 3 ranks, at the default settings.\n")
    launched = launch([sys.executable, "-m", "rankwatch_agent.children.demo"], parent, {})
    if launched.status or not launched.runs:
        raise CommandError(
            "the demo's training job failed" if launched.status else f"the demo left no run in {parent}"
        )
    run = launched.runs[-1]
    findings = run.findings()
    out.print()
    print_summary(out, run, findings)
    point_to_report(out, run)
    if not any(finding.kind == "weight_corruption" for finding in findings):
        raise CommandError("the flipped bit was not found; `rankwatch doctor` may say why")
