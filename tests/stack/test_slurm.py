"""The SLURM examples on a real SLURM, and recovery there and under torchrun alone."""

import json
import re
import subprocess

import pytest

from rankwatch.schema.agent import AgentGaps
from rankwatch.schema.records import RankInfo
from rankwatch_agent.store.run_folder import open_run
from rig import BIN, REPO, cli, free_port, run_job, wait_until, watched_env
from stack.slurm import CPUS, NODES, Slurm

pytestmark = pytest.mark.servers

RECOVERY = REPO / "examples/recovery"
SHORT = ("--steps", "16")


@pytest.fixture
def slurm(tmp_path_factory, keep):
    return keep(Slurm(tmp_path_factory.mktemp("slurm")))


def torchrun(folder, env, *arguments):
    options = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [BIN / "torchrun", *options, *arguments, folder / "saves", *SHORT]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def final_weights(output):
    return re.findall(r"final weights (\w+)", output)


@pytest.fixture(scope="module")
def without_a_fault(tmp_path_factory):
    env = {"RANKWATCH": None, "TORCHELASTIC_RESTART_COUNT": 0}
    job = run_job(tmp_path_factory.mktemp("plain"), RECOVERY / "train.py", "saves", *SHORT, ranks=2, env=env)
    (weights,) = final_weights(job.stdout())
    return weights


def criticals(folder):
    found = open_run(folder / "runs").findings()
    return [(one.attempt, one.kind, one.step, one.ranks) for one in found if one.severity == "critical"]


def starts(output):
    return re.findall(r"starting from (?:\S*/)?(\S+)", output)


def test_under_torchrun_a_flip_costs_a_restart_and_changes_no_bit(tmp_path, without_a_fault):
    env = watched_env(tmp_path, RANKWATCH_HALT="critical")

    output = torchrun(tmp_path, env, RECOVERY / "with_fault.py", "flip")

    assert starts(output) == ["scratch", "step-10.pt"], output
    assert final_weights(output) == [without_a_fault]
    assert criticals(tmp_path) == [(0, "weight_corruption", 13, [1])]


def recover(slurm, folder, fault, **env):
    script = ("examples/slurm/recover.sbatch", RECOVERY / "with_fault.py", fault, folder / "saves", *SHORT)
    job = slurm.wait(slurm.submit(folder, "--gpus-per-node=1", *script, **env))
    return job, (folder / "output.txt").read_text()


def test_under_slurm_the_job_goes_on_without_the_node_and_the_hook_drains_it(
    slurm, tmp_path, without_a_fault
):
    job, output = recover(slurm, tmp_path, "flip", RANKWATCH_ON_FINDING=REPO / "examples/slurm/drain.py")

    assert [job[key] for key in ("JobState", "Restarts", "ExcNodeList", "NodeList")] == [
        *("COMPLETED", "1", "n2", "n[1,3]")
    ], output
    assert starts(output) == ["scratch", "step-10.pt"]
    assert final_weights(output) == [without_a_fault]
    assert criticals(tmp_path) == [(0, "weight_corruption", 13, [1])]
    assert [node for node, state in slurm.states().items() if state.startswith("drain")] == ["n2"]
    fleet = json.loads(cli("fleet", tmp_path / "runs", "--json").stdout)
    assert (fleet["exclude"], fleet["runs"][0]["state"], fleet["runs"][0]["hosts"]) == (
        ["n2"],
        "finished",
        [*NODES],
    )


def test_a_nan_from_the_data_is_tried_once_more_and_costs_no_node(slurm, tmp_path):
    job, output = recover(slurm, tmp_path, "nan", RANKWATCH_ON_FINDING=REPO / "examples/slurm/drain.py")

    assert [job[key] for key in ("JobState", "Restarts", "ExcNodeList")] == ["FAILED", "1", "(null)"], output
    assert "not restarting: non_finite at step 13 has come back" in output
    assert not any(state.startswith("drain") for state in slurm.states().values())


def test_a_healthy_job_with_typed_gpus_has_its_nodes_cpus_and_completes_after_a_requeue(slurm, tmp_path):
    script = ("examples/slurm/train.sbatch", "--steps", "600", "--layers", "1", "--batch-size", "2")
    job_id, output = slurm.submit(tmp_path, "--gpus-per-node=h100:1", *script), tmp_path / "output.txt"
    wait_until(lambda: output.exists() and "step 19:" in output.read_text(), "training")
    wait_until(lambda: len(list(tmp_path.glob("runs/*/*.state"))) == 2, "the agents")
    live = open_run(tmp_path / "runs", wait=False)
    wait_until(lambda: len({source.rank for source, _ in live.records(RankInfo)}) == 2, "the ranks")

    assert re.findall(r" CPUs=(\d+)", slurm.run("scontrol", "show", "step", f"{job_id}.0")) == [str(2 * CPUS)]
    slurm.run("scontrol", "requeue", job_id)
    job = slurm.wait(job_id)

    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), output.read_text()
    run = open_run(tmp_path / "runs")
    assert run.name == f"job-{job_id}" and criticals(tmp_path) == []
    stops = {(one.attempt, one.severity, *one.ranks) for one in run.findings() if one.kind == "rank_failure"}
    assert stops == {(0, "info")}
    assert len({source.node for source, _ in run.records(RankInfo) if source.attempt == 1}) == 2
    assert [gaps for source, gaps in run.records(AgentGaps) if source.attempt == 1] == []
