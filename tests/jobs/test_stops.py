"""A signal to the whole job names nobody, and one to a single rank names it."""

import contextlib
import os
import signal
import subprocess
import textwrap

import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.run_folder import open_run
from rig import Job, wait_until
from rig.jobs import BIN, KERNEL_KEEPS_EXIT_STATUS, TESTS, free_port, watched_env

LOOP = """
    import itertools, signal, sys, time
    from pathlib import Path
    from rig.training import *

    model, called, optimizer = set_up()
    marks = Path(__file__).parent
    def save_slowly(*_):
        (marks / f"saving-{{RANK}}").touch()
        time.sleep(100)
    for step in itertools.count():
        train_step(called, optimizer, *batch(step))
        if step == 2:
            signal.signal(signal.SIGTERM, {handler})
        time.sleep(0.05)
"""
# As sitecustomize, it holds an agent in its imports, as a busy shared file system does.
SLOW_AGENT = """
    import os, sys, time
    from pathlib import Path

    def hold(event, arguments):
        if event == "import" and arguments[0] == "rankwatch_agent.serve.sidecar.life":
            while len(sys.modules["rankwatch_agent.node.ranks.exit_status"]._opened_early) < 2:
                time.sleep(0.01)
            Path(__file__).with_name(f"held-{os.getpid()}").touch()
            while not Path(__file__).with_name("go").exists():
                time.sleep(0.01)

    if os.environ["RANKWATCH"] == "0":
        sys.addaudithook(hold)
"""


def wait_for_ranks(runs, ranks):
    wait_until(lambda: list(runs.glob("*/*.state")), "an agent")
    run = open_run(runs, wait=False)
    wait_until(lambda: sum(record.step == 30 for _, record in run.records(StepRecord)) == ranks, "the ranks")


def failures(runs):
    return [(each.severity, each.ranks) for each in open_run(runs).findings() if each.kind == "rank_failure"]


@pytest.mark.parametrize(
    ("handler", "signalled", "expected"),
    [
        ("signal.SIG_DFL", [0, 1, 2], ("info", [])),
        ("save_slowly", [0, 1, 2], ("info", [])),
        ("signal.SIG_DFL", [1], ("critical", [1])),
    ],
)
def test_a_signal_on_two_nodes(tmp_path, handler, signalled, expected):
    with Job(tmp_path, LOOP.format(handler=handler), ranks=3, nodes=2) as job:
        wait_for_ranks(job.runs, 3)
        for rank in signalled:
            os.kill(job.processes[rank].pid, signal.SIGTERM)
        if handler == "save_slowly":
            wait_until(lambda: list(tmp_path.glob("saving-*")), "the handlers")
            for process in job.processes:
                os.kill(process.pid, signal.SIGKILL)
        job.wait(check=False)

    assert failures(job.runs) == [expected]


def test_a_signal_that_reaches_a_node_after_its_rank_has_lost_a_peer_to_it(tmp_path):
    slow_exit = """
    import atexit, pathlib, time
    atexit.register(lambda: pathlib.Path("exiting").touch() or time.sleep(100))
    """
    with Job(tmp_path, slow_exit + LOOP.format(handler="signal.SIG_DFL"), ranks=2, nodes=2) as job:
        wait_for_ranks(job.runs, 2)
        os.kill(job.processes[0].pid, signal.SIGTERM)
        wait_until((tmp_path / "exiting").exists, "the peer to raise")
        os.kill(job.processes[1].pid, signal.SIGTERM)
        job.wait(check=False)

    assert failures(job.runs) == [("info", [])]


@contextlib.contextmanager
def torchrun_until_sigterm(folder, **env):
    script = folder / "train.py"
    script.write_text(textwrap.dedent(LOOP.format(handler="signal.SIG_DFL")))
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    with subprocess.Popen([BIN / "torchrun", *launch, script], env=watched_env(folder, **env)) as launcher:
        try:
            yield
        finally:
            launcher.terminate()


def test_a_signal_to_torchrun(tmp_path):
    with torchrun_until_sigterm(tmp_path):
        wait_for_ranks(tmp_path / "runs", 2)

    assert failures(tmp_path / "runs") == [("info", [])]


def test_a_signal_to_torchrun_and_to_an_agent_that_is_still_starting(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(SLOW_AGENT))
    try:
        with torchrun_until_sigterm(tmp_path, PYTHONPATH=f"{tmp_path}:{TESTS}"):
            (held,) = wait_until(lambda: list(tmp_path.glob("held-*")), "the agent")
            os.kill(int(held.name.removeprefix("held-")), signal.SIGTERM)
    finally:
        (tmp_path / "go").touch()

    ((severity, ranks),) = failures(tmp_path / "runs")
    assert (severity, bool(ranks)) == (("info", False) if KERNEL_KEEPS_EXIT_STATUS else ("warning", True))
