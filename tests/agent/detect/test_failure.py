"""Who failed first, on made-up ranks, and how the end of a real process is read."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rankwatch.schema.liveness import BriefStep, Frame, RankEnd
from rankwatch.schema.records import Source
from rankwatch.settings.load import load_settings
from rankwatch_agent.node.ranks import ending, exit_status
from rankwatch_agent.node.watcher import WatchContext
from rankwatch_agent.node.watchers.ranks import Ranks
from rig.jobs import KERNEL_KEEPS_EXIT_STATUS
from rig.simulated_job import SimulatedJob

LOST_PEER = "torch.distributed.DistBackendError: NCCL error in ProcessGroupNCCL.cpp, remote process exited"


def end(cause, detail="", at_s=None, progress_s=0, **fields):
    time_ns = at_s and int(at_s * 1e9)
    return RankEnd(
        cause=cause, detail=detail, time_ns=time_ns, step=7, last_progress_ns=int(progress_s * 1e9), **fields
    )


@pytest.mark.parametrize(
    ("ends", "severity", "ranks"),
    [
        (
            [end("exception", LOST_PEER, 1), end("exception", "ValueError", 2), end("signal", "SIGTERM", 3)],
            "critical",
            [1],
        ),
        (
            [end("exception", "KeyError", 2), end("signal", "SIGBUS", 1), end("exception", LOST_PEER, 1)],
            "critical",
            [1],
        ),
        ([end("exception", "KeyError", 1 + rank) for rank in range(3)], "critical", [0, 1, 2]),
        ([end("unknown", at_s=1.1), end("unknown", at_s=1.1), end("unknown", at_s=1)], "critical", [2]),
        ([end("signal", "SIGTERM", 1)] * 3, "info", []),
        (
            [end("signal", "SIGTERM", 1), end("exception", LOST_PEER, 2), end("exception", LOST_PEER, 2)],
            "critical",
            [0],
        ),
        ([end("exception", LOST_PEER, 1), end("exception", LOST_PEER, 1)], "warning", [2]),
    ],
    ids=["raises", "crashes", "one bug on all", "no status", "preempted", "one terminated", "node lost"],
)
def test_the_first_to_fail_is_named_in_any_order_of_arrival(ends, severity, ranks):
    for order in itertools.permutations(enumerate(ends)):
        job = SimulatedJob()
        for rank, record in order:
            job.tell({rank: record})
            job.wait(0.5)
        job.wait(20)

        assert [(found.severity, found.ranks) for found in job.finish()] == [(severity, ranks)]


def test_peers_that_fail_after_the_verdict_are_added_to_it():
    job = SimulatedJob(ranks=4)
    job.tell({1: end("exception", "ValueError", 1)})
    job.wait(1)
    (first,) = job.wait(5)
    job.tell({2: end("exception", LOST_PEER, 7), 3: end("exit", "0", 7)})
    (second,) = job.wait(1)
    job.tell({0: end("signal", "SIGTERM", 8)})
    (last,) = job.finish()

    assert [found.evidence["followed_by"] for found in (first, second, last)] == [[], [2], [0, 2]]
    assert (last.id, last.line(), last.ranks) == (first.id, first.line(), [1])


@pytest.mark.parametrize(
    ("peer", "severity"),
    [
        (end("unknown", progress_s=1.009, phase="forward"), "warning"),
        (end("exception", LOST_PEER, 2), "critical"),
    ],
)
def test_an_end_that_no_agent_saw_is_critical_only_if_a_peer_outlived_it(peer, severity):
    job = SimulatedJob(ranks=2)
    job.tell({0: end("unknown", progress_s=1), 1: peer})
    (finding,) = job.finish()

    assert (finding.severity, finding.ranks) == (severity, [0])
    assert ("the whole job may have been told to stop" in finding.message) == (severity == "warning")


def test_after_an_abort_by_gloo_the_verdict_waits_for_the_rank_that_went_astray():
    usual, astray = ([Frame("/job/train.py", line, "main")] for line in (7, 8))
    job = SimulatedJob()
    job.tell({0: end("signal", "SIGABRT", 1, stack=usual, in_native_thread=True)})
    job.tell({2: end("exception", LOST_PEER, 1, stack=usual)})
    assert job.wait(1) == job.wait(5) == []
    job.tell({1: end("exception", LOST_PEER, 7, stack=astray)})
    job.wait(0.5)

    assert [(found.ranks, found.evidence["cause"]) for found in job.wait(2.5)] == [([1], "mismatch")]


def test_os_exit_with_zero_is_a_clean_exit():
    job = SimulatedJob()
    job.tell(dict.fromkeys(range(3), end("exit", "0", 1)))

    assert job.finish() == []


def test_the_exit_status_of_another_parents_child_is_read_before_and_after_it_is_collected():
    child = subprocess.Popen(["sleep", "100"])
    pidfd = exit_status.open_pidfd(child.pid)
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert exit_status.exit_code(child.pid, pidfd) == -signal.SIGKILL

    child.wait()
    assert exit_status.exit_code(child.pid, pidfd) == (-signal.SIGKILL if KERNEL_KEEPS_EXIT_STATUS else None)
    os.close(pidfd)


RANK = """
import os, sys, time
from rankwatch.liveness.page import Header, Page
from rankwatch.schema.records import Source

source = Source("run", 0, 3, "node")
runs = os.fsencode(sys.argv[1])
page = Page.create(Header(3, os.getpid(), 0, time.time_ns(), "", runs, "auto", None, False, source))
print(page.path, flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize("kernel_killed", [True, False])
def test_a_sigkill_is_blamed_on_memory_only_when_the_kernel_has_counted_one(
    tmp_path, monkeypatch, kernel_killed
):
    """The kernel's counter is a stand-in. The watcher of another folder leaves the page alone."""
    monkeypatch.setattr(ending, "VMSTAT", tmp_path / "vmstat")
    ending.VMSTAT.write_text("oom_kill 4\n")
    ours, other = (
        Ranks(WatchContext(load_settings({}), Source("run", 0, None, "node"), folder / "run"))
        for folder in (tmp_path, tmp_path / "other")
    )
    with subprocess.Popen([sys.executable, "-c", RANK, tmp_path], stdout=subprocess.PIPE, text=True) as rank:
        page = Path(rank.stdout.readline().strip())
        list(ours.poll())
        ending.VMSTAT.write_text(f"oom_kill {4 + kernel_killed}\n")
        rank.kill()
        os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
        assert list(other.finish()) == []
        ((source, record),) = ours.finish()

    assert (source.rank, record.detail, record.out_of_memory) == (3, "SIGKILL", kernel_killed)
    assert not page.exists()
    job = SimulatedJob(4)
    job.tell({3: record})
    assert ("running out of memory" in job.finish()[0].message) == kernel_killed


def test_of_two_ranks_that_died_unseen_in_no_phase_the_one_that_never_began_the_step_is_named():
    job = SimulatedJob(ranks=2)
    ends = [
        RankEnd(cause="unknown", step=7, last_progress_ns=progress_ns, last_steps=[BriefStep(6, 0, 100)])
        for progress_ns in (105, 100)
    ]
    job.tell(dict(enumerate(ends)))

    assert [finding.ranks for finding in job.finish()] == [[1]]
