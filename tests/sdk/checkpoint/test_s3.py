"""Checkpoints on a real S3 server, and one downloaded from the hub."""

import json
import os
import signal
import subprocess
import sys

import fsspec
import pytest
import torch
from huggingface_hub import snapshot_download

from rankwatch.checkpoint import CheckpointError, compare, latest, seal, verify
from rankwatch.schema.checkpoints import CheckpointChecked
from rig import REPO, clean_env, cli, free_port, megatron_trees, run_job, wait_until
from rig.checkpoint_samples import WITH_CHECKSUMS, WRITERS, files_of, flip, only_problem, weights, write

pytestmark = pytest.mark.servers

KEY, SECRET = "tester", "not-a-real-secret"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": KEY,
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 16,
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
    }
    command = [
        REPO / ".tools/seaweedfs/bin/weed",
        "server",
        *(f"-{name}={value}" for name, value in options.items()),
    ]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            variables = {
                "ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
                "ACCESS_KEY_ID": KEY,
                "SECRET_ACCESS_KEY": SECRET,
                "DEFAULT_REGION": "us-east-1",
            }
            for name, value in variables.items():
                patch.setenv(f"AWS_{name}", value)
            wait_until(
                lambda: "Start Seaweed S3" in (folder / "log").read_text() or server.poll(), "SeaweedFS"
            )
            fsspec.filesystem("s3").mkdir("saves")
            yield "s3://saves"
        finally:
            server.kill()


def upload(path, url):
    for file in files_of(path):
        fsspec.filesystem("s3").pipe_file(
            f"{url}/{file.relative_to(path)}".removesuffix("/."), file.read_bytes()
        )
    return url


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_is_verified_sealed_and_compared_in_a_bucket(tmp_path, bucket, kind):
    """One tensor is larger than several of the ranges that are fetched side by side."""
    state = {**weights(), "large.weight": torch.randn(1500, 3001)}
    path = write(kind, tmp_path, state)
    url = upload(path, f"{bucket}/{kind}/{path.name}")
    assert verify(url).verdict == ("valid" if kind in WITH_CHECKSUMS else "unverified")
    assert seal(url).ok and verify(url).verdict == "valid"
    assert compare(path, url).identical

    flip(state["large.weight"], path, element=4_000_000)
    report = verify(upload(path, url))
    assert (report.verdict, only_problem(report).tensor) == ("corrupt", "large.weight")


def test_a_tracker_is_followed_in_a_bucket(tmp_path, bucket):
    folder = megatron_trees.save(tmp_path, megatron_trees.whole_model(), tp=2, pp=2)
    url = upload(tmp_path, f"{bucket}/megatron")
    assert verify(url + "/").path == latest(url).path == f"{url}/{folder.name}"


UPLOADER = """
import select, sys, fsspec
with fsspec.filesystem("s3").open(sys.argv[1], "wb", block_size=5 << 20) as file:
    while True:
        file.write(bytes(5 << 20))
        print("a part is up", flush=True)
        select.select([], [], [], 0.2)
"""


def test_a_writer_killed_in_the_middle_of_an_upload(tmp_path, bucket):
    """Each rank's file stands alone here, so only the unfinished upload shows that one is missing."""
    path, parent = write("torch", tmp_path), f"{bucket}/killed"
    for name in ("step_10/rank_0.pt", "step_10/rank_1.pt", "step_20/rank_0.pt"):
        upload(path, f"{parent}/{name}")
    lost = f"{parent}/step_20/rank_1.pt"
    with subprocess.Popen([sys.executable, "-c", UPLOADER, lost], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            wait_until(lambda: verify(f"{parent}/step_20").verdict == "in_progress", "parts to arrive")
        finally:
            writer.send_signal(signal.SIGKILL)
    wait_until(lambda: verify(lost).verdict == "incomplete", "the last part to land")
    report = verify(f"{parent}/step_20")
    assert (report.verdict, only_problem(report).file) == ("incomplete", "rank_1.pt")
    assert not seal(f"{parent}/step_20").ok
    assert latest(parent).path == f"{parent}/step_10"

    upload(path, lost)
    assert verify(f"{parent}/step_20").verdict == "valid"


def test_trouble_with_the_storage_is_an_error_and_no_verdict(tmp_path, bucket):
    with pytest.raises(CheckpointError, match="no such file or folder"):
        verify(f"{bucket}/absent")
    url = upload(write("torch", tmp_path), f"{bucket}/private.pt")
    refused = cli("checkpoint", "verify", url, env=clean_env(AWS_SECRET_ACCESS_KEY="wrong"))
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)

    (tmp_path / "s3fs.py").write_text("raise ImportError('not installed')")
    assert "the s3 extra" in cli("checkpoint", "verify", url, env=clean_env(PYTHONPATH=tmp_path)).stderr


def test_a_job_s_save_to_a_bucket_is_verified(tmp_path, bucket):
    source = f"""
        import torch.distributed.checkpoint as dcp
        from rig.training import *
        model, _, optimizer = set_up()
        train_step(model, optimizer, *batch(0))
        dcp.save(model.state_dict(), checkpoint_id="{bucket}/watched/step_1")
    """
    job = run_job(tmp_path, source)
    ((_, checked),) = job.run.records(CheckpointChecked)
    assert (checked.path, checked.verdict, checked.compared_tensors) == (
        f"{bucket}/watched/step_1",
        "valid",
        12,
    )


def test_a_model_in_the_hub_s_cache_is_not_called_bad(tmp_path):
    snapshot = snapshot_download(
        "distilbert/distilgpt2", cache_dir=tmp_path, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    assert os.path.islink(f"{snapshot}/model.safetensors")
    report = verify(snapshot)
    assert (report.verdict, report.format, report.warnings, report.checked.tensors) == (
        "unverified",
        "huggingface",
        [],
        82,
    )
    assert verify(os.path.realpath(f"{snapshot}/model.safetensors")).format == "safetensors"
    assert seal(snapshot).ok and verify(snapshot).verdict == "valid"
