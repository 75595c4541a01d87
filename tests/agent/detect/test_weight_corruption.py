"""One changed bit between two updates is corruption; what the user's code writes is not."""

import numpy as np
import pytest

from rankwatch.schema.tensors import (
    STATE_AFTER,
    STATE_BEFORE,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    WEIGHT_SAVED,
    Replicas,
)
from rig.simulated import SimulatedJob, flipped, summary

VALUES = np.linspace(-1, 1, 50, dtype=np.float32)


def between_steps(job, step, after, before, scopes=(WEIGHT_AFTER, WEIGHT_BEFORE), versions=((), ())):
    job.table(scopes[0], step - 1, after, versions=versions[0])
    job.step(step - 1)
    job.table(scopes[1], step, before, versions=versions[1])
    job.step(step)


@pytest.mark.parametrize("bit", [0, 13, 23, 31])
def test_a_flip_is_located(bit):
    job = SimulatedJob()
    between_steps(job, 7, {"w": VALUES}, {"w": flipped(VALUES, 11, bit)})

    (finding,) = job.findings()
    assert summary(finding) == ("weight_corruption", "critical", 7, [0], "w")
    assert (finding.evidence["element"], finding.evidence["bit"]) == (11, bit)


@pytest.mark.parametrize(("name", "values"), [("w:exp_avg", VALUES), ("w:step", [7.0])])
def test_optimizer_state_is_held_to_the_same_rule_even_where_it_is_one_number(name, values):
    job = SimulatedJob()
    between_steps(job, 7, {name: values}, {name: flipped(values, 0, 3)}, (STATE_AFTER, STATE_BEFORE))

    assert [summary(each) for each in job.findings()] == [("weight_corruption", "critical", 7, [0], name)]


@pytest.mark.parametrize(
    ("after", "before", "versions"),
    [
        pytest.param({"w": VALUES}, {"w": flipped(VALUES, 3, 0)}, ([4], [5]), id="moved version counter"),
        pytest.param({"w": VALUES}, {"w": VALUES.clip(-0.5, 0.5)}, ((), ()), id="many elements"),
        pytest.param({"w": [4.6]}, {"w": flipped([4.6], 0, 16)}, ((), ()), id="clamped scalar"),
        pytest.param(
            {"a": VALUES, "b": VALUES, "c": VALUES},
            {"a": VALUES / 2, "b": VALUES / 3, "c": flipped(VALUES, 1, 0)},
            ((), ()),
            id="sweep over the model",
        ),
    ],
)
def test_a_write_of_the_users_is_information(after, before, versions):
    job = SimulatedJob()
    between_steps(job, 7, after, before, versions=versions)

    assert [(each.kind, each.severity) for each in job.findings()] == [("outside_write", "info")]


def test_a_tensor_that_changed_at_the_last_check_too_is_the_users():
    job = SimulatedJob()
    between_steps(job, 4, {"w": VALUES}, {"w": VALUES.clip(-0.5, 0.5)})
    between_steps(job, 8, {"w": VALUES}, {"w": flipped(VALUES, 1, 0)})

    assert job.alarms() == []


def test_a_flip_that_the_check_before_a_save_has_seen_is_not_judged_again():
    job = SimulatedJob()
    job.table(WEIGHT_AFTER, 6, {"w": VALUES})
    job.step(6)
    for scope in (WEIGHT_SAVED, WEIGHT_BEFORE):
        job.table(scope, 7, {"w": flipped(VALUES, 1, 0)})
    job.step(7)

    assert [each.kind for each in job.findings()] == ["weight_corruption"]


def test_tables_that_are_not_of_neighbouring_steps_are_not_compared():
    job = SimulatedJob()
    job.table(WEIGHT_AFTER, 3, {"w": VALUES})
    job.table(WEIGHT_BEFORE, 8, {"w": flipped(VALUES, 1, 0)})

    assert job.findings() == []


def test_rounding_in_a_job_that_nudges_its_weights_is_quiet_and_a_high_bit_is_not():
    job, noise = SimulatedJob(), np.random.default_rng(0)
    for step in range(1, 300):
        after = {
            name: noise.normal(size=size).astype("f4")
            for name, size in [("w", 500), ("v", 500), ("b", 2), ("c", 1000)]
        }
        nudges = {
            name: noise.normal(0, 0.02, each.shape).astype("f4") * (name != "c")
            for name, each in after.items()
        }
        before = {name: each + nudges[name] - nudges[name] for name, each in after.items()}
        if step == 250:
            before["c"] = flipped(before["c"], 5, 27)
        between_steps(job, 2 * step, after, before)

    assert [summary(each) for each in job.alarms()] == [("weight_corruption", "critical", 500, [0], "c")]


def test_in_a_tensor_that_the_job_writes_a_flip_counts_when_it_repeats():
    job = SimulatedJob()
    for step in (2, 4):
        between_steps(job, step, {"w": VALUES}, {"w": VALUES / 2})
    for step, bit in [(6, 0), (8, 0), (10, 22), (12, 22)]:
        between_steps(job, step, {"w": VALUES}, {"w": flipped(VALUES, 9, bit)})

    assert [(each.step, each.evidence["bit"]) for each in job.alarms()] == [(12, 22)]


def test_swaps_that_the_version_counter_shows_leave_the_check_sharp():
    job = SimulatedJob()
    for step in (2, 4, 6):
        between_steps(job, step, {"w": VALUES}, {"w": VALUES / 2}, versions=([step], [step + 1]))
    between_steps(job, 8, {"w": VALUES}, {"w": flipped(VALUES, 9, 0)}, versions=([8], [8]))

    assert [each.step for each in job.alarms()] == [8]


def test_a_clamp_that_first_bites_late_and_by_one_bit_is_the_users():
    job = SimulatedJob()
    between_steps(job, 900, {"w": flipped(VALUES, 49, 3)}, {"w": VALUES})

    assert [each.kind for each in job.findings()] == ["outside_write"]


@pytest.mark.parametrize(
    ("is_written", "flipped_on", "expected"),
    [
        (False, [0, 1], []),
        (False, [1], [("weight_corruption", [1], 2)]),
        (True, [1], [("replica_divergence", [0, 1], 2)]),
    ],
)
def test_replicas_tell_a_write_from_a_flip(is_written, flipped_on, expected):
    job, group = SimulatedJob(ranks=2), Replicas("all", 2)
    for step in range(4):
        for rank in range(2):
            before = VALUES / 2 if is_written else VALUES
            before = flipped(before, 9, 2) if step == 3 and rank in flipped_on else before
            job.table(WEIGHT_BEFORE, step, {"w": before}, rank, replicas=group)
            job.table(WEIGHT_AFTER, step, {"w": VALUES}, rank, replicas=group)
        job.step(step)

    assert [(each.kind, each.ranks, each.evidence["bit"]) for each in job.alarms()] == expected
