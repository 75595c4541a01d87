"""Which lags are a straggler, on made-up steps."""

import random

import pytest

from rankwatch.schema.causes import StackSamples
from rankwatch.schema.records import Axis
from rankwatch.schema.steps import StepRecord
from rig.simulated_job import SimulatedJob


def times(input_ms=1.0, forward_ms=30.0, **overlapping_ms):
    start_ns, end_ns = int(input_ms * 1e6), int((input_ms + forward_ms) * 1e6)
    seconds = {"data": input_ms, "forward": forward_ms, **overlapping_ms}
    return {
        "phases": [("data", 0, start_ns), ("forward", start_ns, end_ns)],
        "seconds": {name: value / 1e3 for name, value in seconds.items()},
        "local_seconds": (input_ms + forward_ms + 60) / 1e3,
    }


def stragglers(times_of, ranks=4, steps=60, profile_of=lambda rank, step: None, **options):
    job = SimulatedJob(ranks, **options)
    for step in range(steps):
        job.tell(
            {
                rank: StepRecord(step=step, **{"start_ns": 0, "end_ns": 1, **times_of(rank, step)})
                for rank in range(ranks)
            }
        )
        job.tell({rank: profile for rank in range(ranks) if (profile := profile_of(rank, step))})
        job.wait(0.1)
    return [(found.ranks, found.evidence["pattern"], found.evidence["cause"]) for found in job.finish()]


@pytest.mark.parametrize(
    ("extra_ms", "of_20_steps", "is_named"), [(19, 15, True), (17, 20, False), (50, 14, False)]
)
def test_it_takes_a_fifth_more_on_15_of_20_steps(extra_ms, of_20_steps, is_named):
    found = stragglers(
        lambda rank, step: times(forward_ms=30 + extra_ms * (rank == 1 and step % 20 < of_20_steps))
    )

    assert found == ([([1], "steady", "compute")] if is_named else [])


def test_late_input_is_named_though_the_peers_wait_inside_their_forward_pass():
    """As under FSDP, where all ranks get their gradients at the same time."""
    found = stragglers(lambda rank, _: times(51, 30) if rank == 2 else times(1, 80))

    assert found == [([2], "steady", "input")]


def test_collections_that_take_turns_are_a_rotating_straggler():
    found = stragglers(lambda rank, step: times(forward_ms=110, gc=80) if rank == step % 4 else times())

    assert found == [([0, 1, 2, 3], "rotating", "gc")]


def test_pipeline_stages_are_compared_with_their_like():
    """The last stage is slower by design, and waits for a slow first stage without being blamed."""

    def times_of(rank, _):
        forward_ms = (90 if rank % 2 else 30) + 40 * (rank == 2)
        return times(input_ms=30 * (rank % 2) + 40 * (rank == 3), forward_ms=forward_ms)

    found = stragglers(times_of, ranks=6, mesh=lambda rank: {"pipeline": Axis(rank % 2, 2)})

    assert found == [([2], "steady", "compute")]


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_a_crowded_cpu_stay_quiet(seed):
    draw = random.Random(seed)

    def times_of(rank, _):
        waited_ms = draw.expovariate(1 / 40) * (3 if rank == 1 else 1)
        return times(
            draw.uniform(0, 5) + waited_ms / 2, 30 + draw.uniform(0, 5) + waited_ms / 2, cpu_wait=waited_ms
        )

    assert stragglers(times_of, steps=300) == []


def test_a_rank_that_saves_on_every_step_is_left_to_goodput():
    assert stragglers(lambda rank, _: times(200, save=199) if rank == 0 else times()) == []


@pytest.mark.parametrize(
    ("late_start_ms", "named"), [(80, ([1], "steady", "optimizer")), (0, ([0], "steady", "compute"))]
)
def test_clocks_tell_a_slow_optimizer_from_one_that_waits_for_a_slow_pass(late_start_ms, named):
    """The durations are the same: rank 0 is long in its forward pass, and rank 1 in its optimizer."""

    def times_of(rank, _):
        if rank == 0:
            return times(forward_ms=110, optimizer=2)
        return {**times(optimizer=82), "start_ns": late_start_ms * 10**6}

    assert stragglers(times_of, ranks=2) == [named]


@pytest.mark.parametrize(("cpu_wait_ms", "named"), [(0, [([2], "steady", "compute")]), (60, [])])
def test_the_rank_that_stands_least_in_collectives_is_named_unless_it_lacks_a_core(cpu_wait_ms, named):
    def times_of(rank, _):
        return {**times(cpu_wait=cpu_wait_ms * (rank == 2)), "end_ns": 10**8}

    def profile_of(rank, step):
        return StackSamples(step - 10, step, 100, 10 if rank == 2 else 60, []) if step in (30, 40) else None

    assert stragglers(times_of, profile_of=profile_of) == named
