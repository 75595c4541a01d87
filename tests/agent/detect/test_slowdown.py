"""Which changes of pace are a slowdown, on made-up steps."""

import random
import re

import pytest

from rankwatch.schema.causes import Place, StackSamples
from rankwatch.schema.liveness import Frame
from rankwatch.schema.steps import PHASES, StepRecord
from rig.simulated_job import SimulatedJob

USUAL_MS = {"data": 5, "forward": 30, "backward": 55, "optimizer": 10}
RUNS_MS = 95


def slowdowns(change, ranks=1, steps=200, since=60, profile=None, seed=0):
    """`change(step, rank)` gives what differs from step `since` on: milliseconds by part, or the input."""
    job, draw, now_ns = SimulatedJob(ranks), random.Random(seed), 0
    for step in range(steps):
        records, noise = {}, draw.lognormvariate(0, 0.08)
        for rank in range(ranks):
            parts = {**USUAL_MS, "cpu_run": RUNS_MS, **(change(step, rank) if step >= since else {})}
            samples, length, gap_ms = parts.pop("samples", 8), parts.pop("length", 64), parts.pop("gap", 0)
            step_ms = gap_ms + sum(parts.get(part, 0) for part in (*PHASES, "save", "evaluation"))
            records[rank] = StepRecord(
                step=step,
                start_ns=now_ns,
                end_ns=now_ns + int(step_ms * noise * 1e6),
                seconds={part: ms * noise / 1e3 for part, ms in parts.items()},
                samples=samples,
                input_elements=samples * length,
            )
        job.tell(records)
        if profile and step == since + 15:
            job.tell({0: StackSamples(since + 5, step, 100, 0, [profile])})
        job.wait(records[0].duration_s)
        now_ns = records[0].end_ns
    return [found for found in job.finish() if found.kind == "slowdown"]


def times(factor, **more):
    return {**{part: factor * ms for part, ms in USUAL_MS.items()}, **more}


def test_it_says_since_when_by_how_much_and_at_which_line():
    place = Place("", Frame("/home/me/train.py", 88, "get_batch"), 50)
    (found,) = slowdowns(lambda *_: {"gap": 100}, profile=place)

    assert (found.severity, found.step, found.evidence["phase"]) == ("warning", 60, "unattributed")
    assert found.evidence["ratio"] == pytest.approx(2, abs=0.1)
    assert "times slower since step 60" in found.message
    assert "the extra time is in train.py:88 get_batch" in found.message


@pytest.mark.parametrize("part", USUAL_MS)
def test_ranks_that_slow_alike_are_seen_and_none_is_blamed(part):
    (found,) = slowdowns(lambda *_: {part: USUAL_MS[part] + 80}, ranks=3)

    assert (found.severity, found.ranks, found.evidence["phase"]) == ("warning", [], part)


def test_a_crowded_cpu_that_came_first_does_not_date_a_later_cause():
    def change(step, _):
        return times(1.4, cpu_wait=40, gap=400 * (step >= 140))

    (found,) = [each for each in slowdowns(change, steps=260) if each.severity == "warning"]

    assert (found.step, found.evidence["phase"]) == (140, "unattributed")


def test_the_times_of_very_short_steps_can_be_told_apart():
    (found,) = slowdowns(lambda step, _: times(0.02 if step < 1000 else 0.07), steps=2500, since=0)

    assert re.search(r"\(2\.\d ms a step, now [67]\.\d ms\)", found.message)


def test_all_phases_alike_take_half_a_minute_to_be_believed():
    assert slowdowns(lambda step, _: times(1.8) if step < 180 else {}, steps=400) == []
    (found,) = slowdowns(lambda *_: times(1.8), steps=400)
    assert (found.severity, found.step) == ("warning", 60)


def test_a_creeping_loss_shows():
    found = slowdowns(lambda step, _: {"forward": 30 + step / 20}, steps=2500, since=0)

    assert ("warning", "forward") in [(each.severity, each.evidence["phase"]) for each in found]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda step, _: {"evaluation": 900} if step % 3 == 0 else {}, id="evaluation"),
        pytest.param(lambda step, _: {"save": 500}, id="saves"),
        pytest.param(
            lambda step, _: {"forward": 4000, "compile": 3970} if step < 100 else {}, id="compilation"
        ),
        pytest.param(lambda step, _: times(4, samples=32), id="batch"),
        pytest.param(lambda step, _: times((step // 30) ** 1.7, length=64 * (step // 30)), id="sequence"),
        pytest.param(lambda step, _: {"data": 3000} if step % 50 == 0 else {}, id="new epoch"),
    ],
)
def test_more_work_and_pauses_are_no_slowdown(change):
    assert slowdowns(change, steps=400) == []


@pytest.mark.parametrize(
    ("ranks", "parts"),
    [
        pytest.param(1, times(4, cpu_wait=285), id="the training thread waits"),
        pytest.param(1, times(2, data=400, cpu_wait=95), id="its data workers wait longer"),
        pytest.param(2, times(2, backward=600, cpu_wait=95), id="the threads of the reduction do"),
    ],
)
def test_a_crowded_cpu_is_info(ranks, parts):
    (found,) = slowdowns(lambda *_: parts, ranks, steps=400)

    assert (found.severity, found.evidence["rule"]) == ("info", "crowded_cpu")


def test_a_phase_that_waits_for_others_on_a_crowded_cpu_is_named_with_that_doubt():
    def change(step, _):
        return times(2, data=10 + 200 * (step >= 60), cpu_wait=RUNS_MS)

    (found,) = slowdowns(change, since=0)

    assert found.severity == "info"
    assert "waiting for input. The CPU is crowded, which may explain it" in found.message


def test_more_computing_on_a_cpu_that_was_always_crowded_is_a_slowdown():
    def change(step, _):
        more_ms = 100 * (step >= 60)
        runs_ms = RUNS_MS + more_ms
        return times(3, optimizer=3 * (10 + more_ms), cpu_run=runs_ms, cpu_wait=2 * runs_ms)

    (found,) = slowdowns(change, ranks=3, since=0)

    assert (found.severity, found.step, found.evidence["phase"]) == ("warning", 60, "optimizer")
