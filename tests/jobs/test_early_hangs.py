"""A job that hangs before its first step is named too. One that only waits, or never trains, is not."""

from rankwatch_agent.store.run_folder import open_run
from rig import Job, run_job, wait_until

# Five times this before the first step.
SOON = {"RANKWATCH_HANG_SECONDS": 0.5}


def finding_of(job):
    wait_until(lambda: " hang: " in job.stderr or any(job.exit_codes), "the hang to be reported")
    (finding,) = wait_until(open_run(job.runs, wait=False).findings, "the finding to be stored")
    return finding


def test_the_rank_that_its_peers_wait_for_is_a_warning_and_training_then_goes_on(tmp_path):
    script = """
        import os, time
        from rig.training import *

        dist.init_process_group("gloo")
        while RANK == 0 and not os.path.exists("prepared"):
            time.sleep(0.1)
        dist.new_group([0, 1])
        model = nn.parallel.DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(3):
            train_step(model, optimizer, *batch(step))
        finish()
    """
    with Job(tmp_path, script, ranks=2, env=SOON) as job:
        finding = finding_of(job)
        (tmp_path / "prepared").touch()
        job.wait()

    assert (finding.kind, finding.severity, finding.ranks) == ("hang", "warning", [0])
    assert "before the first step" in finding.message
    assert "(`time.sleep(0.1)`)" in finding.message
    assert "(`dist.new_group([0, 1])`)" in finding.message
    assert [each.id for each in job.alarms()] == [finding.id]
    assert [path.name for path in job.runs.glob("[!.]*")] == [job.run.name]


def test_a_rank_that_never_joins_is_named(tmp_path):
    script = """
        import time
        from rig.training import *

        if RANK == 1:
            time.sleep(1000)
        dist.init_process_group("gloo")
    """
    with Job(tmp_path, script, ranks=2, env=SOON) as job:
        finding = finding_of(job)

    assert (finding.severity, finding.ranks) == ("warning", [1])
    assert "has not called init_process_group" in finding.message


def test_an_inference_worker_that_waits_for_requests_leaves_no_trace(tmp_path):
    script = """
        import time
        from rig.training import *

        model = Net().eval()
        dist.init_process_group("gloo")
        time.sleep(0 if RANK else 3)
        dist.broadcast(torch.ones(1), 0)
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env=SOON)

    assert job.stderr == ""
    assert not job.runs.exists()
