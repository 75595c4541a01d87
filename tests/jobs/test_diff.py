"""Pairs of real runs that differ in one thing get that thing as their first cause."""

import json
import subprocess

import pytest

from rankwatch_agent.analysis.diff.explain import explain, open_side
from rankwatch_agent.analysis.snapshot import run_environment
from rig import Job, clean_env, cli, run_job

TRAIN = """
    import argparse, os, random
    from pathlib import Path
    from rig.training import *

    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--output-dir")
    options = parser.parse_known_args()[0]
    # Changes that leave no trace in any setting.
    hidden = json.loads(Path("hidden").read_text())

    torch.manual_seed(options.seed)
    model = nn.Sequential(Net(), nn.Dropout(0.1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    rows = torch.randn(160, 8, generator=torch.Generator().manual_seed(1))
    order = list(range(10))
    if "swap" in hidden:
        order[3], order[6] = order[6], order[3]
    batches = [range(16 * index, 16 * index + 16) for index in order]
    dataset = torch.utils.data.TensorDataset(rows, rows.sum(1, keepdim=True).sin())
    for step, (inputs, targets) in enumerate(torch.utils.data.DataLoader(dataset, batch_sampler=batches)):
        random.random()
        if step == hidden.get("flip"):
            flip_bit(model[0].blocks[1].fc.weight, 1234, hidden["bit"])
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets) * float(os.environ.get("LOSS_WEIGHT", 1))
        loss.backward()
        if step + 1 == hidden.get("draw"):
            torch.rand(1)
        optimizer.step()
"""


def train(folder, *args, env=None, **hidden):
    folder.mkdir()
    (folder / "hidden").write_text(json.dumps(hidden))
    variables = {"RANKWATCH_INTERVAL": 1, **(env or {})}
    return run_job(folder, TRAIN, "--output-dir", folder, *args, env=variables).run.path


def compare(a, b):
    return explain(open_side(a), open_side(b))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base") / "job")


def test_like_runs_have_no_difference(base, tmp_path):
    """Not for another folder, a default that is spelled out, an unseeded jitter or another check interval."""
    again = train(tmp_path / "b", "--lr", "0.001", env={"CUDA_LAUNCH_BLOCKING": 0, "RANKWATCH_INTERVAL": 4})

    done = cli("diff", base, again)

    assert done.returncode == 0, done.stdout
    assert "No difference." in done.stdout
    assert "agree bit for bit on 10 steps (every weight on 3, the batch on 10)" in done.stdout


def test_seed(base, tmp_path):
    result = compare(base, train(tmp_path / "b", "--seed", 5))

    assert [each.name for each in result.differences] == ["seed", "initial_weights"]
    assert (result.parting.step, result.parting.tensor) == (0, "0.stem.weight")


def test_learning_rate(base, tmp_path):
    done = cli("diff", base, train(tmp_path / "b", "--lr", "2e-3"), "--json")

    result = json.loads(done.stdout)
    assert done.returncode == 1
    cause = result["differences"][0]
    assert (cause["name"], cause["a"], cause["b"]) == ("learning_rate", 0.001, 0.002)
    parting = result["parting"]
    assert (parting["first"], parting["step"], parting["tensor"]) == ("arithmetic", 0, "0.stem.weight")


def test_data_order_comes_before_a_setting_that_cannot_explain_it(base, tmp_path):
    result = compare(base, train(tmp_path / "b", swap=True, env={"NCCL_ALGO": "Ring"}))

    assert [each.name for each in result.differences] == ["data", "NCCL_ALGO"]
    assert (result.parting.step, result.parting.tensor) == (3, "batch[0]")
    assert "B has the batch that A has at step 6" in result.parting.detail


def test_a_variable_that_the_script_reads(base, tmp_path):
    result = compare(base, train(tmp_path / "b", env={"LOSS_WEIGHT": 0.5, "UNRELATED": 1}))

    assert [each.name for each in result.differences] == ["loss_weight", "arithmetic"]
    assert "the loss is" in result.parting.detail


def test_a_variable_that_changes_no_number_is_still_a_difference(base, tmp_path):
    result = compare(base, train(tmp_path / "b", env={"NCCL_ALGO": "Tree"}))

    assert [(each.name, each.a, each.b) for each in result.differences] == [("NCCL_ALGO", None, "Tree")]
    assert result.parting is None


def test_random_state(base, tmp_path):
    """Python's generator differs all along, to no effect; torch's moves by one stray draw."""
    result = compare(base, train(tmp_path / "b", draw=4))

    assert (result.differences[0].name, result.parting.step) == ("random_state", 4)
    assert "a different torch random state" in result.parting.detail


def test_one_flipped_bit_comes_before_any_setting(base, tmp_path):
    result = compare(base, train(tmp_path / "b", "--note", "x", flip=7, bit=0))

    assert [each.name for each in result.differences] == ["flipped_bit", "note"]
    parting = result.parting
    assert (parting.step, parting.tensor, parting.element, parting.bits) == (
        7,
        "0.blocks.1.fc.weight",
        1234,
        [0],
    )


def test_a_flip_between_checks_is_dated_by_the_loss(base, tmp_path):
    parting = compare(base, train(tmp_path / "b", flip=5, bit=24, env={"RANKWATCH_INTERVAL": 4})).parting

    assert (parting.first, parting.step, parting.last_equal_step) == ("arithmetic", 5, 4)


def test_a_run_against_its_own_snapshot(base, tmp_path):
    assert cli("snapshot", "-o", tmp_path / "s.json", base).returncode == 0

    assert compare(base, tmp_path / "s.json").differences == []
    environment = run_environment(open_side(base).run)
    assert environment["optimizer"]["optimizer"] == "AdamW"
    assert environment["flags"]["deterministic_algorithms"] is False
    assert environment["packages"]["torch"].startswith("2.")


SHORT = """
    from rig.training import *
    import os
    os.environ.get("MY_SERVICE_TOKEN"), os.environ.get("DATA_URL")
    PASSWORD = "planted-in-script"
    _, called, optimizer = set_up()
    for step in range(3):
        train_step(called, optimizer, *batch(step))
    finish()
"""


def test_secrets_reach_no_file_or_output(base, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)

    folder = tmp_path / "job"
    folder.mkdir()
    (folder / "c.yaml").write_text(
        "lr: 1\nlog:\n  api_key: planted-in-yaml\nsource: s3://id:planted-in-yaml-url@bucket/x\n"
    )
    (folder / "broken.yaml").write_text("a: 1\nb: 'planted-in-broken\n")
    (folder / "go.sh").write_text(
        "HF_TOKEN=planted-in-shell\npip install -i https://me:planted-in-index@example.com/simple x\n"
        "python train.py --hub $HF_TOKEN --password planted-in-shell-flag --config c.yaml\n"
    )
    git("init")
    git("add", "c.yaml")
    git("commit", "-m", "Start")
    git("remote", "add", "origin", "https://me:planted-in-remote@example.com/a.git")
    env = {
        "MY_SERVICE_TOKEN": "planted-in-variable",
        "NCCL_SECRET": "planted-in-nccl",
        "TORCH_HUB_URL": "https://me:planted-in-torch@example.com/",
        "DATA_URL": "https://example.com/a?sig=planted-in-query",
        "PIP_INDEX_URL": "https://me:planted-in-pip@example.com/simple",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=planted-in-header",
    }
    arguments = [
        "--hf-token",
        "planted-flag==",
        "--api_key=planted-in-equals",
        "db.password=planted-in-override",
    ]
    arguments += ["--hub", "planted-in-variable", "--config", "c.yaml", "--extra", "broken.yaml"]
    job = run_job(folder, SHORT, *arguments, env=env)
    run, out = job.run.path, tmp_path / "out"
    out.mkdir()

    commands = [
        ("snapshot", "-o", out / "files.json", "go.sh", "train.py"),
        ("snapshot", "broken.yaml"),
        ("diff", run, base, "--json", "--all", "-o", out / "diff.csv"),
    ]
    outputs = [cli(*command, env=clean_env(**env), cwd=folder) for command in commands]

    assert [done.returncode for done in outputs] == [0, 2, 1]
    environment = run_environment(job.run)
    assert environment["code"]["remote"] == "https://***@example.com/a.git"
    assert environment["file c.yaml"]["log.api_key"] == environment["arguments"]["hf-token"] == "***"
    files = [path.read_bytes() for path in (*run.rglob("*"), *out.iterdir()) if path.is_file()]
    assert any(b"s3://***@bucket/x" in content for content in files)
    assert not [content for content in files if b"planted" in content]
    assert "planted" not in job.stderr + "".join(done.stdout + done.stderr for done in outputs)


def test_one_rank_with_another_variable_is_drift_and_shows_in_a_diff(tmp_path):
    """What is per rank by nature is not."""
    own = {rank: {"CUDA_VISIBLE_DEVICES": rank, "NCCL_DEBUG_FILE": f"log.{rank}"} for rank in range(3)}
    healthy = run_job(tmp_path / "a", SHORT, ranks=3, nodes=2, rank_env=own)
    drifted = run_job(
        tmp_path / "b", SHORT, ranks=3, nodes=2, rank_env=own | {2: own[2] | {"NCCL_ALGO": "Tree"}}
    )

    assert healthy.alarms() == []
    (finding,) = drifted.alarms()
    assert (finding.kind, finding.ranks) == ("config_drift", [2])
    assert finding.message.startswith("NCCL_ALGO is Tree on rank 2")
    differences = compare(healthy.run.path, drifted.run.path).differences
    assert [(each.name, each.ranks) for each in differences] == [("NCCL_ALGO", [2])]


TWINS = """
    import time
    from pathlib import Path
    import rig.training

    rig.training.WORLD_SIZE = 1
    _, called, optimizer = rig.training.set_up()
    for step in range(4):
        Path(f"{step}.{rig.training.os.getpid()}").touch()
        while len(list(Path().glob(f"{step}.*"))) < 2:
            time.sleep(0.01)
        rig.training.train_step(called, optimizer, *rig.training.batch(step))
"""


def test_two_processes_with_one_rank(tmp_path):
    job = Job(tmp_path, TWINS, ranks=2, env={"RANKWATCH_RUN_ID": "twins"}, rank_env={1: {"RANK": 0}}).wait()

    (finding,) = [finding for finding in job.findings() if finding.kind == "config_drift"]
    assert finding.ranks == [0]
    assert {each["pid"] for each in finding.evidence["processes"]} == {
        process.pid for process in job.processes
    }
