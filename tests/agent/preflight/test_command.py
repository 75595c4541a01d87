"""`rankwatch preflight` on this machine's CPU, with faults put into torch."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from rig import cli
from rig.jobs import BIN, clean_env, free_port
from rig.mock_agent import MockAgent

FAULTY_NODE = Path(__file__).with_name("faulty_node")
BRIEF = ("--seconds", "0.1")


def faulty(fault, **variables):
    return clean_env(FAULT=fault, PYTHONPATH=FAULTY_NODE, **variables)


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def test_a_healthy_node_passes_under_torchrun_and_enters_the_history(tmp_path):
    """One of the two processes tests the node. A backend that is down costs a line and not the verdict."""
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command = [BIN / "torchrun", *launch, "--no-python", BIN / "rankwatch", "preflight", *BRIEF, "--json"]
    with MockAgent(503) as backend:
        env = clean_env(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{backend.address}")
        ran = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    assert ran.returncode == 0, ran.stderr
    assert "did not take the results (HTTP 503" in ran.stderr
    report = json.loads(ran.stdout)
    assert (report["verdict"], report["exclude"]) == ("pass", [])
    assert {name: check["status"] for name, check in by_name(report).items()} == {
        "matmul float32": "pass",
        "matmul bfloat16": "pass",
        "matmul float16": "pass",
        "memory": "pass",
        "copy to host": "pass",
        "all-reduce in node": "pass",
    }
    history = tmp_path / "rankwatch-runs" / ".preflight" / f"{socket.gethostname()}.json"
    assert json.loads(history.read_text()) == {"format": 1, "reports": [report]}


def test_wrong_bits_fail_each_check_and_go_out_over_otlp(tmp_path):
    with MockAgent() as backend:
        in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "K8S_NODE_NAME": "node-7"}
        env = faulty("wrong", OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{backend.address}", **in_a_pod)
        ran = cli("preflight", *BRIEF, "--json", "--exclude-file", "bad.txt", env=env, cwd=tmp_path)

    host, report = "node-7", json.loads(ran.stdout)
    checks = by_name(report)
    assert (ran.returncode, report["verdict"]) == (1, "fail")
    assert checks.pop("matmul float32")["status"] == "pass"
    assert {check["fault"] for check in checks.values()} == {"wrong"}
    assert checks["matmul bfloat16"]["detail"].startswith("element [3, 5] is ")
    assert "of the same inputs differs from the first" in checks["matmul float16"]["detail"]
    assert checks["memory"]["detail"].startswith("byte 77 is 0x04 and should be 0x00")
    assert (tmp_path / "bad.txt").read_text() == f"{host}\n"
    assert f"rankwatch: critical canary: {host} cpu, preflight's matmul bfloat16" in ran.stderr

    (failed,) = [metric for metric in backend.metrics() if metric.name == "rankwatch.preflight.failed"]
    assert sorted(point.as_double for point in failed.gauge.data_points) == [0, 1, 1, 1, 1, 1]
    events = [log.event_name for log in backend.logs()]
    assert (events.count("rankwatch.preflight.check"), events.count("rankwatch.finding")) == (6, 1)


def test_a_child_that_hangs_fails_its_check_and_leaves_the_rest_unchecked(tmp_path):
    ran = cli("preflight", *BRIEF, "--timeout", "4", env=faulty("hang", COLUMNS=200), cwd=tmp_path)

    assert ran.returncode == 1
    rows = [" ".join(line.split()) for line in ran.stdout.splitlines()]
    assert f"{socket.gethostname()} cpu matmul float32 fail did not finish in 4 s" in rows
    assert rows[-2:] == ["0 passed, 1 failed, 5 not checked.", f"preflight failed: {socket.gethostname()}"]


def test_one_slow_node_among_four_is_named_and_all_exit_with_its_failure(tmp_path):
    """Four processes with the variables that srun sets."""
    shared = {
        "SLURM_STEP_ID": 0,
        "SLURM_LOCALID": 0,
        "SLURM_STEP_NUM_TASKS": 4,
        "SLURM_STEP_NUM_NODES": 4,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    nodes = [
        subprocess.Popen(
            [BIN / "rankwatch", "preflight", *BRIEF, "--json", "--exclude-file", "bad.txt"],
            env=faulty(fault, SLURM_PROCID=node, SLURM_NODEID=node, SLURMD_NODENAME=f"gpu{node}", **shared),
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        for node, fault in enumerate(["none", "none", "slow", "none"])
    ]
    try:
        printed = [node.communicate(timeout=280)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()

    assert [node.returncode for node in nodes] == [1] * 4 and printed[1:] == [b""] * 3
    checks = json.loads(printed[0])["checks"]
    # The nodes share this machine's cores and memory, so their other times say nothing about them.
    failed = [check for check in checks if check["status"] != "pass" and check["name"] == "matmul float32"]
    assert [(check["node"], check["fault"]) for check in failed] == [("gpu2", "slow")]
    assert "times as slow as its peers" in failed[0]["detail"]
    assert {check["fault"] for check in checks} == {None, "slow"}
    assert sum(check["name"] == "all-reduce between nodes" for check in checks) == 4
    assert "gpu2" in (tmp_path / "bad.txt").read_text().split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--seconds", "nan"], "--seconds: expected a number"),
        (["--timeout", "1"], "--timeout: expected a number above --seconds"),
        (["--baseline", __file__], "is not the output of `rankwatch preflight --json`"),
        (["--exclude-file", "missing/bad.txt"], "missing/bad.txt: No such file"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_test(tmp_path, arguments, cause):
    ran = cli("preflight", *arguments, cwd=tmp_path)

    assert ran.returncode == 2
    (line,) = ran.stderr.splitlines()
    assert cause in line


def test_without_torch_the_message_names_the_extra(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    ran = cli("preflight", env=clean_env(PYTHONPATH=tmp_path), cwd=tmp_path)

    assert ran.returncode == 2 and "install rankwatch[torch]" in ran.stderr


def test_gpus_on_which_cuda_cannot_start_fail_and_do_not_pass_as_a_cpu(tmp_path):
    ran = cli("preflight", *BRIEF, "--json", env=faulty("driver", CUDA_VISIBLE_DEVICES=""), cwd=tmp_path)

    (check,) = json.loads(ran.stdout)["checks"]
    assert (ran.returncode, check["name"], check["fault"]) == (1, "devices", "error")
    assert "CUDA" in check["detail"]
