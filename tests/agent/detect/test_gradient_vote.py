"""Replicas receive the same reduced gradient, unless the job has shown that they do not."""

import numpy as np
import pytest

from rankwatch.schema.integrity import CheckBeforeSave
from rankwatch.schema.tensors import GRADIENT, WEIGHT_AFTER, WEIGHT_BEFORE, WEIGHT_SAVED, Replicas
from rig.simulated import SimulatedJob, flipped, summary


def tensors(seed):
    noise = np.random.default_rng(seed)
    return {
        name: noise.normal(size=size).astype("f4")
        for name, size in zip("abcds", (50, 50, 9, 9, 1), strict=True)
    }


def train(change, ranks=3, diverges_at=None):
    """`change` gives the last rank's gradients."""
    job, group = SimulatedJob(ranks), Replicas("all", ranks)
    for step in range(8):
        for rank in range(ranks):
            is_odd = rank == ranks - 1
            has_diverged = is_odd and diverges_at is not None and step >= diverges_at
            job.table(WEIGHT_BEFORE, step, tensors(100 + step + has_diverged), rank, replicas=group)
            own = tensors(step)
            job.table(GRADIENT, step, change(step, own) if is_odd else own, rank, replicas=group)
        job.step(step, skipped=step == 6)
    return job.findings()


def flip(bit):
    return lambda step, own: own | {"b": flipped(own["b"], 7, bit)} if step == 4 else own


@pytest.mark.parametrize(("ranks", "suspects"), [(3, [2]), (2, [0, 1])])
@pytest.mark.parametrize("diverges_at", [None, 5])
def test_a_flip_is_named_with_its_bit_whether_or_not_it_reaches_the_weights(ranks, suspects, diverges_at):
    (finding,) = train(flip(0), ranks, diverges_at)

    assert summary(finding) == ("replica_divergence", "critical", 4, suspects, "b")
    assert [finding.evidence[key] for key in ("element", "bit", "last_agreed_step")] == [7, 0, 4]
    assert [one["step"] for one in finding.evidence.get("symptoms", [])] == ([5] if diverges_at else [])


def test_a_flip_that_clipping_spreads_over_all_gradients_is_traced_to_its_tensor():
    def clipped(step, own):
        return (
            {name: each * np.float32(0.9) for name, each in flip(24)(step, own).items()} if step == 4 else own
        )

    assert [summary(one) for one in train(clipped, diverges_at=5)] == [
        ("replica_divergence", "critical", 4, [2], "b")
    ]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda step, own: tensors(50 + step), id="never reduced"),
        pytest.param(lambda step, own: tensors(50) if step > 3 else own, id="local after a warm-up"),
        pytest.param(
            lambda step, own: {k: v * (1 - step % 2 / 8) for k, v in own.items()}, id="own clipping"
        ),
        pytest.param(lambda step, own: own | {"s": own["s"] * (1 + step / 7)}, id="partial scalar"),
        pytest.param(
            lambda step, own: flip(0)(step, own) if step else own | {"b": -own["b"]}, id="differed before"
        ),
        pytest.param(lambda step, own: {k: own[k] for k in "abcds"[step % 3 :]}, id="unused parameters"),
        pytest.param(lambda step, own: own | {"s": [np.inf]} if step == 6 else own, id="overflow"),
    ],
)
def test_gradients_that_differ_in_the_job_s_own_way_are_quiet(change):
    assert train(change) == []


def test_one_tensor_that_is_never_reduced_does_not_hide_a_flip_in_another():
    (finding,) = train(lambda step, own: flip(3)(step, own) | {"a": -own["a"]})

    assert (finding.step, finding.tensor) == (4, "b")


@pytest.mark.parametrize(("differs_from", "expected"), [(3, [(4, [0], 3)]), (0, []), (9, [])])
def test_a_rank_that_saves_alone_is_compared_with_what_the_last_update_left_its_peers(differs_from, expected):
    """Under a sharded optimizer the weights differ after every update, until it has shared them."""
    job, group = SimulatedJob(3), Replicas("all", 3)
    for step in range(4):
        for rank in range(3):
            job.table(WEIGHT_BEFORE, step, tensors(step), rank, replicas=group)
            after = tensors(step + 1 + 50 * (rank == 0 and step >= differs_from))
            job.table(WEIGHT_AFTER, step, after, rank, replicas=group)
        job.step(step)
    job.table(WEIGHT_SAVED, 4, tensors(54 if differs_from == 3 else 4), replicas=group)
    job.send(CheckBeforeSave(step=4))

    alarms = [one for one in job.engine.tick(1) if one.severity == "critical"]
    assert [(one.step, one.ranks, one.evidence["last_agreed_step"]) for one in alarms] == expected


@pytest.mark.parametrize(
    ("voters", "expected"),
    [
        ([(0, 1, 2), (1, 2), (0, 1), (0, 1, 2)], ([1], True)),
        ([(1, 2), (1, 2), (0, 1), (0, 2), (0, 1, 2), (1, 2)], ([1], True)),
        ([(1, 2), (1, 2)], ([1, 2], False)),
    ],
    ids=["a majority, then ties", "ties, then a majority", "only ties"],
)
def test_ranks_that_check_different_steps_give_one_finding_against_the_odd_one(voters, expected):
    job, group = SimulatedJob(3), Replicas("all", 3)
    for step, ranks in enumerate([(0, 1, 2), *voters]):
        for rank in ranks:
            weights = tensors(step)
            if step and rank == 1:
                weights["b"] = flipped(weights["b"], 7, 3)
            job.table(WEIGHT_BEFORE, step, weights, rank, replicas=group)
        job.step(step)
        job.engine.tick(1)

    (finding,) = job.findings()
    assert (finding.step, finding.evidence["element"], finding.evidence["last_agreed_step"]) == (1, 7, 0)
    assert (finding.ranks, finding.evidence["majority"]) == expected
