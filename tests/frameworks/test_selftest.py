"""`rankwatch selftest` passes where all is well, and fails where it is not."""

import json
import subprocess

import pytest

from rig import BIN, clean_env, free_port
from rig.jobs import TESTS
from rig.simulated_cuda import IN_CHILDREN

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

# On rank 1, rankwatch draws from the job's random stream.
HARMFUL = """
import os, sys

if os.environ.get("RANKWATCH") == "1" and os.environ.get("RANK") == "1" and "children" in sys.orig_argv[-1]:
    import torch
    from rankwatch.probes import weights

    record = weights._record
    weights._record = lambda *arguments: (torch.rand(1), record(*arguments))[1]
"""


def selftest(folder, *arguments, ranks=1, **variables):
    command = [BIN / "rankwatch", "selftest", *arguments]
    if ranks > 1:
        where = "--master-addr", "127.0.0.1", "--master-port", str(free_port())
        command = [BIN / "torchrun", "--nproc-per-node", str(ranks), *where, "--no-python", *command]
    done = subprocess.run(command, env=clean_env(**variables), cwd=folder, capture_output=True, text=True)
    assert not (folder / "rankwatch-runs").exists()
    return done


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_check_passes_on_the_simulated_gpu(tmp_path, ranks):
    done = selftest(tmp_path, "--json", ranks=ranks, **IN_CHILDREN)

    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["passed"], report["machine"]["device"]) == (True, "Simulated GPU")
    assert [check["status"] for check in report["checks"]] == ["pass"] * 8 + ["measured"], report
    assert "Triton" in report["checks"][0]["detail"]


def test_under_torchrun_one_table_tells_that_training_changed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HARMFUL)
    done = selftest(tmp_path, ranks=2, PYTHONPATH=f"{tmp_path}:{TESTS}", COLUMNS=200)

    assert done.returncode == 1, done.stdout + done.stderr
    assert "exitcode  : 1" in done.stderr
    machine, *rows = (" ".join(line.split()) for line in done.stdout.splitlines())
    assert machine.endswith("ranks 2")
    assert [row.split()[0] for row in rows] == ["pass", *["fail"] * 3, "skip", *["pass"] * 3, "measured"]
    assert "differ from those without rankwatch" in rows[1]
    assert rows[5] == "pass flipped bit found rank 1, step 3, 1.fc.weight[1234], bit 3"
    assert rows[6].startswith("pass faulty kernel found rank 1")
