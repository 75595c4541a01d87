"""Packs the self-test, the GPU tests and the GPU benchmarks for a host with torch and Triton but no network.

Run it on Linux, on the host's architecture: the C kernel is compiled here.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).parents[1]
NAME = "rankwatch-offline"
MAX_BYTES = 60_000_000
FOLDERS = ("benchmarks", "tests/gpu", "tests/rig")
FILES = ("Makefile", "pyproject.toml", "examples/train_gpt.py", "tests/conftest.py")
FOR_TESTS = ("pytest", "pytest-timeout", "safetensors")
# torch's own wheels need glibc 2.28.
PLATFORMS = ("linux", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))

INSTALL = """#!/bin/sh
# Makes .venv here. It sees the packages of $PYTHON behind its own, and changes none of them.
set -eu
cd "$(dirname "$0")"
python=${PYTHON:-python3}
"$python" - <<'END'
import importlib.util, sys
if "%d.%d" % sys.version_info[:2] != "@VERSION@" or not importlib.util.find_spec("torch"):
    sys.exit("install.sh: set PYTHON to a Python @VERSION@ that has torch")
END
"$python" -m venv --clear --without-pip .venv
.venv/bin/python "$(echo wheels/pip-*.whl)/pip" install --quiet --no-index --no-deps wheels/*.whl
packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" -c 'import sys; print(*filter(None, sys.path), sep="\\n")' > "$packages/host.pth"
touch .venv/.ready
echo "Installed. In $PWD, run:
  .venv/bin/rankwatch selftest
  make test-gpu
  .venv/bin/python -m benchmarks gpu gpu_overhead"
"""


def pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]).returncode:
        sys.exit(f"pip {arguments[0]} failed")


def fill(folder: Path, version: str) -> None:
    for name in FOLDERS:
        shutil.copytree(REPO / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy2(REPO / name, folder / name)
    wheels = folder / "wheels"
    pip("wheel", "--no-deps", "--wheel-dir", wheels, REPO)
    targets = [f"--platform={name}_{platform.machine()}" for name in PLATFORMS]
    wanted = [*wheels.iterdir(), "pip", *FOR_TESTS]
    pip("download", "--only-binary=:all:", f"--python-version={version}", *targets, "-d", wheels, *wanted)
    (folder / "install.sh").write_text(INSTALL.replace("@VERSION@", version))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", metavar="VERSION", help="the host's (default: 3.12)")
    parser.add_argument("--into", type=Path, default=REPO / "dist", metavar="FOLDER", help="default: dist")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch, NAME), options.python)
        archive = Path(shutil.make_archive(str(options.into.absolute() / NAME), "gztar", scratch, NAME))
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB. Unpack it on the host, and run `sh {NAME}/install.sh`.")
    if size >= MAX_BYTES:
        sys.exit(f"That is not under {MAX_BYTES // 10**6} MB.")


if __name__ == "__main__":
    main()
