"""A signal to the whole job names nobody, and one to a single rank names it."""

import os
import signal
import subprocess
import textwrap

import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.run_folder import open_run
from rig import Job, wait_until
from rig.jobs import BIN, free_port, watched_env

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


def test_a_signal_to_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(LOOP.format(handler="signal.SIG_DFL")))
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    with subprocess.Popen([BIN / "torchrun", *launch, script], env=watched_env(tmp_path)) as launcher:
        try:
            wait_for_ranks(tmp_path / "runs", 2)
        finally:
            launcher.terminate()

    assert failures(tmp_path / "runs") == [("info", [])]
