"""The portable form of the C kernel, compiled for 64-bit Arm and run in an emulator."""

import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from rankwatch.schema.tensors import STATS
from rankwatch.tensors import native
from rig.jobs import REPO
from rig.tensor_cases import C_DTYPES, FLOAT32_SUMS, VECTOR_DTYPES, arrays, assert_all_right, long_arrays

pytestmark = pytest.mark.frameworks
SOURCES = REPO / "sdk/rankwatch/tensors/c"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "driver"
    sources = [Path(__file__).with_name("arm_driver.c"), SOURCES / "kernel.c", *SOURCES.glob("scan_*.c")]
    flags = ["-O2", "-std=gnu11", "-Wall", "-Werror", "-static", "-pthread", f"-I{SOURCES}"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", program], check=True)
    return program


def on_arm(driver, found):
    request = b"".join(
        struct.pack("<3Q", native.FORMATS[array.dtype.name], array.size, array.nbytes) + array.tobytes()
        for array in found
    )
    return np.frombuffer(subprocess.check_output(["qemu-aarch64", driver], input=request), STATS)


@pytest.mark.parametrize("dtype", C_DTYPES)
def test_the_c_kernel_is_right_on_arm(dtype, driver):
    found = arrays(dtype)
    assert_all_right(on_arm(driver, found), found)


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_long_runs_are_right_on_arm(dtype, driver):
    found = long_arrays(dtype)
    assert_all_right(on_arm(driver, found), found, FLOAT32_SUMS)


def test_the_arm_loop_is_vector_code(driver):
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "--disassemble=scan", driver], text=True)
    on_vectors = set(re.findall(r"\t(\w+)\tv\d+\.(?:4s|2d|16b)", listing))
    assert {"fmin", "fmax", "fmla", "fcvtl", "add", "eor"} <= on_vectors
