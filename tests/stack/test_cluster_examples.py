"""The Kubernetes examples, as far as they can run without a cluster."""

import signal
import subprocess
import sys

import pytest
import yaml

from agent.cluster.test_gateway import FAULT, lines, summary
from rig import REPO, Job, clean_env, wait_until
from rig.peers import AgentProcess

pytestmark = pytest.mark.servers

MANIFESTS = sorted((REPO / "examples/kubernetes").glob("*.yaml"))
RBAC = REPO / "examples/kubernetes/cordon/rbac.yaml"


def test_the_manifests_keep_to_the_schema_of_kubernetes():
    command = [sys.executable, "-m", "kubernetes_validate", "--strict", "-k", "1.31", *MANIFESTS, RBAC]
    env = clean_env(PYTHONPATH=REPO / ".tools/kubernetes-validate")

    done = subprocess.run(command, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" passed for ") == 8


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

    def is_alive(container, url):
        _, flag, code = containers[container]["livenessProbe"]["exec"]["command"]
        code = code.replace("127.0.0.1:4318", url.removeprefix("http://"))
        return subprocess.run([sys.executable, flag, code], capture_output=True).returncode == 0

    gateway = start("gateway")
    sidecars = [start("rankwatch", "--name", f"pod-{pod}", RANKWATCH_GATEWAY=gateway.url) for pod in range(2)]
    rank_env = {rank: variables("trainer", RANKWATCH_AGENT=sidecars[rank // 2].url) for rank in range(3)}
    every_fourth = {"RANKWATCH_INTERVAL": 4}
    with Job(tmp_path, FAULT, "flip", "wait", ranks=3, nodes=2, env=every_fourth, rank_env=rank_env) as job:
        wait_until(lambda: lines(job), "a rank to print the gateway's finding")
        (tmp_path / "go").touch()
        job.wait()
    assert is_alive("gateway", gateway.url) and is_alive("rankwatch", sidecars[0].url)
    for sidecar in sidecars:
        sidecar.close(signal.SIGTERM)
    assert not is_alive("rankwatch", sidecars[0].url)

    assert summary(job.alarms()) == [("replica_divergence", 8, [2])]
    assert [sidecar.process.returncode for sidecar in sidecars] == [0, 0]
    assert lines(job)[0] == job.alarms()[0].line() and job.stderr.count("replica_divergence") == 1
