"""The agent's watcher and detectors, driven by records, for races that a small job cannot show."""

import itertools
import os
import shutil
import time

import pytest
import torch

from rankwatch.checkpoint import seal, verify
from rankwatch.schema.checkpoints import CheckpointChecked, LoadEnded, SaveBegan, SaveEnded
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.settings.load import load_settings
from rankwatch_agent.analysis.saves import last_good, list_saves
from rankwatch_agent.detect.engine import Engine
from rankwatch_agent.node.saves.location import current_stamp
from rankwatch_agent.node.watcher import WatchContext
from rankwatch_agent.node.watchers import checkpoints
from rankwatch_agent.store.run_folder import open_run
from rankwatch_agent.store.synthetic import write_run
from rig.checkpoint_samples import cut, flip, weights, write

AGENT, RANK = Source("run", 0, None, "node-a"), Source("run", 0, 0, "node-a")
numbers = itertools.count()


def began(path, step, collective=False):
    return SaveBegan(
        number=next(numbers), path=str(path), step=step, start_ns=time.time_ns(), collective=collective
    )


def ended(path, step, anchor="", **fields):
    start = began(path, step, collective=bool(anchor))
    return SaveEnded(
        began=start,
        end_ns=time.time_ns(),
        end_step=step,
        stamp=current_stamp(str(path), anchor),
        files=[anchor],
        **fields,
    )


@pytest.fixture
def watcher_with(tmp_path, monkeypatch):
    """A bad verdict is never confirmed by time passing, only by `confirm`."""
    monkeypatch.setattr(checkpoints, "_GATHER_S", 0)
    monkeypatch.setattr(checkpoints, "_CONFIRM_AFTER_THE_JOB_S", 0)
    monkeypatch.setattr(checkpoints, "_CONFIRM_S", float("inf"))
    monkeypatch.setattr(checkpoints, "_CONFIRM_WITH_UNSEEN_RANKS_S", float("inf"))

    def make(*records, **settings):
        watcher = checkpoints.Checkpoints(
            WatchContext(load_settings(**settings), AGENT, tmp_path / "runs/run")
        )
        for record in records:
            watcher.observe(RANK, record)
        return watcher

    return make


def verdicts(found):
    return [(record.step, record.verdict) for _, record in found if isinstance(record, CheckpointChecked)]


def confirm(watcher, monkeypatch):
    monkeypatch.setattr(checkpoints, "_CONFIRM_S", 0)
    return [verdict for _ in range(4) for verdict in verdicts(watcher.poll())]


def test_a_file_that_stays_damaged_is_reported_while_the_job_runs(tmp_path, watcher_with, monkeypatch):
    path = write("torch", tmp_path)
    watcher = watcher_with(ended(path, 5))
    cut(path, 500)
    assert verdicts(watcher.poll()) == []
    assert confirm(watcher, monkeypatch) == [(5, "incomplete")]


@pytest.mark.parametrize("job_ends", [False, True])
def test_a_folder_caught_in_the_middle_of_its_deletion_is_no_fault(
    tmp_path, watcher_with, monkeypatch, job_ends
):
    folder = write("dcp", tmp_path)
    watcher = watcher_with(ended(folder, 5, "__0_0.distcp"))
    (folder / ".metadata").unlink()
    assert verdicts(watcher.poll()) == []
    shutil.rmtree(folder)
    assert (verdicts(watcher.finish()) if job_ends else confirm(watcher, monkeypatch)) == [(5, "unchecked")]


def test_a_file_caught_while_the_next_save_writes_over_it_is_no_fault(tmp_path, watcher_with, monkeypatch):
    path = write("torch", tmp_path)
    watcher = watcher_with(ended(path, 5))
    cut(path, 500)
    assert verdicts(watcher.poll()) == []
    watcher.observe(RANK, began(path, 6))
    assert confirm(watcher, monkeypatch) == [(5, "unchecked")]


@pytest.mark.parametrize("job_ends", [False, True])
def test_a_folder_that_another_node_has_yet_to_finish_is_waited_for(
    tmp_path, watcher_with, monkeypatch, job_ends
):
    folder = write("dcp", tmp_path)
    (folder / ".metadata").rename(tmp_path / "later")
    watcher = watcher_with(ended(folder, 5, "__0_0.distcp"))
    assert verdicts(watcher.poll()) == []
    (tmp_path / "later").rename(folder / ".metadata")
    assert (verdicts(watcher.finish()) if job_ends else confirm(watcher, monkeypatch)) == [(5, "valid")]


@pytest.mark.parametrize(("shared", "verdict"), [(True, "incomplete"), (False, "unverified")])
def test_other_nodes_shards_are_missed_only_on_shared_storage(tmp_path, watcher_with, shared, verdict):
    folder = tmp_path / "global_step5"
    folder.mkdir()
    torch.save({"module": weights()}, folder / "mp_rank_00_model_states.pt")
    own = "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    torch.save({"optimizer_state_dict": {"partition_count": [2], "exp_avg": torch.ones(2)}}, folder / own)
    rank = RankInfo(instance_id="0", host="a", pid=1, process_start_ns=0, world_size=2, local_world_size=1)
    assert verdicts(watcher_with(rank, ended(folder, 5, own, shared_storage=shared)).finish()) == [
        (5, verdict)
    ]


@pytest.mark.parametrize(
    ("depth", "verdict"), [("full", "corrupt"), ("Quick", "unverified"), ("off", "unchecked")]
)
def test_the_setting_says_how_much_is_read(tmp_path, watcher_with, depth, verdict):
    path = write("torch", tmp_path)
    flip(weights()["fc.weight"], path)
    assert verdicts(watcher_with(ended(path, 5), checkpoint_verify=depth).finish()) == [(5, verdict)]


def test_a_save_too_large_for_the_time_after_the_job_gets_its_headers_checked(
    tmp_path, watcher_with, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_FINISH_S", -1)
    assert verdicts(watcher_with(ended(write("torch", tmp_path), 5)).finish()) == [(5, "unverified")]


def test_a_save_that_there_is_no_time_to_seal_is_not_left_with_the_seal_of_the_one_before(
    tmp_path, watcher_with, monkeypatch
):
    path = write("torch", tmp_path)
    assert seal(path).ok
    torch.save({"fc.weight": torch.ones(3)}, path)
    monkeypatch.setattr(checkpoints, "_FINISH_S", -1)
    assert verdicts(watcher_with(ended(path, 5), checkpoint_seal=True).finish()) == [(5, "unverified")]
    assert verify(path).verdict == "valid"


def test_a_backlog_is_bounded_and_the_newest_are_read(tmp_path, watcher_with, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_WAITING", 2)
    watcher = watcher_with(*(ended(write("torch", tmp_path / str(step)), step) for step in range(4)))
    assert sorted(verdicts(watcher.finish())) == [
        (0, "unchecked"),
        (1, "unchecked"),
        (2, "valid"),
        (3, "valid"),
    ]


def test_non_finite_weights_in_every_save_are_one_finding(tmp_path, watcher_with):
    state = {"fc.weight": torch.full((4,), torch.nan)}
    watcher = watcher_with(
        *(ended(write("safetensors", tmp_path / str(step), state), step) for step in (5, 6, 7))
    )
    engine = Engine(load_settings())
    for source, record in watcher.finish():
        engine.observe(source, record, 0)
    assert [(one.severity, one.step, one.tensor) for one in engine.finish(0)] == [
        ("critical", 5, "fc.weight")
    ]


@pytest.mark.parametrize(("shared", "findings"), [(True, 1), (False, 0)])
def test_one_path_on_two_nodes_is_one_file_only_on_shared_storage(tmp_path, shared, findings):
    engine = Engine(load_settings())
    for rank, node in enumerate("ab"):
        engine.observe(
            Source("run", 0, rank, node), ended(tmp_path / "model.pt", 5, shared_storage=shared), 0
        )
    assert len(engine.finish(0)) == findings


def attempt_with_saves(tmp_path, attempt, steps, finding=None, resumes_from=None):
    source, records = Source("run", attempt, 0, "node-a"), []
    if resumes_from:
        path, now_ns = str(tmp_path / resumes_from / "model.pt"), time.time_ns()
        records.append(
            LoadEnded(
                number=0, path=path, step=0, start_ns=now_ns, end_ns=now_ns, stamp=current_stamp(path, "")
            )
        )
    for step in steps:
        save = ended(write("torch", tmp_path / f"{attempt}-{step}"), step)
        checked = CheckpointChecked(
            "save", save.began.path, step, [0], save.began.start_ns, time.time_ns(), "valid"
        )
        records += [
            save,
            checked,
            StepRecord(step=step, start_ns=time.time_ns(), end_ns=time.time_ns(), checked=True),
        ]
    findings = (
        [Finding(kind=finding, severity="critical", message="", step=25, attempt=attempt)] if finding else []
    )
    return open_run(
        write_run(tmp_path / "run", [(source, one) for one in records], findings, attempt=attempt)
    )


@pytest.mark.parametrize(("kind", "step"), [("weight_corruption", 20), ("hang", 30), ("rank_failure", 30)])
def test_only_a_fault_that_can_reach_the_weights_spoils_later_saves(tmp_path, kind, step):
    assert last_good(list_saves(attempt_with_saves(tmp_path, 0, [10, 20, 30], kind))).step == step


@pytest.mark.parametrize(("resumes_from", "chosen"), [("0-20", (1, 40)), ("0-30", (0, 20))])
def test_an_attempt_that_resumed_from_a_spoiled_save_is_spoiled_too(tmp_path, resumes_from, chosen):
    attempt_with_saves(tmp_path, 0, [10, 20, 30], "weight_corruption")
    save = last_good(list_saves(attempt_with_saves(tmp_path, 1, [40], resumes_from=resumes_from)))
    assert (save.attempt, save.step) == chosen


def test_a_save_that_was_damaged_or_deleted_since_is_not_offered(tmp_path):
    run = attempt_with_saves(tmp_path, 0, [10, 20, 30])
    os.remove(tmp_path / "0-30/model.pt")
    cut(tmp_path / "0-20/model.pt", 100)
    assert last_good(list_saves(run)).step == 10
