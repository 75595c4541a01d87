"""The first rank to fail is named, and not those that it takes with it."""

import json
import signal
import subprocess
import textwrap

import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.run_folder import open_run
from rig import Job, cli, run_job, wait_until
from rig.jobs import BIN, free_port, watched_env

LOOP = """
    import ctypes, os, signal, sys
    import time
    from rig.training import *

    model, called, optimizer = set_up()
    for step in range(12):
        if step == 5:
            while os.path.exists("hold"):
                time.sleep(0.05)
        if step == 7 and RANK == min(1, WORLD_SIZE - 1):
            {fault}
        train_step(called, optimizer, *batch(step))
    finish()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
KILLED_WHILE_PEERS_GO_ON = f"""
    import signal
    from pathlib import Path
    from rig.training import *

    model, called, optimizer = set_up()
    for step in range(7):
        train_step(called, optimizer, *batch(step))
    dist.barrier()
    marks = [Path(__file__).with_name(f"forward-{{rank}}") for rank in range(3)]
    if RANK == 1:
        wait_until(lambda: marks[0].exists() and marks[2].exists())
        {KILL}
    model.head.register_forward_hook(lambda *_: marks[RANK].touch())
    train_step(called, optimizer, *batch(7))
"""


def run_watched(tmp_path, fault, ranks=1, **options):
    """The fault comes only once the agents have heard of every rank."""
    (tmp_path / "hold").touch()
    with Job(tmp_path, LOOP.format(fault=fault), ranks=ranks, **options) as job:
        wait_until(lambda: list(job.runs.glob("*/*.state")), "an agent")
        run = open_run(job.runs, wait=False)
        wait_until(lambda: len({source for source, _ in run.records(StepRecord)}) == ranks, "the ranks")
        (tmp_path / "hold").unlink()
        return job.wait(check=False)


def failure_of(job):
    (finding,) = job.alarms()
    assert finding.kind == "rank_failure"
    assert finding.line() in job.stderr
    return finding


def test_an_exception_is_named_with_its_line_and_without_its_secret(tmp_path):
    fault = "raise ValueError('no sample at https://me:' + 'hunter2' * 2 + '@data.example/7')"
    job = run_job(tmp_path, LOOP.format(fault=fault), ranks=3, check=False)
    finding = failure_of(job)

    assert job.exit_codes[1] == 1 and all(job.exit_codes)
    assert (finding.severity, finding.ranks, finding.step) == ("critical", [1], 7)
    assert "train.py:12 in <module> (`raise ValueError(" in finding.message
    assert "ValueError: no sample at" in finding.message and "hunter2hunter2" not in finding.message
    assert finding.evidence["followed_by"] == [0, 2]


def test_a_rank_that_is_slow_to_exit_is_named_at_once_and_its_peers_are_added(tmp_path):
    slow_exit = """
    import atexit, os, pathlib, rig
    if os.environ["RANK"] == "1":
        atexit.register(rig.wait_until, lambda: "rank_failure" in pathlib.Path("stderr.txt").read_text())
    """
    job = run_job(tmp_path, slow_exit + LOOP.format(fault="raise ValueError"), ranks=3, check=False)
    finding = failure_of(job)

    assert job.stderr.count("critical rank_failure") == 1 and "then failed too" not in finding.message
    assert (finding.ranks, finding.evidence["followed_by"]) == ([1], [0, 2])


def test_a_killed_rank_is_named_across_nodes_with_its_last_steps(tmp_path):
    job = run_watched(tmp_path, KILL, ranks=3, nodes=2)
    finding = failure_of(job)

    assert (finding.severity, finding.ranks, finding.step) == ("critical", [1], 7)
    assert "SIGKILL" in finding.message
    assert [each["step"] for each in finding.evidence["last_steps"]] == list(range(7))


def test_under_torchrun_a_rank_killed_before_the_agent_is_up_is_named(tmp_path):
    """The launcher then ends the others, so that no rank ever reaches the agent."""
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(KILLED_WHILE_PEERS_GO_ON))
    launch = ["--nproc-per-node", "3", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    ended = subprocess.run(
        [BIN / "torchrun", *launch, script], env=watched_env(tmp_path), capture_output=True
    )

    assert ended.returncode == 1
    (finding,) = json.loads(cli("findings", tmp_path / "runs", "--json").stdout)
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("rank_failure", [1], 7)
    assert [each["step"] for each in finding["evidence"]["last_steps"]] == list(range(7))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("ctypes.string_at(0)", "was killed by SIGSEGV at {script}:12 in <module> (`ctypes.string_at(0)`)"),
        ("torch.empty(2**60, dtype=torch.uint8)", "ran out of memory at {script}:12"),
    ],
)
def test_a_crash_and_a_failed_allocation_are_named_as_such(tmp_path, fault, words):
    job = run_watched(tmp_path, fault)

    assert words.format(script=tmp_path / "train.py") in failure_of(job).message


def test_a_skipped_collective_that_makes_gloo_abort_a_peer_is_traced_to_the_rank_that_skipped(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(12):
            if (RANK, step) != (1, 5):
                dist.all_reduce(torch.ones(1))
            train_step(called, optimizer, *batch(step))
    """
    job = run_job(tmp_path, script, ranks=3, check=False)
    finding = failure_of(job)

    assert -signal.SIGABRT in job.exit_codes
    assert (finding.ranks, finding.step) == ([1], 5)
    assert "(`loss.backward()`) when a collective failed, and ranks 0, 2" in finding.message


def test_a_rank_that_leaves_early_is_named_and_not_the_peers_that_raise(tmp_path):
    finding = failure_of(run_job(tmp_path, LOOP.format(fault="sys.exit(0)"), ranks=3, check=False))

    assert (finding.ranks, finding.step) == ([1], 7)
    assert "exited while the others were still training" in finding.message


@pytest.mark.parametrize("fault", ["raise KeyboardInterrupt", "sys.exit(3)"])
def test_an_exit_that_the_user_chose_is_no_failure(tmp_path, fault):
    job = run_job(tmp_path, LOOP.format(fault=fault), check=False)

    assert job.exit_codes != [0]
    assert job.findings() == []
