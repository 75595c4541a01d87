"""Which differences in replayed operators accuse a device, and what its one finding says."""

import random

import numpy as np
import pytest

from rankwatch.schema.integrity import Difference, Outcome, ReplayedKernel, Replays
from rankwatch.tensors import measure
from rig.simulated import SimulatedJob, flipped, summary

VALUES = np.linspace(1, 2, 500, dtype=np.float32)
SHAPES = ((20, 8), (8, 25))


def differing(first):
    return Difference(*map(Outcome.of, measure([first, VALUES]).stats()), "float32", "fc")


FLIP = differing(flipped(VALUES, 9, 20))
NOISE = differing(VALUES * np.float32(1.000001))
GROSS = differing(VALUES * 2)


def replay(job, step, by_rank, operator="mm", is_whole=False):
    """`by_rank` has each rank's agreements and differences."""
    for rank, (agreed, differences) in enumerate(by_rank):
        kernel = ReplayedKernel(operator, "float32", SHAPES, agreed, len(differences), differences)
        job.send(Replays(step=step, device="cpu", kernels=[kernel], is_whole=is_whole), rank)
    job.step(step)


def test_one_difference_warns_and_a_second_confirms_the_same_finding():
    job = SimulatedJob(ranks=2)
    for step in range(40):
        replay(job, step, [(10, []), (10, [FLIP] * (step in (30, 32, 33)))])
        if step == 31:
            (first,) = job.engine.findings

    (finding,) = job.findings()
    assert (first.severity, first.evidence["first_step_in_doubt"], first.id) == ("warning", 30, finding.id)
    assert summary(finding) == ("recompute_mismatch", "critical", 30, [1], "fc")
    assert "3 of 403 products differed" in finding.message
    assert [each["step"] for each in finding.evidence["differences"]] == [30, 32, 33]
    assert (finding.evidence["operator"], finding.evidence["shapes"]) == ("mm", [[20, 8], [8, 25]])


@pytest.mark.parametrize(("agreed", "is_whole", "in_doubt"), [(10, False, 26), (1, False, 0), (10, True, 30)])
def test_doubt_reaches_back_until_enough_replays_had_agreed(agreed, is_whole, in_doubt):
    job = SimulatedJob()
    for step in range(30):
        replay(job, step, [(agreed, [])], is_whole=is_whole)
    replay(job, 30, [(10, [FLIP, FLIP])], is_whole=is_whole)

    assert job.findings()[0].evidence["first_step_in_doubt"] == in_doubt


def test_a_difference_in_the_very_first_replay_counts_once_later_ones_agree():
    job = SimulatedJob()
    replay(job, 0, [(0, [FLIP])])
    assert job.engine.findings == []

    replay(job, 1, [(3, [])])
    assert [(each.severity, each.step) for each in job.findings()] == [("warning", 0)]


def test_a_device_that_never_agrees_with_itself_is_named_because_its_peer_does():
    job = SimulatedJob(ranks=2)
    for step in range(8):
        replay(job, step, [(2, []), (0, [NOISE, NOISE])])

    assert [(each.severity, each.ranks) for each in job.findings()] == [("critical", [1])]


@pytest.mark.parametrize(("operator", "named"), [("mm", 1), ("convolution", 0)])
def test_with_no_peer_and_no_agreement_only_gross_errors_in_a_plain_product_accuse(operator, named):
    job = SimulatedJob()
    for step in range(5):
        replay(job, step, [(0, [NOISE, GROSS])], operator)

    assert len(job.findings()) == named


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_a_kernel_that_is_unrepeatable_everywhere_is_quiet_and_hides_no_other(ranks, rate):
    job, chance = SimulatedJob(ranks), random.Random(0)
    for step in range(300):
        draws = [chance.random() < rate for _ in range(ranks)]
        replay(job, step, [(int(not differs), [NOISE] * differs) for differs in draws], "convolution")
    assert job.engine.findings == []

    replay(job, 300, [(5, [FLIP, FLIP])])
    assert [(each.severity, each.step, each.ranks) for each in job.findings()] == [("critical", 300, [0])]
