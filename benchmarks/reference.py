"""The reference job at the default settings: what is read, what it costs, and which flips are named."""

import itertools
import random
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import benchmarks.detection  # noqa: F401  It puts the test rig on the path.
from benchmarks._trainer import REPO, STEADY
from benchmarks.harness import at_most, print_table
from rankwatch.schema.steps import GRADIENTS, STATE, WEIGHTS, StepRecord
from rig.jobs import Job

SCRIPT = Path(__file__).with_name("_llama.py")
WARM = (REPO / ".venvs/torch-frameworks/bin/python", "transformers.models.llama.modeling_llama")
# After start-up and the steps with all checks; after those that the loop rules record; and at the end.
STARTED, SETTLED, STEPS = 5, 65, 129
# Without these instructions a CPU emulates bf16, and a step takes ten times as long.
HAS_BF16 = re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()) is not None
LAYERS = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")


def run(folder: str, **arguments: Any) -> Job:
    job = Job(folder, SCRIPT, msgspec.json.encode(arguments).decode(), ranks=2, warm=WARM, env=STEADY)
    return job.wait(timeout_s=3600)


def shares(readings: np.ndarray, first: int, end: int) -> tuple[float, list[float]]:
    """The mean of these steps in seconds, and each part of the cost in percent."""
    step_s, *parts_s = (readings[end - 1] - readings[first - 1]) / (end - first)
    return step_s, [100 * each / (step_s - sum(parts_s[:2])) for each in parts_s]


def cost(width: int, way: str, bf16: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        job = run(folder, width=width, way=way, bf16=bf16, steps=STEPS)
        readings, intervals = np.array(job.result()["readings"]), job.result()["intervals"]
        steps = [record for rank in (0, 1) for record in job.records(StepRecord, rank)]
        alarms = len(job.alarms())
    step_s, percents = shares(readings, SETTLED, STEPS)
    return [
        f"{width}, {way}, {'bf16' if bf16 else 'fp32'}",
        f"{step_s * 1000:.0f} ms",
        " / ".join(
            f"{np.mean([step.planned(work) for step in steps]):.0%}" for work in (WEIGHTS, STATE, GRADIENTS)
        ),
        str(intervals["details"]),
        *(f"{percent:.2f}%" for percent in (*percents, sum(percents))),
        at_most(sum(percents), 1),
        f"{sum(shares(readings, STARTED, SETTLED)[1]):.2f}%",
        str(alarms),
    ]


def named(way: str, sites: list[str], count: int) -> str:
    """Each flip strikes another tensor, a step after the last."""
    chance = random.Random(0)
    names = [f"model.layers.{layer}.{part}.weight" for layer in range(4) for part in LAYERS]
    flips = [
        {"step": 20 + at, "rank": chance.randrange(2), "site": site, "name": name}
        | {"element": chance.randrange(128 * 64), "bit": chance.randrange(23)}
        for at, (site, name) in enumerate(
            zip(itertools.cycle(sites), chance.sample(names, count), strict=False)
        )
    ]
    with tempfile.TemporaryDirectory() as folder:
        findings = run(folder, width=128, way=way, bf16=False, steps=22 + count, flips=flips).alarms()
    return f"{sum(any(_names(found, fault, way) for found in findings) for fault in flips)} of {count}"


def _names(finding: Any, fault: dict[str, Any], way: str) -> bool:
    if fault["site"] == "gradient":
        return (finding.step, finding.tensor) == (fault["step"], fault["name"])
    name = fault["name"] + ("" if fault["site"] == "weight" else f":{fault['site']}")
    place = (finding.ranks, finding.step, finding.tensor, finding.evidence.get("bit"))
    # Under FSDP2 each rank holds one half of the rows.
    half = 128 * (176 if "mlp" in name else 64)
    is_in_whole = way == "fsdp2" and "element_of" not in finding.evidence
    element = fault["element"] + is_in_whole * fault["rank"] * half
    return (*place, finding.evidence.get("element")) == (
        [fault["rank"]],
        fault["step"],
        name,
        fault["bit"],
        element,
    )


def main() -> None:
    print_table(
        "The reference job on 2 ranks: CPU time of rank 0, as a share of its step",
        [
            "Job",
            "Step",
            "Weights / state / gradients read",
            "Details every",
            "Around the update",
            "In the passes",
            "Threads",
            "Together",
            "Target",
            f"Before step {SETTLED}",
            "Alarms",
        ],
        [
            cost(*case)
            for case in itertools.product((128, 256), ("ddp", "fsdp2"), (False, True)[: 1 + HAS_BF16])
        ],
    )
    in_memory = ["weight", "exp_avg", "exp_avg_sq"]
    print_table(
        "Flips that are named",
        ["Site", "DDP", "FSDP2"],
        [
            ["Weights and optimizer state", named("ddp", in_memory, 15), named("fsdp2", in_memory, 15)],
            ["Reduced gradients", named("ddp", ["gradient"], 8), "no replicas"],
        ],
    )


if __name__ == "__main__":
    main()
