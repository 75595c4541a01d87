"""A CUDA device for a CPU-only torch. A process gets it by importing `device` before torch.

It has real pointers, the real autograd thread, and streams and events on a virtual clock. It has no caching
allocator, graph capture, NCCL or Inductor, and the C kernel stands in for the Triton programs.
"""

import hashlib
import sys
from importlib.metadata import version
from pathlib import Path

from rig.jobs import REPO

# For `Job`: its ranks then have the device.
ON_THE_DEVICE = {
    "warm": (sys.executable, "rig.simulated_cuda.device", "torch", "torch._dynamo"),
    "torch": False,
}


def library():
    """Where scripts/install/frameworks-simulated-cuda.sh puts it."""
    source = b"".join((Path(__file__).parent / name).read_bytes() for name in ("device.cpp", "timeline.h"))
    return REPO / ".tools/simulated-cuda" / f"{version('torch')}-{hashlib.sha256(source).hexdigest()[:12]}.so"
