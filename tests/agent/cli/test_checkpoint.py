"""`rankwatch checkpoint`, as a user runs it."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch

from rankwatch_agent.cli import main
from rig import BIN, clean_env
from rig.checkpoint_samples import cut, flip, weights, write


@pytest.fixture
def run(monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rankwatch", "checkpoint", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capfd.readouterr()

    return run


def test_verify_seal_and_verify_again(tmp_path, run):
    path = write("safetensors", tmp_path)
    status, out, _ = run("verify", path)
    assert status == 0 and out.startswith(f"unverified: {path} (safetensors, 1 file, 4 tensors")
    assert run("seal", path, "--hash", "SHA256")[0] == 0
    assert run("verify", path)[1].startswith("valid: ")

    flip(weights()["fc.weight"], path)
    status, out, _ = run("verify", path, "--json")
    report = json.loads(out)
    assert (status, report["verdict"], report["format"], report["checked"]["files"]) == (
        1,
        "corrupt",
        "safetensors",
        1,
    )
    assert [(problem["file"], problem["tensor"]) for problem in report["problems"]] == [
        (path.name, "fc.weight")
    ]
    status, out, _ = run("seal", path)
    assert status == 1 and "--replace" in out


def test_latest_prints_nothing_but_the_path_on_stdout(tmp_path, run):
    older, newer = (write("torch", tmp_path / f"step_{step}") for step in (9, 10))
    cut(newer, 50)
    status, out, err = run("latest", tmp_path)
    assert (status, out) == (0, f"{older.parent}\n") and "step_10: incomplete" in err
    cut(older, 50)
    assert run("latest", tmp_path)[:2] == (1, "")
    assert json.loads(run("latest", tmp_path, "--json")[1])["path"] is None


def test_compare_lists_the_rows_that_differ(tmp_path, run):
    changed = weights()
    changed["fc.weight"][3, 3] += 0.5
    one, other = write("dcp", tmp_path), write("torch", tmp_path, changed)
    status, out, _ = run("compare", one, other)
    _, row, summary = out.splitlines()
    assert (status, summary) == (1, "different: 1 of 4 tensors")
    assert row.split()[:5] == ["fc.weight", "96x64", "6,144", "1", "0.5"]
    assert run("compare", one, other, "--tolerance", "0.51")[0] == 0
    assert len(json.loads(run("compare", one, other, "--json")[1])["tensors"]) == 4


def test_names_from_a_file_stay_text(tmp_path, run):
    path = write("torch", tmp_path, {"[red]a\x1b[2J\nvalid: \udcff.weight": torch.full((2,), torch.nan)})
    for arguments in (["verify", path], ["compare", path, path, "--all"]):
        out = run(*arguments)[1]
        assert r"[red]a\x1b[2J\nvalid: \udcff.weight" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "absent"], "no such file or folder"),
        (["verify", ""], "empty"),
        (["verify", "nowhere://x"], "nowhere"),
        (["verify", "model/__0_0.distcp"], "name its folder"),
        (["verify", "model", "--manifest", "absent.json"], "no such manifest"),
        (["seal", "model", "--hash", "md5"], "xxh3_128"),
        (["latest", "absent"], "no such folder"),
        (["latest", ".", "--run", "model"], "holds no run"),
        (["compare", "model", "absent"], "absent"),
        (["compare", "model", "model", "--tolerance", "-1"], "0 or more"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_2(tmp_path, run, monkeypatch, arguments, cause):
    write("dcp", tmp_path)
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1) and cause in err


def test_it_needs_no_framework_and_shows_progress_on_a_terminal(tmp_path):
    for package in ("torch", "safetensors"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit('a framework was imported')")
    screen, terminal = pty.openpty()
    command = [BIN / "rankwatch", "checkpoint", "verify", write("dcp", tmp_path), "--json"]
    done = subprocess.run(
        command, env=clean_env(PYTHONPATH=tmp_path, TERM="xterm"), stdout=subprocess.PIPE, stderr=terminal
    )
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"verifying" in shown.read(1 << 16)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "valid")
