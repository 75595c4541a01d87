"""The SLURM and Kubernetes examples, as far as they can run without a cluster."""

import os
import signal
import subprocess
import sys

import pytest
import yaml

from agent.cluster.test_gateway import FAULT, lines, summary
from rankwatch.schema.agent import AgentGaps
from rankwatch.schema.records import RankInfo
from rankwatch_agent.store.run_folder import open_run
from rig import BIN, REPO, Job, clean_env, free_port, wait_until
from rig.peers import AgentProcess

pytestmark = pytest.mark.servers

MANIFESTS = sorted((REPO / "examples/kubernetes").glob("*.yaml"))
# Stand-ins for SLURM, with two nodes on this host.
COMMANDS = {
    "scontrol": "echo 127.0.0.1; echo 127.0.0.2",
    "srun": 'SLURM_NODEID=1 "$@" & second=$!; SLURM_NODEID=0 "$@" && wait $second',
}


def test_the_slurm_script_trains_on_two_nodes_whose_agents_find_each_other(tmp_path):
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = clean_env(
        PATH=f"{tmp_path}:{BIN}:{os.environ['PATH']}",
        RANKWATCH_DIR=tmp_path / "runs",
        RANKWATCH_STRICT=1,
        MASTER_PORT=free_port(),
        SLURM_JOB_ID=42,
        SLURM_JOB_NODELIST="node[1-2]",
        SLURM_NNODES=2,
        SLURM_GPUS_PER_NODE=1,
    )
    command = ["bash", "examples/slurm/train.sbatch", "--steps", "5"]

    done = subprocess.run(command, env=env, cwd=REPO, capture_output=True, text=True, timeout=240)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Run job-42: 2 ranks, 5 steps" in done.stdout
    run = open_run(tmp_path / "runs")
    assert len({source.node for source, _ in run.records(RankInfo)}) == len(run.stores()) == 2
    assert list(run.records(AgentGaps)) == []


def test_the_manifests_keep_to_the_schema_of_kubernetes():
    command = [sys.executable, "-m", "kubernetes_validate", "--strict", "-k", "1.31", *MANIFESTS]
    env = clean_env(PYTHONPATH=REPO / ".tools/kubernetes-validate")

    done = subprocess.run(command, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" passed for ") == 5


def test_the_manifests_containers_as_processes_name_a_rank_in_the_second_pod(tmp_path, keep):
    """With their own arguments and variables. Only the addresses are changed, and no backend is named."""
    documents = [document for path in MANIFESTS for document in yaml.safe_load_all(path.read_text())]
    pods = [document["spec"]["template"]["spec"] for document in documents if "template" in document["spec"]]
    containers = {
        one["name"]: one for pod in pods for one in pod["containers"] + pod.get("initContainers", [])
    }

    def variables(container, **addresses):
        named = {entry["name"]: entry.get("value", "given") for entry in containers[container]["env"]}
        assert addresses.keys() <= named.keys()
        return {**named, **addresses, "OTEL_EXPORTER_OTLP_ENDPOINT": None, "NODE_RANK": None}

    def start(container, *more, **addresses):
        command, flag, _, *rest = containers[container]["args"]
        assert (command, flag) == ("agent", "--http")
        return keep(AgentProcess(tmp_path, *rest, *more, env=variables(container, **addresses)))

    gateway = start("gateway")
    sidecars = [start("rankwatch", "--name", f"pod-{pod}", RANKWATCH_GATEWAY=gateway.url) for pod in range(2)]
    rank_env = {rank: variables("trainer", RANKWATCH_AGENT=sidecars[rank // 2].url) for rank in range(3)}
    every_fourth = {"RANKWATCH_INTERVAL": 4}
    with Job(tmp_path, FAULT, "flip", "wait", ranks=3, nodes=2, env=every_fourth, rank_env=rank_env) as job:
        wait_until(lambda: lines(job), "a rank to print the gateway's finding")
        (tmp_path / "go").touch()
        job.wait()
    for sidecar in sidecars:
        sidecar.close(signal.SIGTERM)

    assert summary(job.alarms()) == [("replica_divergence", 8, [2])]
    assert [sidecar.process.returncode for sidecar in sidecars] == [0, 0]
    assert lines(job)[0] == job.alarms()[0].line() and job.stderr.count("replica_divergence") == 1
