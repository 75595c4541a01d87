"""Real jobs that save from several ranks or in the background."""

import json
import os
import signal

import pytest
import torch

from rankwatch.checkpoint import verify
from rankwatch.schema.checkpoints import CheckpointChecked, SaveBegan
from rankwatch.schema.records import Span
from rankwatch_agent.analysis.saves import last_good, list_saves
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import open_run
from rig import Job, cli, run_job, wait_until
from rig.checkpoint_jobs import checks, script


def test_ranks_that_write_over_each_other_are_one_warning(tmp_path):
    job = run_job(
        tmp_path,
        script("""
        for step in range(3):
            train()
            torch.save(model.state_dict(), f"own_{RANK}.pt")
            for turn in range(2):
                if turn == RANK:
                    torch.save({**model.state_dict(), "rank": torch.tensor(RANK)}, f"shared_{step}.pt")
                dist.barrier()
        finish()
        """),
        ranks=2,
    )
    (finding,) = job.findings()
    assert (finding.kind, finding.severity, finding.ranks, finding.step) == (
        "checkpoint",
        "warning",
        [0, 1],
        1,
    )
    assert f"wrote over each other in {tmp_path}/shared_0.pt" in finding.message


SHARDED = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (WORLD_SIZE,))

    def state(axis, scale):
        table = distribute_tensor(torch.arange(35.0).reshape(5, 7) * scale, mesh, [Shard(axis)])
        return {"model": model, "table": table, "per_rank": torch.tensor(RANK), "step": done}

    train(2)
    dcp.save(state(0, 1), checkpoint_id="step_2")
    train()
    group = dist.new_group()
    pending = dcp.async_save(state(1, 1), checkpoint_id="step_3", process_group=group)
    train(2)
    pending.result()
    dcp.load(state(1, 0), checkpoint_id="step_2")
    finish()
"""


@pytest.mark.parametrize("nodes", [1, 2])
def test_distributed_saves_are_checked_shard_by_shard(tmp_path, nodes):
    job = run_job(tmp_path, script(SHARDED), ranks=2, nodes=nodes, env={"RANKWATCH_CHECKPOINT_SEAL": "on"})
    assert job.alarms() == []
    saves = list_saves(job.run)
    assert [(save.step, save.ranks, save.good) for save in saves] == [(2, [0, 1], True), (3, [0, 1], True)]
    verdicts = [record for _, record in job.run.records(CheckpointChecked)]
    for step in (2, 3):
        # The model's 12 tensors and `per_rank` are stored once, and `table` in two pieces.
        assert (
            sum(one.compared_tensors for one in verdicts if (one.operation, one.step) == ("save", step)) == 15
        )
    assert [span.step for span in job.records(Span, 1) if span.name == "checkpoint.save"] == [2, 3]
    if nodes == 1:
        assert checks(job)["load", "step_2"].compared_tensors == 2 * 14
        marker = json.loads((tmp_path / "step_3/rankwatch-commit.json").read_text())
        assert marker["owners"] == {"0": ["__0_0.distcp"], "1": ["__1_0.distcp"]}
        assert verify(tmp_path / "step_3").checked.sealed


STALLED = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import filesystem

    write_item, resumed = filesystem._write_item, threading.Semaphore(0)

    def gated(*arguments):
        written = write_item(*arguments)
        if arguments[3].index.fqn == "stem.weight":
            resumed.acquire()
        return written

    filesystem._write_item = gated
    train()
    pending = dcp.async_save(model.state_dict(), checkpoint_id="saves/step_1")
    train(2)
    open("resuming", "w").close()
    resumed.release()
    pending.result()
    shutil.rmtree("saves/step_1") if sys.argv[1] == "rotate" else None
    dcp.async_save(model.state_dict(), checkpoint_id="saves/step_3").result()
"""


def stored(job, kind):
    try:
        return [record for _, record in open_run(job.runs, wait=False).records(kind)]
    except CommandError:
        return []


@pytest.mark.parametrize("earlier", ["keep", "rotate"])
def test_an_async_save_counts_only_once_it_is_written(tmp_path, earlier):
    with Job(tmp_path, script(STALLED), earlier) as job:
        wait_until(
            lambda: len(stored(job, SaveBegan)) == 2 and list(tmp_path.glob("saves/step_3/*.distcp")),
            "the second save",
        )
        # A future wakes its waiter before it runs its callbacks, so the first save may be reported later.
        wait_until(lambda: any(span.name == "checkpoint.save" for span in stored(job, Span)), "its span")
        assert verify(tmp_path / "saves/step_3").verdict == "in_progress"
        os.kill(job.processes[0].pid, signal.SIGKILL)
    assert verify(tmp_path / "saves/step_3").verdict == "incomplete"

    (span,) = [span for span in job.records(Span) if span.name == "checkpoint.save"]
    assert span.end_ns > (tmp_path / "resuming").stat().st_mtime_ns
    (finding,) = [finding for finding in job.findings() if finding.kind == "checkpoint"]
    assert (finding.step, finding.severity) == (3, "warning" if earlier == "keep" else "critical")
    assert finding.evidence["last_good"] == (str(tmp_path / "saves/step_1") if earlier == "keep" else None)


def test_after_a_corruption_the_save_to_resume_from_is_the_last_before_a_clean_check(tmp_path):
    job = run_job(
        tmp_path,
        script("""
        os.makedirs("saves", exist_ok=True)
        while done < 14:
            if done == 11 and RANK == 1:
                flip_bit(model.stem.weight, 3, 20)
            if done % 2 == 0 and RANK == 0:
                torch.save(model.state_dict(), f"saves/step_{done}.pt")
            train()
        finish()
        """),
        ranks=2,
        env={"RANKWATCH_INTERVAL": 4},
    )
    assert [(finding.kind, finding.step) for finding in job.alarms()] == [("replica_divergence", 12)]
    saves = list_saves(job.run)
    assert [save.step for save in saves if save.suspect] == [10, 12]
    assert (last_good(saves).step, last_good(saves, before_step=8).step) == (8, 6)

    torch.save(torch.load(tmp_path / "saves/step_12.pt"), tmp_path / "saves/unwatched_13.pt")
    found = cli("checkpoint", "latest", tmp_path / "saves", "--run", job.runs)
    assert (found.returncode, found.stdout) == (0, f"{tmp_path}/saves/step_8.pt\n")
    assert (
        "step_10.pt: it was saved after step 8, the last clean check before replica_divergence"
        in found.stderr
    )


@pytest.mark.parametrize(("savers", "resume_step"), [("all", 5), ("one", None)])
def test_a_save_brings_a_check_that_vouches_for_it_if_every_rank_takes_part(tmp_path, savers, resume_step):
    script = """
        import sys
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(12):
            if step == 5 and (RANK == 0 or sys.argv[1] == "all"):
                torch.save(model.state_dict(), f"rank-{RANK}.pt")
            if (step, RANK) == (7, 1):
                flip_bit(model.head.weight, 3, 20)
            train_step(called, optimizer, *batch(step))
        finish()
    """
    job = run_job(tmp_path, script, savers, ranks=2, env={"RANKWATCH_INTERVAL": 10})

    assert [(finding.kind, finding.step) for finding in job.alarms()] == [("replica_divergence", 10)]
    good = last_good(list_saves(job.run))
    assert (good and good.step) == resume_step
