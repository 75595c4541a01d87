"""What holds for every command, and the commands `run`, `demo` and `doctor`."""

import json
import runpy
import signal
import subprocess
import sys

import pytest

from rankwatch_agent.cli import main
from rig import BIN, REPO, clean_env, cli, free_port
from rig.mock_agent import MockAgent

COMMANDS = dict(runpy.run_path(str(REPO / "scripts" / "write_references.py"))["leaf_commands"]())
TAKING_PATHS = [
    path
    for path, command in COMMANDS.items()
    if path != ("run",) and any(parameter.param_type_name == "argument" for parameter in command.params)
]


@pytest.fixture
def call(monkeypatch, capsys, tmp_path):
    """The command line in this process: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["rankwatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return call


def assert_refused(outcome, cause):
    status, out, err = outcome
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    assert line.startswith("rankwatch: ")
    assert cause in line


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_has_an_example_and_a_wrong_flag_is_one_line(call, path):
    status, out, _ = call(*path, "--help")
    assert status == 0
    assert f"rankwatch {' '.join(path)}" in " ".join(out.partition("Example:")[2].split())

    assert_refused(call(*path, "--no-such-flag"), "--no-such-flag")


@pytest.mark.parametrize("path", TAKING_PATHS, ids=" ".join)
def test_a_missing_path_is_one_line(call, path):
    arguments = []
    for parameter in COMMANDS[path].params:
        if parameter.param_type_name == "argument":
            arguments.append("no-such-path")
        elif parameter.required:
            arguments += [parameter.opts[0], "30d" if parameter.name == "older_than" else "2"]

    assert_refused(call(*path, *arguments), "no-such-path")


def test_an_unknown_command_is_one_line(call):
    assert_refused(call("finding"), "finding")


def test_run_refuses_a_bad_setting_or_a_missing_program(call, monkeypatch):
    assert_refused(call("run", "--", "no-such-program"), "no-such-program")
    monkeypatch.setenv("RANKWATCH_BUDGET", "plenty")
    assert_refused(call("run", "--", "true"), "RANKWATCH_BUDGET")


def test_run_returns_the_commands_status_and_leaves_its_output_alone(tmp_path):
    done = cli(
        "run", sys.executable, "-c", "import os; print(os.environ['RANKWATCH']); exit(7)", cwd=tmp_path
    )

    assert (done.returncode, done.stdout) == (7, "1\n")
    assert "no process trained" in done.stderr


def test_run_passes_a_schedulers_signal_on(tmp_path):
    job = "import signal; print(flush=True); signal.pause()"
    command = [BIN / "rankwatch", "run", "--", sys.executable, "-c", job]
    with subprocess.Popen(command, env=clean_env(), cwd=tmp_path, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.terminate()

    assert running.returncode == 128 + signal.SIGTERM


def test_the_demo_shows_the_flipped_bit_and_points_to_the_report(tmp_path):
    done = cli("demo", env=clean_env(RANKWATCH_STRICT=1), cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert "3 ranks, 32 steps\n1 critical finding.\n" in done.stdout
    assert "step 27, blocks.1.fc.weight[1234], bit 3 changed between steps" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("See the whole run: rankwatch report rankwatch-runs/")

    # A run that is already in the folder is not the next command's.
    assert "no process trained" in cli("run", "--", "true", cwd=tmp_path).stderr


def doctor(tmp_path, **variables):
    done = cli("doctor", "--json", env=clean_env(**variables), cwd=tmp_path)
    return done.returncode, {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_doctor_says_what_is_active_and_that_the_backend_answers(tmp_path):
    with MockAgent() as backend:
        status, checks = doctor(tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{backend.address}")

    assert status == 0
    assert {check["status"] for check in checks.values()} <= {"ok", "note"}
    assert "the C kernel" in checks["kernels"]["detail"]
    assert "torch 2." in checks["frameworks"]["detail"]
    assert backend.address in checks["backend"]["detail"]
    assert len(backend.requests) == 3
    assert list(tmp_path.iterdir()) == []


def test_doctor_names_each_problem(tmp_path):
    (tmp_path / "a-file").touch()
    nobody = f"http://127.0.0.1:{free_port()}"
    status, checks = doctor(
        tmp_path,
        OTEL_EXPORTER_OTLP_ENDPOINT=nobody,
        RANKWATCH_AGENT=nobody,
        RANKWATCH_DIR="a-file/runs",
        RANKWATCH_INTERVAL="often",
        OTEL_SDK_DISABLED="true",
    )

    assert status == 1
    failed = {name for name, check in checks.items() if check["status"] == "problem"}
    assert failed == {"start-up", "settings", "run folders", "agent", "backend"}
