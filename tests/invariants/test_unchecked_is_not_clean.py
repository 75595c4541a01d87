"""Every verdict says what was covered, what was skipped, and why."""

from rig import cli, run_job


def summary(job, *flags):
    listed = cli("findings", job.runs, *flags)
    assert listed.returncode == 0, listed.stdout + listed.stderr
    return " ".join(listed.stdout.split())


def test_the_summary_counts_checks_and_names_a_rank_that_was_not_watched(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(9):
            train_step(called, optimizer, *batch(step))
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env={"RANKWATCH_INTERVAL": 4}, rank_env={1: {"RANKWATCH": None}})

    checked, not_checked = summary(job, "--coverage").split("Not checked")
    assert "1 rank, 9 steps Nothing wrong in what was checked." in checked
    assert "weights 3 times (33% of steps)" in checked
    assert "weights between steps 2 times" in checked
    assert "everything on rank 1" in not_checked
    brief = summary(job)
    assert "on 33% of steps" in brief and "everything on rank 1" in brief and "Set RANKWATCH=1" in brief
    assert "activation checkpointing" in not_checked and "activation checkpointing" not in brief


def test_odd_tensors_are_measured_or_named_as_skipped(tmp_path):
    script = """
        from rig.training import *

        model, _, _ = set_up()
        odd = {
            "on_meta": torch.empty(3, device="meta"),
            "sparse": torch.eye(3).to_sparse(),
            "integer": torch.arange(3, dtype=torch.int8),
            "mask": torch.ones(3, dtype=torch.bool),
            "eight_bit": torch.ones(3).to(torch.float8_e4m3fn),
            "complex": torch.ones(3, dtype=torch.complex64),
            "scalar": torch.tensor(1.0, dtype=torch.float64),
            "empty": torch.ones(0),
            "strided": torch.ones(4, 4)[:, ::2],
        }
        model.odd = nn.ParameterDict({name: nn.Parameter(each, False) for name, each in odd.items()})
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.01)
        for step in range(4):
            train_step(model, optimizer, *batch(step))
    """
    job = run_job(tmp_path, script, env={"RANKWATCH_INTERVAL": 1})

    assert job.findings() == []
    not_checked = summary(job, "--coverage").split("Not checked")[1]
    assert [word.strip(",") for word in not_checked.split() if word.startswith("odd.")] == ["odd.on_meta"]


def test_a_job_that_took_no_step_is_not_called_clean(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        model(batch(0)[0]).sum().backward()
    """
    text = summary(run_job(tmp_path, script))

    assert "No step was seen" in text
    assert "Nothing wrong" not in text
