"""However rankwatch is installed, `RANKWATCH=1` starts it, and nothing else does."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from rankwatch.schema.records import RankInfo
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.run_folder import open_run
from rig import BIN, REPO, clean_env, run_job, watched_env

OURS = "import json, sys; print(json.dumps([name for name in sys.modules if name.startswith('rankwatch')]))"

FLIP = """
    from rig.training import *

    model, called, optimizer = set_up()
    for step in range(5):
        if step == 3:
            flip_bit(model.head.weight, 7, 1)
        train_step(called, optimizer, *batch(step))
"""


def output(*command, env=None, cwd=None):
    done = subprocess.run(
        list(map(str, command)), env=env or clean_env(), cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the source as it is now, away from the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("sdk", "agent"):
        shutil.copytree(REPO / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPO / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    output(*git, "init", "--quiet")
    output(*git, "add", ".")
    output(*git, "commit", "--quiet", "--message", "Source")
    return folder


def install(folder, *what, **variables):
    """A new environment's Python. It finds the dependencies in ours, only after `rankwatch.pth` ran."""
    venv.create(folder)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "zz_dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    options = (
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
        "--ignore-installed",
    )
    output(python, "-m", "pip", "install", *options, *what, env=clean_env(**variables))
    return python


def watched_kernel(tmp_path, python):
    """Runs a faulty job from a cold start, and gives the name of the kernel that found the fault."""
    job = run_job(tmp_path / "job", FLIP, python=python, env={"RANKWATCH_INTERVAL": 1})
    (finding,) = job.alarms()
    assert (finding.kind, finding.step, finding.evidence["element"]) == ("weight_corruption", 3, 7)
    return job.records(RankInfo)[0].kernel


@pytest.mark.frameworks
def test_a_wheel_serves_every_python_from_3_10_and_starts_by_the_variable(tmp_path, repository):
    output(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-cp310-abi3-" in wheel.name
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert tops == {"rankwatch", "rankwatch_agent", "rankwatch.pth"}
    python = install(tmp_path / "venv", wheel)

    assert output(python, "-c", "import rankwatch; print(rankwatch.__file__)").startswith(str(tmp_path))
    assert watched_kernel(tmp_path, python).startswith("c-")

    # The user's own start-up file still runs, and switching us on imports no framework.
    (site,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    (site / "sitecustomize.py").write_text("print('mine')")
    nested = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {OURS!r}])"
    nested += "; print('torch' in sys.modules)"
    mine, _, loaded, has_torch = output(python, "-u", "-c", nested, env=watched_env(tmp_path)).splitlines()
    assert (mine, has_torch) == ("mine", "False")
    assert "rankwatch.startup" in json.loads(loaded)
    assert not (tmp_path / "runs").exists()


@pytest.mark.frameworks
def test_a_git_url_installs_without_a_compiler(tmp_path, repository):
    python = install(tmp_path / "venv", f"git+file://{repository}", CC="no-such-compiler")

    assert watched_kernel(tmp_path, python) == "torch"


@pytest.mark.parametrize(
    ("variables", "on"),
    [
        ({}, False),
        ({"RANKWATCH": "0"}, False),
        ({"RANKWATCH": ""}, False),
        ({"RANKWATCH": "1"}, True),
        ({"RANKWATCH": " True "}, True),
        ({"RANKWATCH": "YES"}, True),
        ({"RANKWATCH": "on"}, True),
    ],
)
def test_start_up_of_the_editable_install_imports_nothing_of_ours_unless_asked(variables, on):
    assert bool(json.loads(output(sys.executable, "-c", OURS, env=clean_env(**variables)))) == on


def test_otel_sdk_disabled_switches_it_off(tmp_path):
    job = run_job(tmp_path, FLIP, env={"OTEL_SDK_DISABLED": "true"})

    assert (job.runs.exists(), job.stderr) == (False, "")


def test_opentelemetry_instrument_starts_it_without_the_variable(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("if True:" + FLIP)
    env = watched_env(tmp_path, RANKWATCH=None, RANKWATCH_INTERVAL=1, OTEL_SERVICE_NAME="pretraining")
    output(BIN / "opentelemetry-instrument", sys.executable, script, env=env, cwd=tmp_path)

    run = open_run(tmp_path / "runs")
    assert [finding.kind for finding in run.findings()] == ["weight_corruption"]
    assert {info.resource["service.name"] for _, info in run.records(RankInfo)} == {"pretraining"}


def test_under_torchrun_each_rank_reports_once_and_the_launcher_is_none(tmp_path):
    launcher = (BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    example = (REPO / "examples" / "train_gpt.py", "--steps", 20)
    command = list(map(str, (BIN / "rankwatch", "run", "--", *launcher, *example)))
    env = watched_env(tmp_path, RANKWATCH=None)
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("step 19: loss")
    assert "2 ranks, 20 steps\nNothing wrong in what was checked." in done.stderr
    run = open_run(tmp_path / "runs")
    assert sorted(source.rank for source, _ in run.records(StepRecord)) == [0] * 20 + [1] * 20
    assert len({(source.rank, info.pid) for source, info in run.records(RankInfo)}) == 2


@pytest.mark.frameworks
def test_the_oldest_python_and_torch_run_the_demo_and_every_module_imports(tmp_path):
    programs = REPO / ".venvs" / "oldest" / "bin"
    env = clean_env(RANKWATCH_STRICT=1)
    assert output(programs / "python", "--version").startswith("Python 3.10.")

    shown = output(programs / "rankwatch", "demo", env=env, cwd=tmp_path)
    assert "step 27, blocks.1.fc.weight[1234], bit 3 changed" in shown
    output(programs / "rankwatch", "report", "rankwatch-runs", cwd=tmp_path)
    output(
        programs / "python",
        "-m",
        "compileall",
        "-q",
        REPO / "sdk",
        REPO / "agent",
        env=clean_env(PYTHONPYCACHEPREFIX=tmp_path),
    )
    modules = """if True:
        import importlib, pkgutil, rankwatch_agent
        for module in pkgutil.walk_packages(rankwatch_agent.__path__, "rankwatch_agent."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    """
    output(programs / "python", "-c", modules)
