"""Replay on the reference job: its reach on each stack, its cost, and how soon it names a device."""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.detection import rig
from benchmarks.harness import at_least, at_most, print_table
from benchmarks.reference import WARM
from rankwatch.schema.integrity import Replays, StepFlops
from rankwatch_agent.detect.replay_ledger import ReplayLedger

SCRIPT = Path(__file__).with_name("detection") / "erring_training.py"
STACKS = (
    *("ddp", "fsdp2", "tensor", "checkpoint", "reentrant-checkpoint", "selective-checkpoint"),
    *("inductor", "deepspeed", "megatron"),
)
FAULTY_RANK = 1
# Faults start after the steps on which a training opens with all checks.
HEALTHY_STEPS = 4
RATES = (0.1, 0.01, 0.001, 0.0001)


@contextmanager
def job_of(env: dict[str, Any], **arguments: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        job = rig.Job(folder, SCRIPT, json.dumps(arguments), ranks=2, warm=WARM, env=env)
        yield job.wait(timeout_s=7200)


def single_faults(stack: str, faults: int, bf16: bool) -> list[str]:
    """One wrong product in each step, on a batch of one sequence. Each is judged alone."""
    env = {"RANKWATCH_INTERVAL": 1, "RANKWATCH_REPLAY_PERCENT": 100}
    steps = HEALTHY_STEPS + faults
    faulty = {"from_step": HEALTHY_STEPS, "once_a_step": True, "seed": STACKS.index(stack)}
    with job_of(env, stack=stack, steps=steps, sequences=1, bf16=bf16, **faulty) as job:
        struck, records = job.result(FAULTY_RANK)["struck"], [job.records(Replays, rank) for rank in (0, 1)]
        flops = job.records(StepFlops)[-1]
        counted = job.result()["counted_flops"]
    caught = 0
    for step in struck:
        ledger = ReplayLedger()
        for rank, own in enumerate(records):
            for record in own:
                if record.step < HEALTHY_STEPS or record.step == step or rank != FAULTY_RANK:
                    ledger.add(rank, record)
        caught += ledger.verdict(FAULTY_RANK, 0) is not None
    return [
        stack,
        f"{flops.replayable / flops.flops:.0%}",
        f"{(flops.flops - flops.attention) / counted:.3f}",
        f"{caught} of {len(struck)}",
        at_least(caught / len(struck), 0.95),
        str(sum(kernel.differed for record in records[0] for kernel in record.kernels)),
    ]


def trials(stack: str, count: int, width: int, bf16: bool) -> list[str]:
    named, confirmed, innocent = [], [], 0
    for seed in range(count):
        faulty = {"rate": 0.01, "from_step": HEALTHY_STEPS, "seed": seed}
        with job_of({}, stack=stack, steps=HEALTHY_STEPS + 600, width=width, bf16=bf16, **faulty) as job:
            heard = job.result(FAULTY_RANK)["heard"]
            mismatches = [each for each in job.alarms() if each.kind == "recompute_mismatch"]
        steps = [heard.get(f"recompute_mismatch {each}", math.inf) for each in ("warning", "critical")]
        named.append(min(steps) - HEALTHY_STEPS)
        confirmed.append(steps[1] - HEALTHY_STEPS)
        innocent += any(each.ranks != [FAULTY_RANK] for each in mismatches)
        print(
            f"{stack}, trial {seed}: named after {named[-1]} steps, confirmed after {confirmed[-1]}",
            flush=True,
        )
    return [
        stack,
        " ".join(map(str, sorted(named))),
        " ".join(map(str, sorted(confirmed))),
        at_most(statistics.median(named), 150),
        str(innocent),
    ]


def by_rate(stack: str, steps: int, width: int, bf16: bool) -> None:
    """From the replays of a healthy job. Each has two runs that can be wrong."""
    with job_of({}, stack=stack, steps=HEALTHY_STEPS + steps, width=width, bf16=bf16) as job:
        records = [each for each in job.records(Replays) if each.step >= HEALTHY_STEPS]
        flops, result = job.records(StepFlops)[-1], job.result()
        # The step after these only counts FLOPs, on a batch of zeros whose gradient is a true spike.
        alarms = [each for each in job.alarms() if each.step != HEALTHY_STEPS + steps]
    seconds = result["seconds"][HEALTHY_STEPS:]
    kernels = [kernel for record in records for kernel in record.kernels]
    products = [kernel for kernel in kernels if kernel.operator.endswith("mm")]
    replays = sum(kernel.agreed for kernel in products) / steps
    work = sum(2 * each.agreed * np.prod(each.shapes[0]) * each.shapes[1][-1] for each in products) / steps
    share = work / (flops.flops - flops.attention)
    print(
        f"\n{stack}, {statistics.median(seconds) * 1000:.0f} ms steps: {len(records)} of {steps} watched, "
        f"{replays:.2f} replays a step, {share:.2%} of the products' FLOPs, {len(alarms)} alarms. "
        f"Replay took {sum(result['replay_seconds'][HEALTHY_STEPS:]) / sum(seconds):.2%} of the time."
    )
    print(*(each.line() for each in alarms), sep="\n")
    rows = []
    for rate in RATES:
        runs_a_step = (2 * replays, 2 * share * result["products"])
        quantiles = [-math.log(1 - level) / (rate * runs) for runs in runs_a_step for level in (0.5, 0.95)]
        rows.append([f"1 in {1 / rate:,.0f}", *(f"{each:,.0f}" for each in quantiles)])
    header = ["Wrong products", "Any size alike: median", "95%", "In proportion to FLOPs: median", "95%"]
    print_table("Steps until the first difference", header, rows)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--faults", type=int, default=40, help="single faults on each stack, all replayed")
    parser.add_argument("--trials", type=int, default=1, help="on each stack, with 1 product in 100 wrong")
    parser.add_argument("--healthy-steps", type=int, default=200, help="on the first stack")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--bf16", action="store_true", help="autocast, except under DeepSpeed and Megatron")
    given = parser.parse_args()
    if given.faults:
        header = [
            "Stack",
            "FLOPs in reach",
            "Products' FLOPs / the device's count",
            "Caught",
            "Target",
            "Healthy differences",
        ]
        rows = [single_faults(stack, given.faults, given.bf16) for stack in given.stacks]
        print_table("RANKWATCH_INTERVAL=1 RANKWATCH_REPLAY_PERCENT=100", header, rows)
    if given.healthy_steps:
        by_rate(given.stacks[0], given.healthy_steps, given.width, given.bf16)
    if given.trials:
        header = ["Stack", "Steps until named", "Until critical", "Median", "Healthy rank named"]
        rows = [trials(stack, given.trials, given.width, given.bf16) for stack in given.stacks]
        print_table("At the defaults, with 1 product in 100 wrong", header, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
