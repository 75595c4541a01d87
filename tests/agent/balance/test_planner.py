"""The planner against brute force, and its schedule against torch's and against known results."""

import itertools
import math
import random

import numpy as np
import pytest

from rankwatch_agent.balance.costs import ADDED_BACKWARD_SHARE, Costs, Layer
from rankwatch_agent.balance.plan import Plan, Problem
from rankwatch_agent.balance.planner import find_plan
from rankwatch_agent.balance.schedule import Schedule
from rankwatch_agent.errors import CommandError


def random_case(seed):
    chance = random.Random(seed)
    stages, chunks = chance.choice([(2, 1), (2, 1), (3, 1), (4, 1), (2, 2)])
    count = chance.randint(max(4, stages * chunks), 5)
    kinds = chance.sample(["selective", "communication", "both", "full"], 2)

    def layer():
        whole = chance.uniform(5, 20)
        activations = {"none": whole, **{kind: whole * chance.uniform(0.05, 0.95) for kind in kinds}}
        return Layer(chance.uniform(1, 4), chance.uniform(1, 8), chance.uniform(0, 20), activations)

    pool = [layer() for _ in range(chance.choice([1, 2, count]))]
    body = [pool[index * len(pool) // count] for index in range(count)]
    ends = [Layer(chance.uniform(0, 3), chance.uniform(0, 6), chance.uniform(0, 30)) for _ in range(2)]
    return Costs(ends[0], body, ends[1], chance.uniform(0, 9)), Schedule(stages, chance.randint(1, 6), chunks)


def every_plan(costs, schedule):
    problem, count = Problem(costs, schedule, math.inf), len(costs.body)
    for cuts in itertools.combinations(range(1, count), schedule.slots - 1):
        sizes = np.diff([0, *cuts, count]).tolist()
        slot_of = np.repeat(range(len(sizes)), sizes).tolist()
        for kinds in itertools.product(*(layer.activation_mb for layer in costs.body)):
            # Like layers in one slot are not split between these two: no framework's settings can say that.
            used = set(zip(slot_of, costs.run_of, kinds, strict=True))
            if not any(
                (slot, run, "selective") in used for slot, run, kind in used if kind == "communication"
            ):
                yield Plan(problem, sizes, kinds)


@pytest.mark.parametrize("seed", range(24))
def test_the_plan_is_as_fast_as_brute_force(seed):
    costs, schedule = random_case(seed)
    plans = [(max(plan.memory_mb), plan) for plan in every_plan(costs, schedule)]
    peaks = sorted(peak for peak, _ in plans)
    limit = peaks[int(len(peaks) * [0, 0.02, 0.1, 0.4][seed % 4])] + 0.001

    outcome = find_plan(Problem(costs, schedule, limit), 120)

    assert outcome.optimal
    assert max(outcome.best.memory_mb) <= limit
    fastest = min(plan.step_time for peak, plan in plans if peak <= limit)
    assert outcome.best.step_time == pytest.approx(fastest, rel=1e-5)
    with pytest.raises(CommandError, match=f"the smallest limit that works is {math.ceil(peaks[0])} MB"):
        find_plan(Problem(costs, schedule, peaks[0] - 0.01), 120)


@pytest.mark.parametrize(
    ("stages", "micro_batches", "chunks"), [(4, 8, 1), (4, 2, 1), (1, 3, 1), (4, 8, 2), (2, 6, 3)]
)
def test_equal_stages_take_the_known_time(stages, micro_batches, chunks):
    slots = stages * chunks
    step_time = Schedule(stages, micro_batches, chunks).end_times(np.array([1.0] * slots + [2.0] * slots))[-1]
    assert step_time == 3 * (micro_batches * chunks + stages - 1)


def test_memory_and_time_follow_the_formula():
    layer = Layer.from_total_time(3, 100, {"none": 50, "full": 5})
    problem = Problem(
        Costs(Layer(parameter_mb=7), [layer] * 7, Layer(parameter_mb=9), 1000), Schedule(3, 2), 1e9
    )

    plan = Plan(problem, [2, 3, 2], ["full", *["none"] * 6])

    assert plan.memory_mb == [1000 + 7 + 200 + 2 * 55, 1000 + 300 + 2 * 150, 1000 + 9 + 200 + 100]
    assert plan.stage_times == [6 + 2 * ADDED_BACKWARD_SHARE["full"], 9, 6]


def test_every_schedule_runs_each_task_once():
    for stages, micro_batches, chunks in itertools.product(range(2, 7), range(1, 15), range(1, 4)):
        tasks = Schedule(stages, micro_batches, chunks).tasks
        assert len(set(tasks)) == len(tasks) == 2 * stages * micro_batches * chunks


@pytest.mark.parametrize(("stages", "micro_batches", "chunks"), [(4, 8, 2), (4, 10, 3), (4, 3, 2), (2, 2, 2)])
def test_the_interleaved_order_is_torchs(stages, micro_batches, chunks):
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    theirs = object.__new__(ScheduleInterleaved1F1B)
    theirs.n_local_stages, theirs.pp_group_size, theirs._n_microbatches = chunks, stages, micro_batches
    theirs.microbatches_per_round = micro_batches // max(1, micro_batches // stages)
    tasks = Schedule(stages, micro_batches, chunks).tasks

    for stage in range(stages):
        ours = [f"{slot}{'FB'[backward]}{batch}" for slot, batch, backward in tasks if slot % stages == stage]
        assert ours == [str(action) for action in theirs._calculate_single_rank_operations(stage) if action]


def test_a_short_time_limit_still_gives_a_plan_that_fits():
    layers = [Layer.from_total_time(3 + index % 5, 100, {"none": 50, "full": 5}) for index in range(96)]
    problem = Problem(Costs(Layer(), layers, Layer(4, 8)), Schedule(16, 32), 2500)

    outcome = find_plan(problem, 0.01)

    assert outcome.best.fits and sum(outcome.best.sizes) == 96
    assert outcome.lower_bound <= outcome.best.step_time <= outcome.even.step_time
