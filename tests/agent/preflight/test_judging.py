"""Preflight's verdicts on made-up times, and its place among a launcher's processes."""

import json

import msgspec
import pytest

from rankwatch_agent.errors import CommandError
from rankwatch_agent.preflight.cluster import find_placement
from rankwatch_agent.preflight.history import KEPT_REPORTS, History, read_baseline
from rankwatch_agent.preflight.local import LocalChecks
from rankwatch_agent.preflight.pairing import ALL_REDUCE, Pairing
from rankwatch_agent.preflight.results import Check, Device, report_of
from rankwatch_agent.preflight.speed import Reference, judged
from rankwatch_agent.preflight.worker import Outcome


def timed(seconds, noise=0.0, **fields):
    return Check(
        status="pass", detail="", seconds=seconds, noise_seconds=noise, **{"name": "matmul", **fields}
    )


@pytest.mark.parametrize(
    ("seconds", "own_noise", "noise", "status", "is_judged"),
    [
        (1.09, 0, 0, "pass", True),
        (1.11, 0, 0, "fail", True),
        (1.3, 0, 0.2, "pass", True),
        (1.4, 0, 0.2, "fail", True),
        (1.4, 0.5, 0, "pass", False),
    ],
)
def test_slow_is_a_tenth_more_beyond_noise(seconds, own_noise, noise, status, is_judged):
    check = judged(timed(seconds, own_noise), {"its peers": Reference(1.0, noise), "its history": None})

    assert (check.status, check.compared_with) == (status, ["its peers"] if is_judged else [])


def failures_among(count, result_of):
    plan = Pairing({node: f"n{node}" for node in range(count)}, {})
    while pairs := plan.next_round(range(count)):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
        plan.record({pair: result_of(set(pair)) for pair in pairs})
    verdicts = {node: plan.verdict(node) for node in range(count)}
    assert all(check.status != "not_checked" for check in verdicts.values())
    return {node: check for node, check in verdicts.items() if check.status == "fail"}


GOOD, SLOW = timed(1.0, name=ALL_REDUCE), timed(2.0, name=ALL_REDUCE)
WRONG = Check(name=ALL_REDUCE, status="fail", fault="wrong", detail="the sum is wrong")


@pytest.mark.parametrize("bad_result", [SLOW, WRONG])
@pytest.mark.parametrize("count", [3, 4, 5, 7, 8, 33])
def test_pairing_singles_out_any_one_bad_node(count, bad_result):
    for bad in range(count):
        assert list(failures_among(count, lambda pair, bad=bad: bad_result if bad in pair else GOOD)) == [bad]


def test_pairing_finds_two_bad_neighbours_and_clears_a_healthy_job():
    assert list(failures_among(9, lambda pair: WRONG if pair & {2, 3} else GOOD)) == [2, 3]
    assert failures_among(9, lambda pair: GOOD) == {}


def test_two_nodes_are_both_suspects():
    failures = failures_among(2, lambda pair: WRONG)

    assert list(failures) == [0, 1] and "no good partner was left" in failures[0].detail


def test_the_history_judges_a_device_by_its_own_three_runs(tmp_path):
    def reference(device_id):
        return History(tmp_path, "rack/7").reference(timed(1.0, device_id=device_id))

    for run in range(KEPT_REPORTS + 5):
        assert (reference("GPU-a") is None) == (run < 3)
        History(tmp_path, "rack/7").add(report_of([timed(1.0, device_id="GPU-a")], run))

    assert reference("GPU-b") is None
    assert (
        "2.00 times as slow as its history" in judged(timed(2.0), {"its history": reference("GPU-a")}).detail
    )
    assert len(json.loads((tmp_path / "rack%2F7.json").read_text())["reports"]) == KEPT_REPORTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_is_an_earlier_json_output(tmp_path, encoding):
    report = msgspec.to_builtins(report_of([timed(0.5)], 0))
    path = tmp_path / "good.json"
    path.write_text(json.dumps(report), encoding)
    assert read_baseline(path) == {timed(1).kind: Reference(0.5, 0.0)}

    path.write_text(json.dumps({**report, "format": 2}))
    with pytest.raises(CommandError, match="has format 2"):
        read_baseline(path)


def test_every_gpu_is_tested_and_one_that_hangs_is_left_alone():
    """A stand-in for the child processes, which would need GPUs."""
    calls = []

    class Children:
        def run(self, batch, timeout_s):
            calls.extend(batch)
            hangs = (
                (call.function, call.arguments["device"]) == ("checks.memory", "cuda:1") for call in batch
            )
            return [Outcome(fault="hung") if hung else Outcome(timed(1.0)) for hung in hangs]

    devices = [Device(f"cuda:{index}", f"GPU-{index}", "H100") for index in range(3)]
    checks = LocalChecks(Children(), devices, 1, 1).run()

    assert [(check.name, check.device, check.status) for check in checks if check.status != "pass"] == [
        ("memory", "cuda:1", "fail"),
        ("copy to host", "cuda:1", "not_checked"),
        ("copy to peer", "cuda:0", "not_checked"),
        ("copy to peer", "cuda:1", "not_checked"),
        ("all-reduce in node", "", "not_checked"),
    ]
    assert calls[-1].arguments == {"device": "cuda:2", "target": "cuda:0"}


TORCHRUN = {"RANK": 9, "WORLD_SIZE": 24, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 8, "GROUP_RANK": 1}
SRUN = {
    "SLURM_PROCID": 2,
    "SLURM_STEP_ID": 0,
    "SLURM_NODEID": 2,
    "SLURM_LOCALID": 0,
    "SLURM_STEP_NUM_NODES": 4,
}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1, True, None)),
        ({**TORCHRUN, "GROUP_WORLD_SIZE": 3, "MASTER_ADDR": "head", **SRUN}, (1, 3, False, "head")),
        ({**SRUN, "SLURM_STEP_NODELIST": "gpu[07-09],big1"}, (2, 4, True, "gpu07")),
        (
            {"SLURM_PROCID": 0, "SLURM_NNODES": 4, "SLURM_NTASKS": 4, "ENVIRONMENT": "BATCH"},
            (0, 1, True, None),
        ),
        ({"RANK": 2, "WORLD_SIZE": 3, "MASTER_ADDR": "pod-0"}, (2, 3, True, "pod-0")),
    ],
)
def test_a_process_finds_its_node(variables, expected):
    seat = find_placement({name: str(value) for name, value in variables.items()})

    assert (seat.node, seat.nodes, seat.leads_node, seat.store and seat.store.host) == expected
