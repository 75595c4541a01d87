"""No error of ours, and nothing missing from our surroundings, reaches training."""

import linecache
import sys
import weakref

import pytest

from rankwatch.safety import guard
from rankwatch.schema.records import Coverage
from rankwatch.schema.steps import StepRecord
from rig import cli, run_job
from rig.jobs import TESTS

LENIENT = {"RANKWATCH_STRICT": None, "RANKWATCH_INTERVAL": 1}

TRAIN = """
    import sys
    from rig.training import *

    if sys.argv[1:] == ["sabotage"]:
        from rankwatch import startup

        def explode(*_):
            raise ZeroDivisionError("a bug of ours")

        startup.session().source.read_gradients = explode

    model, called, optimizer = set_up()
    for step in range(6):
        train_step(called, optimizer, *batch(step))
    finish(weights=weights_hash(model), grpc="grpc" in sys.modules)
"""


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("off"), TRAIN, env={"RANKWATCH": None}).result()


def our_lines(job):
    return [line for line in job.stderr.splitlines() if line.startswith("rankwatch:")]


def test_a_failing_probe_warns_once_and_the_others_go_on(tmp_path, unwatched):
    job = run_job(tmp_path, TRAIN, "sabotage", env=LENIENT)

    assert job.result() == unwatched
    (warning,) = [line for line in our_lines(job) if "the gradient probe" in line]
    assert "training is not affected" in warning
    assert "Traceback" not in job.stderr
    coverage = job.records(Coverage)[-1]
    assert coverage.disabled["the gradient probe"] == "ZeroDivisionError: a bug of ours"
    assert coverage.checked["weights"] == 6
    assert "a bug of ours" in " ".join(cli("findings", job.runs).stdout.split())
    assert "*.errors.txt" in warning
    (file,) = job.runs.glob("*/*.0.errors.txt")
    kept = coverage.tracebacks["the gradient probe"]
    assert file.read_text().count(f"First on rank 0, in the gradient probe\n{kept}\n") == 1
    assert "probes/gradients.py" in kept
    assert kept.endswith('train.py", line 9, in explode\nZeroDivisionError: a bug of ours')


def test_a_kept_traceback_is_scrubbed_and_bounded_and_holds_and_loads_nothing(monkeypatch):
    for name, value in {"strict": False, "disabled": {}, "tracebacks": {}, "_warned": set()}.items():
        monkeypatch.setattr(guard, name, value)
    monkeypatch.setenv("HF_TOKEN", "not-for-the-run-folder")
    monkeypatch.setattr(linecache, "cache", {})

    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    def descend(held, depth):
        if depth:
            descend(held, depth - 1)
        raise ValueError("not-for-the-run-folder \udcff" + "x" * 10_000) from Unprintable()

    held, modules = set(), set(sys.modules)
    alive = weakref.ref(held)
    guard.guarded("a part")(descend)(held, 200)
    del held

    assert (alive(), linecache.cache, set(sys.modules)) == (None, {}, modules)
    kept = guard.tracebacks["a part"]
    assert "Unprintable\nThat led to:" in kept and "ValueError: *** \\udcffxxx" in kept
    assert 20 < kept.count("in descend") <= 30 and len(kept.encode()) < 10_000


def test_strict_mode_raises_our_error(tmp_path):
    job = run_job(tmp_path, TRAIN, "sabotage", check=False)

    assert job.exit_codes == [1]
    assert "ZeroDivisionError: a bug of ours" in job.stderr


def broken_package(folder, name):
    package = folder / "site" / name.replace(".", "/")
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("raise TypeError('built for another version')")
    return {**LENIENT, "PYTHONPATH": f"{folder / 'site'}:{TESTS}"}


def test_a_broken_grpc_changes_nothing(tmp_path, unwatched):
    job = run_job(tmp_path, TRAIN, env=broken_package(tmp_path, "grpc"))

    assert job.result() == unwatched
    assert len(job.records(StepRecord)) == 6
    assert job.stderr == ""


def test_a_broken_protobuf_gives_one_warning(tmp_path, unwatched):
    job = run_job(tmp_path, TRAIN, env=broken_package(tmp_path, "google.protobuf"), python=sys.executable)

    assert job.result() == unwatched
    (warning,) = job.stderr.splitlines()
    assert "built for another version" in warning


def test_a_run_folder_that_cannot_be_made_gives_one_warning(tmp_path, unwatched):
    (tmp_path / "a-file").touch()
    job = run_job(tmp_path, TRAIN, env={**LENIENT, "RANKWATCH_DIR": tmp_path / "a-file" / "runs"})

    assert job.result() == unwatched
    (warning,) = job.stderr.splitlines()
    assert "a-file" in warning


def test_a_bad_setting_is_named_and_falls_back(tmp_path, unwatched):
    job = run_job(tmp_path, TRAIN, env={"RANKWATCH_INTERVAL": "often"})

    assert job.result() == unwatched
    assert len(job.records(StepRecord)) == 6
    (warning,) = our_lines(job)
    assert "RANKWATCH_INTERVAL: expected a whole number" in warning
