"""Real jobs that hang are named while they still hang; long work on the side stays quiet."""

import os
import signal

import pytest

from rankwatch.schema.liveness import RankPause
from rankwatch_agent.analysis.goodput import goodput
from rankwatch_agent.store.run_folder import open_run
from rig import Job, run_job, wait_until

SOON = {"RANKWATCH_HANG_SECONDS": 2}

LOOP = """
    import ctypes, os, signal
    from rig.training import *

    model, called, optimizer = set_up()
    for step in range(1000):
        if step == 7 and RANK == min(1, WORLD_SIZE - 1):
            {fault}
        train_step(called, optimizer, *batch(step))
"""


def hang_of(job):
    """The job's only finding, read while every rank is still alive."""
    wait_until(lambda: " hang: " in job.stderr or any(job.exit_codes), "the hang to be reported")
    assert set(job.exit_codes) == {None}, job.stderr
    (finding,) = wait_until(open_run(job.runs, wait=False).findings, "the finding to be stored")
    assert finding.kind == "hang"
    return finding


def test_a_skipped_backward_is_named_before_the_timeout_with_default_settings(tmp_path):
    """The timeout that then ends the job is not a second finding."""
    script = """
        from datetime import timedelta
        from rig.training import *

        dist.init_process_group("gloo", timeout=timedelta(seconds=16))
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(20):
            loss = model(batch(step)[0]).square().mean()
            if (RANK, step) != (1, 5):
                loss.backward()
            dist.barrier()
            optimizer.step()
    """
    with Job(tmp_path, script, ranks=3) as job:
        finding = hang_of(job)
        job.wait(check=False)

    assert (finding.severity, finding.ranks, finding.step) == ("critical", [1], 5)
    assert (
        "on barrier number" in finding.message
        and "train.py:13 in <module> (`dist.barrier()`)" in finding.message
    )
    assert "wait in step 5, backward phase on all_reduce number" in finding.message
    odd, others = finding.evidence["groups"]
    assert (odd["ranks"], odd["step"], odd["phase"]) == ([1], 5, "")
    assert (others["ranks"], others["step"], others["phase"]) == ([0, 2], 5, "backward")
    assert any(frame.endswith("train.py:12 in <module>") for frame in others["stack"])
    assert "Timed out" in job.stderr
    assert job.findings() == [finding]


@pytest.mark.parametrize(("workers", "nodes"), [(0, 1), (1, 2)])
def test_a_sleep_in_the_data_loader_is_named_with_its_line(tmp_path, workers, nodes):
    """Also inside a worker process, and when the rank is on another node."""
    script = f"""
        import os, time
        from rig.training import *

        class Samples:
            def __len__(self):
                return 1000

            def __getitem__(self, index):
                while (RANK, index) == (2, 7) and os.path.exists(f"/proc/{{rank_pid}}"):
                    time.sleep(1)
                return batch(index)

        rank_pid = os.getpid()
        model, called, optimizer = set_up()
        for inputs, targets in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers={workers}):
            train_step(called, optimizer, inputs, targets)
    """
    with Job(tmp_path, script, ranks=3, nodes=nodes, env=SOON) as job:
        finding = hang_of(job)

    assert (finding.severity, finding.ranks, finding.step) == ("critical", [2], 7)
    assert "step 7, data phase" in finding.message
    assert "train.py:11 in __getitem__ (`time.sleep(1)`)" in finding.message


def test_a_stopped_rank_is_told_from_a_stuck_one_and_the_job_goes_on(tmp_path):
    script = LOOP.format(fault="os.kill(os.getpid(), signal.SIGSTOP)").replace("1000", "10") + "    finish()"
    with Job(tmp_path, script, ranks=3, env=SOON) as job:
        finding = hang_of(job)
        os.kill(job.processes[1].pid, signal.SIGCONT)
        job.wait()

    assert (finding.severity, finding.ranks, finding.step) == ("critical", [1], 7)
    assert "stopped by a signal" in finding.message
    assert job.findings() == [finding]


def test_a_rank_that_holds_the_gil_still_shows_its_stack(tmp_path):
    """It takes a native mutex twice, in a call that keeps the GIL."""
    fault = "take, mutex = ctypes.PyDLL(None).pthread_mutex_lock, bytes(64); take(mutex); take(mutex)"
    with Job(tmp_path, LOOP.format(fault=fault), ranks=2, env=SOON) as job:
        finding = hang_of(job)

    assert finding.ranks == [1]
    assert "train.py:8 in <module> (`take, mutex" in finding.message and "holds the GIL" in finding.message


def test_a_long_compile_evaluation_and_save_stay_quiet(tmp_path):
    """Each lasts three times the limit. Rank 0 is alone in the first three; then all ranks save."""
    script = """
        import time
        from rig.training import *

        class SlowToPickle:
            def __reduce__(self):
                time.sleep(4.5)
                return int, ()

        def slow_compiler(graph, inputs):
            time.sleep(4.5)
            return graph

        model, called, optimizer = set_up()
        for step in range(10):
            if (RANK, step) == (0, 2):
                torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
            if (RANK, step) == (0, 4):
                with torch.no_grad():
                    for _ in range(45):
                        model(batch(0)[0])
                        time.sleep(0.1)
            if (RANK, step) == (0, 6) or step == 8:
                torch.save({"model": model.state_dict(), "slow": SlowToPickle()}, f"{step}-{RANK}.pt")
            train_step(called, optimizer, *batch(step))
        finish()
    """
    job = run_job(tmp_path, script, ranks=3, env={"RANKWATCH_HANG_SECONDS": 1.5})

    assert [finding for finding in job.alarms() if finding.kind != "checkpoint"] == []
    assert any(pause.idle_s > 1.5 for pause in job.records(RankPause, rank=1))
    lost = goodput(job.run).seconds
    assert lost["compilation"] >= 4.5 and lost["evaluation"] >= 4 and lost["checkpoints"] >= 9
