"""A CUDA device for a CPU-only torch. A process gets it by importing `device` before torch.

It has real pointers, the real autograd thread, and streams and events on a virtual clock. It has no caching
allocator, graph capture or Inductor. Gloo stands in for NCCL, and the C kernel for the Triton programs.
"""

import hashlib
import sys
from importlib.metadata import version
from pathlib import Path

from rig.jobs import REPO, TESTS

# For `Job`: its ranks then have the device.
ON_THE_DEVICE = {
    "warm": (sys.executable, "rig.simulated_cuda.device", "torch", "torch._dynamo"),
    "torch": False,
}
# For a `rankwatch` command: its child processes then have the device.
IN_CHILDREN = {"PYTHONPATH": f"{Path(__file__).parent / 'site'}:{TESTS}"}


def library():
    """Where scripts/install/frameworks-simulated-cuda.sh puts it."""
    source = b"".join((Path(__file__).parent / name).read_bytes() for name in ("device.cpp", "timeline.h"))
    return REPO / ".tools/simulated-cuda" / f"{version('torch')}-{hashlib.sha256(source).hexdigest()[:12]}.so"
