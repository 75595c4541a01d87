"""Real jobs that save and load, with the agent verifying behind them."""

import os

import pytest
from safetensors.torch import load_file

from rankwatch.checkpoint import latest, verify
from rankwatch.schema.records import Reading, Span
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.saves import last_good, list_saves
from rig import cli, run_job
from rig.checkpoint_jobs import checks, script
from rig.checkpoint_samples import flip


def test_healthy_saves_and_loads_become_spans_and_metrics_and_stay_quiet(tmp_path):
    job = run_job(
        tmp_path,
        script("""
        import pickle
        train(2)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
        with open("whole.pt", "wb") as file:
            torch.save(model, file, _use_new_zipfile_serialization=False)
        st.save_file(model.state_dict(), "model.safetensors")
        torch.save({"batch": torch.full((3,), torch.nan), 1: torch.ones(1), "1": torch.zeros(1)}, "debug.pt")
        torch.save({"epoch": 1}, "notes.pt")
        torch.save(model.state_dict(), os.devnull)
        train()
        model.load_state_dict(torch.load("state.pt")["model"])
        edited = st.load_file("model.safetensors")
        edited["head.bias"].zero_()
        model.load_state_dict(edited)
        torch.load("debug.pt")
        try:
            torch.load("absent.pt")
        except FileNotFoundError:
            pass
        train()
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        """),
    )
    assert job.alarms() == []
    compared = {key: (one.verdict, one.compared_tensors) for key, one in checks(job).items()}
    assert compared == {
        ("save", "state.pt"): ("valid", 48),
        ("save", "whole.pt"): ("valid", 12),
        ("save", "model.safetensors"): ("valid", 12),
        ("save", "debug.pt"): ("valid", 1),
        ("save", "notes.pt"): ("valid", 0),
        ("load", "state.pt"): ("valid", 48 + 12),
        ("load", "model.safetensors"): ("valid", 12 + 11),
        ("load", "debug.pt"): ("valid", 1),
        ("load", "absent.pt"): ("unchecked", 0),
    }
    spans = [(span.name, span.step) for _, span in job.run.records(Span)]
    assert [
        spans.count(key) for key in [("checkpoint.save", 2), ("checkpoint.load", 3), ("checkpoint.verify", 2)]
    ] == [5, 4, 5]
    assert [record.step for record in job.records(StepRecord) if "save" in record.seconds] == [2]
    readings = [reading for _, reading in job.run.records(Reading)]
    sizes = {reading.value for reading in readings if reading.metric == "rankwatch.checkpoint.size"}
    assert (tmp_path / "state.pt").stat().st_size in sizes
    assert {"rankwatch.checkpoint.duration", "rankwatch.checkpoint.last_good_age"} <= {
        one.metric for one in readings
    }
    assert last_good(list_saves(job.run)).location == str(tmp_path / "state.pt")
    assert not list(tmp_path.glob("*rankwatch-*.json"))


def test_renaming_rotating_and_saving_over_the_last_are_no_fault(tmp_path):
    job = run_job(
        tmp_path,
        script("""
        for step in range(1, 7):
            train()
            st.save_file(model.state_dict(), "last.safetensors")
            torch.save(model.state_dict(), "next.tmp")
            os.replace("next.tmp", f"step_{step}.pt")
            os.makedirs("folder.tmp")
            torch.save(model.state_dict(), "folder.tmp/model.pt")
            os.rename("folder.tmp", f"folder_{step}")
            if step > 2:
                os.remove(f"step_{step - 2}.pt")
                shutil.rmtree(f"folder_{step - 2}")
        """),
    )
    assert job.findings() == []
    kept = {
        os.path.relpath(save.location, tmp_path): (save.step, save.verdict)
        for save in list_saves(job.run)
        if save.location
    }
    assert kept == {
        **{
            name: (step, "valid")
            for step in (5, 6)
            for name in (f"step_{step}.pt", f"folder_{step}/model.pt")
        },
        "last.safetensors": (6, "valid"),
    }


@pytest.mark.parametrize("has_earlier", [True, False])
def test_a_save_that_runs_out_of_room_is_reported_and_its_exception_is_the_job_s_own(tmp_path, has_earlier):
    source = script(f"""
        import resource
        train()
        if {has_earlier}:
            torch.save(model.state_dict(), "first.pt")
        train()
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
        try:
            torch.save(model.state_dict(), "second.pt")
        except RuntimeError as error:
            print(json.dumps([str(error), repr(error.__context__)]))
        """)
    # The limit must not reach the agent, which the rank starts.
    source = source.replace("resource.setrlimit", "__import__('rankwatch').findings(); resource.setrlimit")
    job = run_job(tmp_path / "on", source)
    assert job.result() == run_job(tmp_path / "off", source, env={"RANKWATCH": None}).result()

    (finding,) = job.findings()
    assert (finding.kind, finding.step, finding.severity) == (
        "checkpoint",
        2,
        "warning" if has_earlier else "critical",
    )
    assert "second.pt is incomplete: the save raised RuntimeError" in finding.message
    assert "truncated" in finding.evidence["problems"][1]
    assert finding.message.endswith("first.pt." if has_earlier else "No good checkpoint of this run remains.")
    assert [bool(span.error) for span in job.records(Span) if span.name == "checkpoint.save"][-1]


def test_a_background_save_that_training_runs_through_is_torn(tmp_path):
    """Its CRCs are right, so nothing but the fingerprints from before the write can show it."""
    job = run_job(
        tmp_path,
        script("""
        paused, stepped = threading.Event(), threading.Event()

        class Gated(torch._C.PyTorchFileWriter):
            def write_record(self, name, *rest):
                if name == "data/11":
                    paused.set()
                    stepped.wait()
                super().write_record(name, *rest)

        torch._C.PyTorchFileWriter = Gated
        train(2)
        writer = threading.Thread(target=torch.save, args=(model.state_dict(), "torn.pt"))
        writer.start()
        paused.wait()
        train()
        stepped.set()
        writer.join()
        """),
    )
    assert verify(tmp_path / "torn.pt").verdict == "valid"
    (finding,) = job.findings()
    assert (finding.kind, finding.severity, finding.step, finding.tensor) == (
        "checkpoint",
        "critical",
        2,
        "head.bias",
    )
    assert "torn.pt is torn" in finding.message
    assert latest(tmp_path).path == str(tmp_path / "torn.pt")
    assert cli("checkpoint", "latest", tmp_path, "--run", job.runs).returncode == 1


def test_a_bit_that_flips_on_the_way_to_the_disk_is_located(tmp_path):
    job = run_job(
        tmp_path,
        script("""
        flatten = st._flatten_as_ptr

        def faulty(tensors, *rest):
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            flip_bit(tensors["stem.weight"], 77, 4)
            return flatten(tensors, *rest)

        st._flatten_as_ptr = faulty
        train()
        st.save_file(model.state_dict(), "model.safetensors")
        """),
        env={"RANKWATCH_CHECKPOINT_SEAL": 1},
    )
    (finding,) = job.findings()
    assert "stem.weight[77], bit 4: differs from what was in memory" in finding.message
    assert verify(tmp_path / "model.safetensors").verdict == "unverified"


def test_damage_between_two_runs_shows_when_a_file_without_checksums_is_loaded(tmp_path):
    saving = script("train(); st.save_file(model.state_dict(), 'a.tmp'); os.rename('a.tmp', 'a.safetensors')")
    assert run_job(tmp_path, saving).findings() == []
    path = tmp_path / "a.safetensors"
    flip(load_file(path)["blocks.0.fc.weight"].clone(), path, element=9)

    (finding,) = run_job(
        tmp_path, script("model.load_state_dict(st.load_file('a.safetensors')); train()")
    ).findings()
    assert (finding.severity, finding.tensor, finding.evidence["element"]) == (
        "critical",
        "blocks.0.fc.weight",
        9,
    )
    assert "differs from what was saved" in finding.message


def test_bad_restores_are_reported(tmp_path):
    job = run_job(
        tmp_path,
        script("""
        from rig.checkpoint_samples import flip
        train()
        for name in ("damaged.pt", "misread.pt", "miscopied.pt"):
            torch.save(model.state_dict(), "new")
            shutil.copy("new", name)
        flip(model.stem.weight.data, __import__("pathlib").Path("damaged.pt"))
        torch.load("damaged.pt")

        def misread(storage, _):
            if storage.nbytes() == 4:
                storage[0] ^= 1
            return storage

        torch.load("misread.pt", map_location=misread)

        state, copy = torch.load("miscopied.pt"), torch.Tensor.copy_
        def faulty(target, source):
            copy(target, source)
            if target is model.head.weight:
                flip_bit(target, 5, 2)
        torch.Tensor.copy_ = faulty
        model.load_state_dict(state)
        """),
    )
    found = {
        os.path.basename(one.evidence["path"]): (one.severity, one.tensor, one.evidence["cause"])
        for one in job.findings()
    }
    assert found == {
        "damaged.pt": ("critical", "stem.weight", "file"),
        "misread.pt": ("critical", "head.bias", "memory"),
        "miscopied.pt": ("critical", "head.weight", "restore"),
    }


def test_a_script_that_only_converts_files_does_not_become_a_run(tmp_path):
    job = run_job(
        tmp_path, "import torch; torch.save({'a.weight': torch.ones(2)}, 'a.pt'); torch.load('a.pt')"
    )
    assert (tmp_path / "a.pt").exists() and not job.runs.exists()


def test_a_script_that_does_not_train_can_ask_for_its_saves_to_be_verified(tmp_path):
    job = run_job(
        tmp_path, "import rankwatch, torch; rankwatch.step(); torch.save({'a.weight': torch.ones(2)}, 'a.pt')"
    )
    assert checks(job)["save", "a.pt"].verdict == "valid"
    assert job.alarms() == []
