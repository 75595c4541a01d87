"""False alarms: healthy recipes, watched with every step checked, must give no warning and no critical."""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.detection import rig
from benchmarks.harness import at_least, at_most, print_table

RECIPES_SCRIPT = Path(__file__).parent / "detection" / "recipes.py"
# Recipe -> ranks.
RECIPES = {
    "convolutions_with_batch_norm": 2,
    "transformer_with_dropout": 1,
    "activation_checkpointing": 1,
    "loss_scaling": 2,
    "accumulation_in_bf16": 2,
    "clipping": 2,
    "one_cycle": 1,
    "warm_up_and_cosine": 1,
    "frozen_layers": 1,
    "lora": 1,
    "two_optimizers": 1,
    "experts_with_an_average": 2,
    "sparse_embeddings": 1,
    "lbfgs": 1,
    "compiled": 1,
    "resume": 1,
}
PRETRAINED = "distilgpt2"
POST_TRAINING = ("trl_sft", "trl_dpo", "trl_grpo")
# These run in the environment that has transformers and TRL.
WITH_FRAMEWORKS = (PRETRAINED, *POST_TRAINING)
FRAMEWORKS_PYTHON = rig.REPO / ".venvs" / "torch-frameworks" / "bin" / "python"
FULL_STEPS, QUICK_STEPS, PRETRAINED_STEPS = 1400, 200, 60


def start_recipe(folder: Path, name: str, steps: int, **env: object) -> rig.Job:
    options = {"python": FRAMEWORKS_PYTHON} if name in WITH_FRAMEWORKS else {"ranks": RECIPES[name]}
    env = {"RANKWATCH_INTERVAL": 1, **env}
    return rig.Job(folder, RECIPES_SCRIPT, name, steps, env=env, **options)


def finished_jobs(names: list[str], steps: int, interval: str) -> Iterator[tuple[str, rig.Job]]:
    """They all run at once: nothing here is timed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        jobs = {
            name: running.enter_context(
                start_recipe(
                    Path(folder, name),
                    name,
                    PRETRAINED_STEPS if name == PRETRAINED else steps,
                    RANKWATCH_INTERVAL=interval,
                )
            )
            for name in names
        }
        yield from ((name, job.wait(timeout_s=7200)) for name, job in jobs.items())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.healthy", description=__doc__)
    parser.add_argument(
        "--full",
        action="store_true",
        help=f"{FULL_STEPS:,} steps each, with TRL's trainers and {PRETRAINED}, which it downloads",
    )
    parser.add_argument("--interval", default="1", help="RANKWATCH_INTERVAL; 1 by default")
    parser.add_argument("names", nargs="*", metavar="RECIPE", help="only these")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*RECIPES, *WITH_FRAMEWORKS}:
        parser.error(
            f"no recipe named {min(unknown)!r}; there are: {', '.join([*RECIPES, *WITH_FRAMEWORKS])}"
        )

    rows, total, alarms = [], 0, 0
    names = arguments.names or [*RECIPES, *WITH_FRAMEWORKS * arguments.full]
    for name, job in finished_jobs(names, FULL_STEPS if arguments.full else QUICK_STEPS, arguments.interval):
        losses, findings, own_alarms = job.result(), job.findings(), job.alarms()
        print(
            f"{name}: {len(own_alarms)} alarms",
            *(each.line() for each in findings),
            sep="\n  ",
            file=sys.stderr,
        )
        notes = Counter(finding.kind for finding in findings if finding.severity == "info")
        tenth = len(losses) // 10
        course = f"{statistics.fmean(losses[:tenth]):.2f} to {statistics.fmean(losses[-tenth:]):.2f}"
        noted = ", ".join(f"{count} {kind}" for kind, count in notes.items())
        rows.append((name, RECIPES.get(name, 1), len(losses), course, len(own_alarms), noted))
        total += len(losses)
        alarms += len(own_alarms)

    print_table("Healthy recipes", ["Recipe", "Ranks", "Steps", "Loss", "Alarms", "Info"], rows)
    print(
        f"{total:,} steps"
        + (f", {at_least(total, 20_000)}" if arguments.full and not arguments.names else "")
    )
    print(f"{alarms} warnings and criticals, {at_most(alarms, 0)}")
    return int(bool(alarms))


if __name__ == "__main__":
    sys.exit(main())
