"""Which pauses are a hang, and who is named, on made-up ranks."""

import json
import sys
from types import SimpleNamespace

import pytest

from rankwatch.frameworks.torch.flight_recorder import FlightRecorder, places_in
from rankwatch.liveness.page import Header
from rankwatch.safety import guard
from rankwatch.schema.hardware import DeviceError, GpuHealth
from rankwatch.schema.liveness import Collective, DevicePlace, Frame, RankEnd, RankPause, RankResumed
from rankwatch.schema.records import RankExit
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.node.ranks.pauses import hang_limit_s
from rig.simulated_job import SimulatedJob

TORCH = "/venv/lib/python3.11/site-packages/torch"


def pause(idle_s, line=10, phase="", under=None, at=(), step=7, **fields):
    stack = [*([Frame(under[0], 1, under[1])] if under else []), Frame("train.py", line, "main")]
    return RankPause(
        time_ns=0,
        step=step,
        phase=phase,
        idle_s=idle_s,
        limit_s=60,
        stack=stack,
        collectives=list(at),
        **fields,
    )


def pending(number=9, name="all_reduce", group="0", sizes="[[4]]"):
    return Collective(group, number, name, sizes, finished=False)


def waits(idle_s, **fields):
    return pause(idle_s, line=20, phase="backward", **{"at": [pending()], **fields})


def verdicts(job, pauses, after_s=5):
    job.tell(pauses)
    return [(found.kind, found.severity, found.ranks) for found in job.wait(after_s)]


@pytest.mark.parametrize(
    ("setting", "slowest_s", "timeout_s", "limit_s"),
    [
        ("auto", 0, None, 60),
        ("auto", 40, 1800, 200),
        ("auto", None, 1800, 300),
        ("auto", 100, 600, 300),
        ("auto", 300, 600, 450),
        ("auto", 0, 20, 10),
        (7, 100, 10, 7),
        (7, None, 10, 35),
        (100, None, 600, 300),
        (400, None, 600, 400),
    ],
)
def test_the_limit_follows_recent_pauses_and_the_collective_timeout(setting, slowest_s, timeout_s, limit_s):
    header = Header(0, 1, 0, 0, "", b"", setting, timeout_s, interactive=False)

    assert hang_limit_s(header, slowest_s) == limit_s


def test_one_of_16384_ranks_is_named_once_and_again_after_the_job_has_recovered():
    job = SimulatedJob(16_384)

    def stall(idle_s, stuck, step=7):
        return {
            **dict.fromkeys(range(16_384), waits(idle_s, step=step)),
            stuck: pause(idle_s, phase="data", step=step),
        }

    assert verdicts(job, stall(59, 9001)) == []
    assert verdicts(job, stall(61, 9001)) == verdicts(job, stall(70, 9001)) == [("hang", "critical", [9001])]
    assert len(job.engine.findings[0].message) < 600
    job.tell({0: StepRecord(step=7, start_ns=0, end_ns=1)})
    assert verdicts(job, stall(61, 5, step=8))[1:] == [("hang", "critical", [5])]


@pytest.mark.parametrize(
    ("busy", "words"),
    [
        ({"under": (f"{TORCH}/_dynamo/convert_frame.py", "_compile"), "phase": "forward"}, "compiling"),
        ({"under": (f"{TORCH}/serialization.py", "_save")}, "saving"),
        ({"under": ("io.py", "upload_weights")}, "saving"),
        ({"phase": "load"}, "loading"),
        ({"state": "moving"}, "busy outside training"),
    ],
)
def test_visible_work_is_excused_until_the_collective_is_about_to_time_out(busy, words):
    job = SimulatedJob()

    def after(idle_s):
        peer = waits(idle_s, collective_timeout_s=600)
        return verdicts(job, {0: pause(idle_s, **busy), 1: peer, 2: peer})

    assert after(470) == []
    assert after(490) == [("hang", "warning", [0])]
    assert f"has been {words} for 490 s" in job.engine.findings[0].message


def test_a_pause_of_all_ranks_between_steps_gets_ten_times_the_limit():
    job = SimulatedJob()

    assert verdicts(job, dict.fromkeys(range(3), pause(590))) == []
    assert verdicts(job, dict.fromkeys(range(3), pause(610))) == [("hang", "warning", [0, 1, 2])]


@pytest.mark.parametrize(
    "pauses",
    [
        {0: pause(0.1, phase="evaluation", state="moving"), 1: waits(5000), 2: waits(5000)},
        {
            0: pause(5000, under=("/usr/lib/python3.11/bdb.py", "dispatch_line")),
            1: waits(5000),
            2: waits(5000),
        },
        dict.fromkeys(range(3), pause(5000, state="stopped")),
    ],
    ids=["evaluation", "debugger", "suspended job"],
)
def test_some_pauses_are_never_a_hang(pauses):
    assert verdicts(SimulatedJob(), pauses) == []


@pytest.mark.parametrize("odd", [pending(number=8), pending(name="broadcast"), pending(sizes="[[5]]")])
def test_the_rank_in_another_collective_is_named_though_the_stacks_are_alike(odd):
    pauses = {0: waits(61), 1: waits(61), 2: waits(61, at=[odd])}

    assert verdicts(SimulatedJob(), pauses) == [("hang", "critical", [2])]


def test_two_ranks_that_disagree_are_both_named():
    pauses = {0: waits(61), 1: pause(61, at=[pending(name="barrier")])}

    assert verdicts(SimulatedJob(2), pauses) == [("hang", "critical", [0, 1])]


def test_each_rank_in_its_own_collective_gets_its_own_line():
    job = SimulatedJob(2)
    job.tell({0: waits(61), 1: pause(61, line=33, at=[pending(name="barrier")])})
    (finding,) = job.wait(5)

    assert finding.message.startswith(
        "rank 0 (n0), step 7, backward phase, has waited for 61 s on all_reduce number 9 "
        "at train.py:20 in main. Rank 1 (n1) waits in step 7 on barrier number 9 at train.py:33 in main."
    )


def test_the_rank_at_the_end_of_a_chain_of_waits_is_named():
    """Rank 3 waits for rank 2 in their tensor group, and the others wait for both in the data groups."""
    pauses = {
        0: waits(61, at=[pending(group="dp0")]),
        1: waits(61, at=[pending(group="dp1")]),
        2: pause(61, phase="forward"),
        3: pause(61, line=11, phase="forward", at=[pending(group="tp1")]),
    }

    assert verdicts(SimulatedJob(4), pauses) == [("hang", "critical", [2])]


def test_ranks_that_all_joined_one_collective_point_at_the_network():
    job = SimulatedJob()

    assert verdicts(job, dict.fromkeys(range(3), waits(61))) == [("hang", "warning", [0, 1, 2])]
    assert "check the network" in job.engine.findings[0].message


def test_a_node_that_falls_silent_is_named():
    job = SimulatedJob()

    assert verdicts(job, {0: waits(61), 2: waits(61)}, after_s=61) == []
    assert verdicts(job, {0: waits(75), 2: waits(75)}, after_s=14) == [("hang", "warning", [1])]


def test_with_one_rank_watched_the_others_are_the_suspects():
    assert verdicts(SimulatedJob(watched=[0]), {0: waits(75)}) == [("hang", "warning", [1, 2])]


def test_a_rank_that_has_resumed_is_not_named_for_its_old_pause():
    job = SimulatedJob(2)
    job.tell({0: pause(61, phase="data")})
    job.tell({0: RankResumed()})

    assert verdicts(job, {1: waits(61)}) == []


def test_a_hang_that_has_ended_is_not_reported_again_while_one_ranks_news_is_late():
    job = SimulatedJob(2)
    assert verdicts(job, {0: waits(700), 1: pause(700, phase="forward")}) == [("hang", "critical", [1])]
    assert verdicts(job, {0: StepRecord(step=7, start_ns=0, end_ns=1)}) == [("hang", "critical", [1])]


def test_a_rank_that_left_is_named_and_a_dead_one_makes_the_hang_its_symptom():
    left, dead = SimulatedJob(), SimulatedJob()
    left.tell({1: RankExit(time_ns=1, steps=7)})
    dead.tell({1: RankEnd(cause="signal", detail="SIGKILL", time_ns=1, step=7, last_progress_ns=0)})
    dead.wait(1), dead.wait(5)

    assert verdicts(left, {0: waits(61), 2: waits(61)}) == [("hang", "critical", [1])]
    assert verdicts(dead, {0: waits(61), 2: waits(61)}) == [("rank_failure", "critical", [1])]
    assert [symptom["kind"] for symptom in dead.engine.findings[0].evidence["symptoms"]] == ["hang"]


def test_a_ranks_place_is_its_oldest_unfinished_collective():
    """A GPU's host runs ahead, so later collectives are queued behind the one that is stuck."""
    entries = [
        {
            "process_group": [group, ""],
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": number,
            "state": state,
        }
        for group, name, number, state in [
            ("0", "broadcast", 1, "completed"),
            ("1", "all_gather", 1, "completed"),
            ("0", "all_reduce", 2, "started"),
            ("0", "barrier", 3, "scheduled"),
        ]
    ]
    places = places_in(json.dumps({"entries": entries}).encode())

    assert [(each.group, each.name, each.finished) for each in places] == [
        ("0", "all_reduce", False),
        ("1", "all_gather", True),
    ]


@pytest.mark.parametrize(
    ("last_state", "place"), [("completed", ("coalesced", 2, True)), ("scheduled", ("recv 1<-0", 2, False))]
)
def test_a_batch_of_sends_is_finished_when_its_closing_entry_is(last_state, place):
    """NCCL never updates the entries of a batch's members, so their rank would always seem to wait."""
    entries = [
        {
            "process_group": ["0", ""],
            "profiling_name": f"nccl:{name}",
            "p2p_seq_id": number,
            "is_p2p": True,
            "state": state,
        }
        for name, number, state in [
            ("send 1->0", 1, "scheduled"),
            ("coalesced", 1, "completed"),
            ("recv 1<-0", 2, "scheduled"),
            ("coalesced", 2, last_state),
        ]
    ]
    (found,) = places_in(json.dumps({"entries": entries}).encode())

    assert (found.name, found.number, found.finished) == place


def test_a_dump_that_cannot_be_read_costs_only_the_collectives(monkeypatch):
    c10d = SimpleNamespace(_dump_nccl_trace_json=lambda *_: b'{"entries": 7}')
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", c10d)
    monkeypatch.setattr(guard, "strict", False)
    monkeypatch.setattr(guard, "disabled", {})

    assert FlightRecorder().places() == []
    assert list(guard.disabled) == ["reading the flight recorder"]


AT_THE_REDUCTION, IN_FORWARD = DevicePlace(7, 4, "backward", True), DevicePlace(7, 1, "forward", True)
LAUNCHING = {"under": (f"{TORCH}/_inductor/runtime/static_triton_launcher.py", "run"), "state": "silent"}


def test_the_stuck_gpu_is_named_and_not_the_host_that_stands_a_line_later():
    job = SimulatedJob(4)
    pauses = dict.fromkeys(range(2), waits(61, device=AT_THE_REDUCTION))
    pauses[2] = waits(61, device=IN_FORWARD)
    pauses[3] = pause(61, line=21, at=[pending()], device=AT_THE_REDUCTION)

    assert verdicts(job, pauses) == [("hang", "critical", [2])]
    assert "has a GPU that is behind all others (it is in step 7, forward phase)" in job.wait(1)[0].message


def test_ranks_whose_collectives_agree_are_no_mismatch_whatever_their_stacks():
    pauses = {0: waits(61), 1: waits(61), 2: pause(61, line=21, at=[pending()])}

    assert verdicts(SimulatedJob(), pauses) == [("hang", "warning", [0, 1, 2])]


def test_another_collective_outweighs_a_gpu_that_is_behind():
    odd = waits(61, at=[pending(name="barrier")], device=AT_THE_REDUCTION)
    pauses = {0: waits(61, device=IN_FORWARD), 1: waits(61, device=IN_FORWARD), 2: odd}

    assert verdicts(SimulatedJob(), pauses) == [("hang", "critical", [2])]


@pytest.mark.parametrize(
    ("device", "verdict"), [(IN_FORWARD, ("critical", [1])), (AT_THE_REDUCTION, ("warning", [0, 1, 2]))]
)
def test_a_rank_that_waits_in_inductors_launcher_is_no_suspect(device, verdict):
    launching = pause(61, phase="forward", **LAUNCHING)
    pauses = {0: waits(61, device=AT_THE_REDUCTION), 1: waits(61, device=device), 2: launching}

    assert verdicts(SimulatedJob(), pauses) == [("hang", *verdict)]


@pytest.mark.parametrize("aborts", [False, True])
def test_a_device_error_is_reported_once_whether_or_not_the_rank_ends(aborts):
    job = SimulatedJob()
    job.tell({1: DeviceError(detail="CUDA error: uncorrectable ECC error", time_ns=1, step=7)})
    job.wait(1)
    if aborts:
        job.tell({1: RankEnd(cause="signal", detail="SIGABRT", step=7, time_ns=2, last_progress_ns=1)})
    for _ in range(4):
        job.wait(10)

    (finding,) = job.finish()
    assert (finding.kind, finding.severity, finding.ranks) == ("rank_failure", "critical", [1])
    assert "uncorrectable ECC error" in finding.message


@pytest.mark.parametrize(
    ("xid", "at_step", "kinds"),
    [(79, 6, ["hardware"]), (79, 100, ["hardware", "hang"]), (13, 6, ["hardware", "hang"])],
)
def test_a_gpu_that_has_just_failed_explains_the_hang(xid, at_step, kinds):
    job = SimulatedJob()
    job.tell(dict.fromkeys(range(3), StepRecord(step=at_step, start_ns=0, end_ns=1)))
    job.tell({1: GpuHealth(uuid="GPU-1", index=1, model="H100", xids=[xid])})
    job.wait(10)
    verdicts(job, dict.fromkeys(range(3), waits(61)))

    found = job.finish()
    assert [finding.kind for finding in found] == kinds
    assert [each["kind"] for each in found[0].evidence.get("symptoms", [])] == ["hang"] * (len(kinds) == 1)
