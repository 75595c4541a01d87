"""Real jobs in which a rank lags."""

import statistics

import pytest

from rankwatch.schema.steps import StepRecord
from rig import run_job

pytestmark = pytest.mark.alone

LOOP = """
    import gc, time
    from rig.training import *

    model, called, optimizer = set_up()
    {set_up}
    for step in range({steps}):
        {each_step}
        train_step(called, optimizer, *batch(step))
    finish()
"""


def straggler_of(tmp_path, set_up="pass", each_step="pass", steps=100, **options):
    job = run_job(tmp_path, LOOP.format(set_up=set_up, each_step=each_step, steps=steps), ranks=3, **options)
    (finding,) = job.alarms()
    assert finding.kind == "straggler"
    return job, (finding.ranks, finding.evidence["pattern"], finding.evidence["cause"])


def test_a_rank_that_sleeps_before_forward_is_a_steady_straggler(tmp_path):
    """Its whole steps take no longer than those of the ranks that wait for it."""
    job, verdict = straggler_of(tmp_path, each_step="time.sleep(0.05 * (RANK == 2))", nodes=2)

    assert verdict == ([2], "steady", "input")
    for rank in range(3):
        assert (
            statistics.mean(step.end_ns - step.start_ns for step in job.records(StepRecord, rank)) > 0.045e9
        )


def test_a_sleeper_that_moves_from_rank_to_rank_is_a_rotating_straggler(tmp_path):
    _, verdict = straggler_of(tmp_path, each_step="time.sleep(0.05 * (RANK == step % 3))")

    assert verdict == ([0, 1, 2], "rotating", "input")


def test_a_slow_layer_is_blamed_on_compute(tmp_path):
    hook = "model.head.register_forward_hook(lambda *_: time.sleep(0.2 * (RANK == 1)))"

    assert straggler_of(tmp_path, set_up=hook, steps=25)[1] == ([1], "steady", "compute")


def test_a_slow_collection_is_blamed_on_garbage_collection(tmp_path):
    garbage = "Slow = type('Slow', (), {'__del__': lambda _: time.sleep(0.1)})"
    collect = "if RANK == 0: cycle = Slow(); cycle.itself = cycle; del cycle; gc.collect(0)"
    job, verdict = straggler_of(tmp_path, set_up=garbage, each_step=collect, steps=40)

    assert verdict == ([0], "steady", "gc")
    assert statistics.median(step.seconds["gc"] for step in job.records(StepRecord)) >= 0.1
