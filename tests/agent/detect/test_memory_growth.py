"""Which courses of memory are a leak, on made-up steps."""

import math
import random

import pytest

from rankwatch.schema.hardware import Headroom
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.vitals import Capacity
from rig.simulated_job import SimulatedJob

MB, GB = 10**6, 10**9


def leaks(megabytes, limit, field="host_bytes", ranks=1, steps=400):
    """`megabytes(step, rank)` come on top of 1 GB. A step takes half a second."""
    job, draw = SimulatedJob(ranks), random.Random(0)
    job.tell(dict.fromkeys(range(ranks), limit))
    for step in range(steps):
        times = {"step": step, "start_ns": step * GB // 2, "end_ns": (step + 1) * GB // 2}
        used = [GB + int(MB * (megabytes(step, rank) + draw.uniform(0, 20))) for rank in range(ranks)]
        job.tell({rank: StepRecord(**times, **{field: each}) for rank, each in enumerate(used)})
        job.wait(0.5)
    return [found for found in job.finish() if found.kind == "memory_growth"]


def free(gigabytes):
    return Headroom(resource="memory", free_bytes=gigabytes * GB, total_bytes=2 * gigabytes * GB)


@pytest.mark.parametrize(
    ("field", "limit"), [("host_bytes", free(8)), ("device_bytes", Capacity(device_bytes=9 * GB))]
)
def test_a_leak_has_its_rank_its_rate_and_the_step_at_which_memory_runs_out(field, limit):
    (found,) = leaks(lambda step, rank: 4 * step * (rank == 1), limit, field, ranks=2)

    assert (found.severity, found.ranks) == ("warning", [1])
    assert f"{field.removesuffix('_bytes')} memory has grown by 4.0 MB a step for 20" in found.message
    assert found.evidence["runs_out_near_step"] == pytest.approx(2000, rel=0.03)


def test_far_off_exhaustion_is_info():
    (found,) = leaks(lambda step, _: step, free(900))

    assert found.severity == "info"


def test_a_fast_leak_is_reported_before_it_kills():
    (found,) = leaks(lambda step, _: 100 * step, free(8), steps=79)

    assert found.severity == "warning"
    assert found.step < 40


@pytest.mark.parametrize(
    "megabytes",
    [
        pytest.param(lambda step, _: 300 * min(step, 8), id="warm-up"),
        pytest.param(lambda step, _: 4 * min(step, 150), id="a cache with a bound"),
        pytest.param(lambda step, _: 2000 * (1 - math.exp(-step / 150)), id="a cache that fills"),
        pytest.param(lambda step, _: 5 * (step % 60), id="freed in each epoch"),
        pytest.param(lambda step, _: 900 * (step > 250), id="one leap"),
    ],
)
def test_what_levels_off_is_quiet(megabytes):
    assert leaks(megabytes, free(16)) == []
