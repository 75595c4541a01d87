"""Real jobs at the default settings that save, go wrong and resume."""

import json
import os
import shutil

import pytest

from rankwatch.schema.history import Restored
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.coverage import run_coverage
from rankwatch_agent.analysis.goodput import goodput
from rankwatch_agent.analysis.saves import list_saves
from rig import cli, run_job
from rig.checkpoint_jobs import script

# Each call is a new model with a new optimizer, so one process holds many cases.
TRAININGS = """
    import torch, torch.distributed.checkpoint as dcp, warnings
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    warnings.simplefilter("ignore")

    def build(kind=torch.optim.AdamW, dropout=0.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        optimizer = kind(model.parameters(), lr=3e-3)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 40)

    def loader(first, last):
        x = torch.randn(40 * 4, 8, generator=torch.Generator().manual_seed(1))[first * 4 : last * 4]
        return DataLoader(TensorDataset(x), batch_size=4, generator=torch.Generator())

    def fit(model, optimizer, schedule, *loaders):
        for each in loaders:
            for (x,) in each:
                (model(x) - x[:, :1]).square().mean().backward()
                optimizer.step(), optimizer.zero_grad(), schedule.step()

    def save(path, *parts):
        torch.save([*(part.state_dict() for part in parts), torch.get_rng_state()], path)

    def load(path, *parts):
        for part, state in zip(parts, torch.load(path)):
            if part is not None:
                part.load_state_dict(state)
"""


def first_steps(run, rank=0):
    """By attempt and training."""
    found = {}
    for source, record in run.records(StepRecord):
        if source.rank == rank:
            found.setdefault((source.attempt, source.training), record.step)
    return found


def test_a_resume_in_another_run_keeps_the_count_and_is_told_all_that_it_lost(tmp_path):
    saving = """
    for name, options in dict(adam={}, sgd=dict(kind=torch.optim.SGD), dropout=dict(dropout=0.5)).items():
        parts = build(**options)
        torch.manual_seed(0)
        fit(*parts, loader(0, 20))
        save(f"{name}.pt", *parts)
        if name == "adam":
            state = {"model": parts[0].state_dict(), "optimizer": parts[1].state_dict()}
            dcp.save(state, checkpoint_id="dcp")
        del parts
    parts, epoch = build(), loader(0, 10)
    fit(*parts, epoch, epoch)
    save("epochs.pt", *parts)
    """
    assert run_job(tmp_path, TRAININGS + saving, env={"RANKWATCH_RUN_ID": "first"}).alarms() == []
    shutil.copy(tmp_path / "sgd.pt", tmp_path / "copy.bin")
    resuming = """
    def case(path, data=(20, 30), lose=(), after=lambda *_: None, **options):
        parts = build(**options)
        load(path, *(None if at in lose else part for at, part in enumerate(parts)))
        torch.manual_seed(0)
        after(parts[0])
        fit(*parts, loader(*data))

    case("copy.bin", kind=torch.optim.SGD)
    case("adam.pt")
    case("adam.pt", data=(0, 10), lose=(1, 2))
    case("epochs.pt", data=(0, 10))
    case("dropout.pt", dropout=0.5, after=lambda _: torch.set_rng_state(torch.load("dropout.pt")[-1]))
    case("adam.pt", data=(0, 10))
    case("adam.pt", lose=(2,))
    case("adam.pt", lose=(0,))
    case("adam.pt", after=lambda model: model[2].reset_parameters())
    case("dropout.pt", dropout=0.5)
    case("adam.pt", data=(0, 10), lose=(1,))

    model, optimizer, _ = build()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id="dcp")
    model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
    fit(model, optimizer, type("NoSchedule", (), {"step": lambda: None}), loader(20, 30))
    """
    job = run_job(tmp_path, TRAININGS + resuming, env={"RANKWATCH_RUN_ID": "second"})

    assert first_steps(job.run) == {(0, training): 0 if training == 2 else 20 for training in range(12)}
    assert {one.kind for one in job.alarms()} == {"resume"}
    assert {one.training: one.evidence["rules"] for one in job.alarms()} == {
        5: ["data_repeated"],
        6: ["schedule_restarted"],
        7: ["weights_not_restored"],
        8: ["weights_not_restored"],
        9: ["random_stream_repeated"],
        10: ["optimizer_state_lost", "data_repeated"],
        11: ["optimizer_state_lost"],
    }
    assert (
        f"weights continue from step 20 ({tmp_path}/adam.pt), but AdamW's state is new,"
        " and steps 20 to 27 repeat the batches of steps 0 to 7."
    ) in job.alarms()[-2].message


def test_a_killed_run_goes_on_from_weights_that_one_rank_loads(tmp_path):
    source = """
        from rig.training import *
        import signal

        torch.distributed.init_process_group("gloo")
        model, first = nn.Linear(4, 1), 20 * os.path.exists("step-20.pt")
        if first and RANK == 0:
            model.load_state_dict(torch.load("step-20.pt"))
        called = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(first, 41):
            if step in (20, 40) and step != first and RANK == 0:
                torch.save(model.state_dict(), f"step-{step}.pt")
            if step == 25 and not first:
                __import__("rankwatch").findings()
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + RANK))
            called(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    """
    env = {"RANKWATCH_RUN_ID": "run"}
    killed = run_job(tmp_path, source, ranks=2, env=env, check=False)
    coverage = run_coverage(killed.run)
    assert (coverage.steps, {one.name: one.most for one in coverage.checks}["checkpoint saves"]) == (25, 1)

    job = run_job(tmp_path, source, ranks=2, env=env)
    assert first_steps(job.run, 0) == first_steps(job.run, 1) == {(0, 0): 0, (1, 0): 20}
    assert [(os.path.basename(save.path), save.step) for save in list_saves(job.run)] == [
        ("step-20.pt", 20),
        ("step-40.pt", 40),
    ]
    assert goodput(job.run).repeated_steps == 5
    assert [one for one in job.alarms() if one.attempt] == []


def test_a_nan_spoils_no_earlier_save_and_a_run_that_goes_on_from_a_later_one_inherits_it(tmp_path):
    body = """
        os.makedirs("saves", exist_ok=True)
        while done < 85:
            if done % 20 == 0 and done and RANK == 0:
                torch.save(model.state_dict(), f"saves/step_{done}.pt")
            x, y = batch(done)
            train_step(called, optimizer, x, y * (torch.nan if done == 67 and RANK == 1 else 1))
            done += 1
        finish()
    """
    job = run_job(tmp_path, script(body), ranks=2, env={"RANKWATCH_RUN_ID": "first"})
    first = job.run.path
    assert [(one.kind, one.step) for one in job.alarms()] == [("non_finite", 67)]
    found = json.loads(cli("checkpoint", "latest", tmp_path / "saves", "--run", first, "--json").stdout)
    assert found["path"] == f"{tmp_path}/saves/step_60.pt"
    assert f"Last good checkpoint: {tmp_path}/saves/step_60.pt (step 60)" in cli("findings", first).stdout

    listed = json.loads(cli("checkpoint", "list", "--run", first, "--json").stdout)
    assert [(one["step"], one["standing"]) for one in listed][2:] == [(60, "good"), (80, "spoilt")]

    body = """
        state = torch.load("saves/step_80.pt")
        model.load_state_dict({name: each.nan_to_num(0.1) for name, each in state.items()})
        train(3)
        torch.save(model.state_dict(), "patched.pt")
    """
    second = run_job(tmp_path, script(body), env={"RANKWATCH_RUN_ID": "second"})
    assert [one.is_resume for one in second.records(Restored)] == [False]
    (save,) = list_saves(second.run)
    assert (save.step, save.standing.word) == (3, "spoilt")

    # The newest run did not make these saves, and the spoilt one is intact.
    body = """
        for name in ("sound", "spoilt"):
            train(20)
            if name == "spoilt":
                flip_bit(model.head.weight, 3, 4)
                train(2)
            os.makedirs(f"later/step_{done}")
            torch.save(model.state_dict(), f"later/step_{done}/model.pt")
            torch.save(optimizer.state_dict(), f"later/step_{done}/optimizer.pt")
    """
    run_job(tmp_path, script(body), env={"RANKWATCH_RUN_ID": "third", "RANKWATCH_INTERVAL": 1}).findings()
    run_job(tmp_path, script("train(2)"), env={"RANKWATCH_RUN_ID": "fourth"}).findings()
    chosen = cli("checkpoint", "latest", tmp_path / "later", "--run", tmp_path / "runs")
    assert chosen.stdout.strip() == f"{tmp_path}/later/step_20"
    assert "weight_corruption at step 40 in the run third" in " ".join(chosen.stderr.split())

    os.rename(tmp_path / "saves", tmp_path.parent / f"{tmp_path.name}-elsewhere")
    assert "step_60.pt (step 60), but it is not visible from here" in cli("findings", first).stdout
    assert (
        "is not visible from here" in cli("checkpoint", "latest", tmp_path / "saves", "--run", first).stderr
    )


@pytest.mark.parametrize("name", ["last.pt", "last.tmp"])
def test_nan_weights_that_take_the_place_of_the_only_checkpoint_get_a_line(tmp_path, name):
    body = f"""
        for step in range(8):
            x, y = batch(step)
            train_step(called, optimizer, x, y * (torch.nan if step == 7 else 1))
            metrics = dict(per_class_iou=torch.tensor([0.55, torch.nan]), best=torch.tensor(torch.inf))
            torch.save(dict(model=model.state_dict(), **metrics), "{name}")
            os.replace("{name}", "last.pt")
    """
    job = run_job(tmp_path, script(body))
    assert [(one.kind, one.step) for one in job.alarms()] == [("non_finite", 7), ("checkpoint", 8)]
    assert "took the place of the save of step 7. No good checkpoint" in job.stderr


def test_a_save_that_lacks_trained_tensors_is_reported_unless_that_is_by_design(tmp_path):
    body = """
        train()
        state = model.state_dict()
        most = {name: each for name, each in state.items() if name != "head.weight"}
        torch.save(model.stem.state_dict(), "stem.pt")
        train()
        st.save_file(most, "model-00001-of-00002.safetensors")
        train()
        torch.save(most, "body.pt"), torch.save(model.head.state_dict(), "head.pt")
        train()
        del optimizer
        st.save_file(most, "model.safetensors")
    """
    (finding,) = run_job(tmp_path, script(body)).alarms()
    assert (finding.kind, finding.step, finding.tensor) == ("checkpoint", 4, "head.weight")
    assert finding.evidence["rule"] == "missing_tensors"
