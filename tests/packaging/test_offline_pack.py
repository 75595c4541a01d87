"""The pack for a host without a network installs there, and holds all that its commands import."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from rig import REPO, clean_env

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

# torch, and what it needs that rankwatch does not.
ON_THE_HOST = ("torch*", "functorch", "sympy", "mpmath", "networkx", "filelock")


def test_it_runs_on_a_host_that_has_only_torch(tmp_path):
    def output(*command, cwd=tmp_path, **variables):
        env = clean_env(PYTHONPATH=None, **variables)
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    version = sysconfig.get_python_version()
    output(sys.executable, REPO / "scripts/pack_offline.py", "--python", version, "--into", tmp_path)
    assert (tmp_path / "rankwatch-offline.tar.gz").stat().st_size < 60e6
    venv.create(tmp_path / "host")
    for pattern in ON_THE_HOST:
        for path in Path(sysconfig.get_path("purelib")).glob(pattern):
            (tmp_path / f"host/lib/python{version}/site-packages" / path.name).symlink_to(path)

    output("tar", "xf", "rankwatch-offline.tar.gz")
    pack = tmp_path / "rankwatch-offline"
    output("sh", pack / "install.sh", PYTHON=tmp_path / "host/bin/python")

    assert "the C kernel" in output(pack / ".venv/bin/rankwatch", "doctor", COLUMNS=200)
    assert " skipped" in output("make", "test-gpu", cwd=pack)
    modules = "benchmarks.gpu, benchmarks.gpu_overhead, benchmarks._training"
    output(pack / ".venv/bin/python", "-c", f"import {modules}", cwd=pack)
