"""Jobs that see the GPU, which those of other tests do not.

With `-p rig.simulated_cuda.device`, pytest and these jobs get the simulated device in its place.
"""

import os
import re
import sys
import textwrap

import pytest
import torch

from rig.jobs import Job
from rig.simulated_cuda import IN_CHILDREN, ON_THE_DEVICE

IS_SIMULATED = "rig.simulated_cuda.device" in sys.modules
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
VISIBLE = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"),
    "JAX_PLATFORMS": "cuda",
    "NCCL_SOCKET_IFNAME": "lo",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
EVERY_STEP = {"RANKWATCH_INTERVAL": 1}
EVERYTHING = {**EVERY_STEP, "RANKWATCH_MONITORS": "all", "RANKWATCH_REPLAY_PERCENT": 100}
FOR_COMMANDS = IN_CHILDREN if IS_SIMULATED else {}
OFF = {"RANKWATCH": None}


def needs_real(what):
    return pytest.mark.skipif(IS_SIMULATED, reason=f"the simulated device has no {what}")


def start_on_gpu(folder, body, *args, env=None, **options):
    options |= ON_THE_DEVICE if IS_SIMULATED else {}
    script = "from gpu.training import *\n" + textwrap.dedent(body)
    return Job(folder, script, *args, env={**VISIBLE, **(env or {})}, **options)


def run_on_gpu(folder, body, *args, check=True, frees_early=False, **options):
    """`frees_early`: the job itself frees memory that another stream has read, and orders the two later."""
    job = start_on_gpu(folder, body, *args, **options).wait(check)
    races = re.findall(r"simulated device: (.*)", job.stderr)
    assert [race for race in races if not (frees_early and race.startswith("free"))] == []
    return job
