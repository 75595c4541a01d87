"""Faults injected into real jobs are named once, with the right rank, step and tensor."""

import json

import pytest

from rig import cli, run_job

FLIP = """
    import sys
    from rig.training import *

    steps, flip_step, bit = map(int, sys.argv[1:])

    def main():
        model, called, optimizer = set_up()
        for step in range(steps + 1):
            if step == flip_step and RANK == min(1, WORLD_SIZE - 1):
                flip_bit(model.blocks[1].fc.weight, 1234, bit)
            if step < steps:
                train_step(called, optimizer, *batch(step))

    main()
    finish()
"""


@pytest.mark.parametrize("ranks", [3, 2, 1])
def test_one_flipped_bit_is_one_critical_finding(tmp_path, ranks):
    """At interval 1 it is located exactly, with or without peers, and printed on the job's stderr."""
    job = run_job(tmp_path, FLIP, 12, 7, 0, ranks=ranks, env={"RANKWATCH_INTERVAL": 1})
    rank = min(1, ranks - 1)

    (finding,) = job.findings()
    assert (finding.kind, finding.severity) == ("weight_corruption", "critical")
    assert (finding.ranks, finding.step, finding.tensor) == ([rank], 7, "blocks.1.fc.weight")
    assert (finding.evidence["element"], finding.evidence["bit"]) == (1234, 0)
    symptoms = [symptom["kind"] for symptom in finding.evidence.get("symptoms", [])]
    assert symptoms == (["replica_divergence"] if ranks > 1 else [])
    (line,) = [line for line in job.stderr.splitlines() if line.startswith("rankwatch:")]
    assert line.startswith(f"rankwatch: critical weight_corruption: rank {rank} (")
    assert "step 7, blocks.1.fc.weight[1234], bit 0 changed between steps" in line

    listed = cli("findings", job.runs, "--json")
    assert listed.returncode == 1
    assert [(each["kind"], each["ranks"], each["step"]) for each in json.loads(listed.stdout)] == [
        ("weight_corruption", [rank], 7)
    ]


def test_the_vote_finds_a_flip_between_checks_at_the_default_interval(tmp_path):
    """Past the opening, a tiny model's checks are far over budget, so only the vote can see an odd step."""
    (finding,) = run_job(tmp_path, FLIP, 40, 27, 9, ranks=3).alarms()

    assert (finding.kind, finding.severity, finding.ranks) == ("replica_divergence", "critical", [1])
    assert finding.tensor == "blocks.1.fc.weight"
    assert finding.evidence["last_agreed_step"] < 27 <= finding.step
    assert "bit" not in finding.evidence


def test_two_ranks_give_the_vote_no_culprit(tmp_path):
    (finding,) = run_job(tmp_path, FLIP, 10, 5, 9, ranks=2, env={"RANKWATCH_INTERVAL": 4}).alarms()

    assert (finding.kind, finding.step, finding.ranks) == ("replica_divergence", 8, [0, 1])
    assert finding.evidence["majority"] is False


def test_the_final_weights_are_checked_though_the_model_is_gone_by_exit(tmp_path):
    (finding,) = run_job(tmp_path, FLIP, 6, 6, 3, ranks=3, env={"RANKWATCH_INTERVAL": 100}).alarms()

    assert (finding.kind, finding.step, finding.ranks) == ("replica_divergence", 6, [1])
    assert finding.evidence["element"] == 1234


POISON = """
    import sys
    from rig.training import *

    model, called, optimizer = set_up()
    losses = []
    for step in range(12):
        inputs, targets = batch(step)
        optimizer.zero_grad()
        if (step, RANK, sys.argv[1]) == (7, 2, "input"):
            inputs[3, 2] = float("nan")
        outputs = called(inputs)
        loss = torch.nn.functional.mse_loss(outputs, targets)
        if (step, RANK, sys.argv[1]) == (7, 2, "backward"):
            loss = loss + (outputs * 0).sqrt().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item() == loss.item())
    finish(finite=losses)
"""


@pytest.mark.parametrize(("born_in", "interval"), [("input", "auto"), ("input", 1), ("backward", 100)])
def test_a_nan_on_one_rank_is_one_finding_that_names_it(tmp_path, born_in, interval):
    """The reduction has spread it to every rank by the next step."""
    job = run_job(tmp_path, POISON, born_in, ranks=3, env={"RANKWATCH_INTERVAL": interval})

    assert job.result(0)["finite"] == [True] * 8 + [False] * 4
    (finding,) = job.alarms()
    assert (finding.kind, finding.severity, finding.ranks, finding.step) == ("non_finite", "critical", [2], 7)
    assert finding.evidence["first_seen_in"] == {"input": "loss", "backward": "local_gradient"}[born_in]


def test_calling_the_module_inside_the_wrapper_is_found_at_the_first_check(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(6):
            train_step(model, optimizer, *batch(step))
        finish(weights=weights_hash(model))
    """
    job = run_job(tmp_path, script, ranks=2)

    assert job.result(0) != job.result(1)
    (finding,) = job.alarms()
    assert (finding.kind, finding.step) == ("replica_divergence", 1)
    assert "wrapper never ran" in finding.message


def test_a_small_flip_before_the_reduction_is_invisible_to_the_vote(tmp_path):
    """Every replica receives the same wrong gradient. The docs state this limit."""
    script = """
        import sys
        from rig.training import *

        model, called, optimizer = set_up()
        def corrupt(gradient):
            if (step, RANK, sys.argv[1]) == (3, 1, "flip"):
                flip_bit(gradient := gradient.contiguous().clone(), 5, 20)
            return gradient
        model.blocks[1].fc.weight.register_hook(corrupt)
        for step in range(6):
            train_step(called, optimizer, *batch(step))
        finish(weights=weights_hash(model))
    """
    healthy = run_job(tmp_path / "healthy", script, "none", ranks=3, env={"RANKWATCH": None})
    job = run_job(tmp_path / "flipped", script, "flip", ranks=3, env={"RANKWATCH_INTERVAL": 1})

    assert job.result(0) == job.result(1) != healthy.result(0)
    assert [finding for finding in job.findings() if finding.kind == "replica_divergence"] == []
