"""A scaler's ordinary skips are information; skipping without end, a collapse and a lone cause are not."""

from math import nan

from rig.simulated import SimulatedJob


def scale_through(job, overflows, scale=65536.0, **fields):
    """For each step, the ranks whose gradient overflows."""
    for step, ranks in enumerate(overflows):
        local = ["w" if rank in ranks else None for rank in range(job.ranks)]
        job.step(step, loss_scale=scale, skipped=bool(ranks), non_finite_local_gradient=local, **fields)
        scale = scale / 2 if ranks else min(scale * 1.2, 65536.0)
    return job


def kinds(findings):
    return [(each.kind, each.severity, each.step, each.ranks) for each in findings]


def test_the_search_from_a_huge_first_scale_is_one_note():
    job = scale_through(SimulatedJob(), [[0]] * 80 + [[]] * 50 + [[0]] + [[]] * 9, scale=2.0**96)

    assert kinds(job.findings()) == [("loss_scale", "info", 0, [])]


def test_a_loss_that_stays_nan_is_one_critical_that_names_its_rank():
    job = scale_through(SimulatedJob(ranks=3), [[1]] * 300, loss=[1.0, nan, 1.0])

    assert kinds(job.findings()) == [("loss_scale", "critical", 0, [1])]


def test_a_long_streak_with_a_finite_loss_is_one_warning():
    job = scale_through(SimulatedJob(), [[]] * 5 + [[0]] * 100, loss=1.0)

    assert [(each.kind, each.severity) for each in job.findings()] == [("loss_scale", "warning")]


def test_a_scale_that_sinks_between_successful_updates_has_collapsed():
    (finding,) = scale_through(SimulatedJob(), [[], [0]] * 60).findings()

    assert "collapsed from 65536" in finding.message


def test_one_rank_behind_every_overflow_is_named():
    job = scale_through(SimulatedJob(ranks=8), ([[]] * 5 + [[6]]) * 30)

    assert kinds(job.findings()) == [("loss_scale", "warning", 47, [6])]


def test_overflows_that_move_among_the_ranks_are_quiet():
    overflows = [ranks for turn in range(40) for ranks in [[]] * 5 + [[turn // 6 % 2]]]

    assert scale_through(SimulatedJob(ranks=2), overflows).findings() == []


def test_the_first_stage_of_a_pipeline_has_no_peer_to_be_compared_with():
    assert scale_through(SimulatedJob(ranks=8, stages=8), ([[]] * 5 + [[0]]) * 30).findings() == []
