"""The tests. Each runs in a process of its own."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

from rankwatch.tensors.known_answer import KnownProduct
from rankwatch_agent.children.preflight import store
from rankwatch_agent.preflight.cluster import StoreAddress
from rankwatch_agent.preflight.results import Check, Device

_MIB = 2**20
_MIN_SAMPLES = 6
# All zeros, all ones and both alternations, for stuck and coupled bits.
_PATTERNS = (0, -1, 0x5555555555555555, ~0x5555555555555555)
_CHUNK_BYTES = 32 * _MIB
_CHECKED_ROWS = 32


def devices(cpu_only: bool) -> list[Device]:
    # The count is NVML's, so GPUs on which CUDA cannot start raise below, and do not pass as a CPU.
    if cpu_only or not torch.cuda.device_count():
        return [Device("cpu", "cpu", _cpu_model())]
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [Device(f"cuda:{index}", f"GPU-{gpu.uuid}", gpu.name) for index, gpu in enumerate(gpus)]


def _cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


def matmul(device: str, dtype: str, seconds: float) -> Check:
    """Whole numbers have an exact answer, but leave most mantissa bits at rest. So the stress uses normal
    inputs: their first product must be near a float64 one, and every later one must have its very bits."""
    kind = getattr(torch, dtype)
    _select(device)
    if device != "cpu" and kind is torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        return Check(status="not_checked", detail="this GPU has no bfloat16")
    # A CPU's product must fit in one time slice to be timed, and most CPUs only emulate the narrow types.
    size = 4096 if device != "cpu" else 256 if kind is torch.float32 else 96
    known = KnownProduct(size)

    def known_answer_error() -> str | None:
        left, right = (torch.from_numpy(side).to(device, kind) for side in (known.left, known.right))
        wrong = known.first_wrong(torch.matmul(left, right).float().cpu().numpy())
        return str(wrong) if wrong else None

    torch.seed()
    left, right = (torch.randn(size, size, device=device).to(kind) for _ in range(2))
    first = torch.matmul(left, right)
    if error := known_answer_error() or _rounding_error(left, right, first):
        return _wrong(error)
    product = torch.empty_like(first)
    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < _MIN_SAMPLES or time.monotonic() < deadline:
        times.append(_timed(lambda: torch.matmul(left, right, out=product), device))
        if error := _difference(product, first):
            return _wrong(f"product {len(times) + 1} of the same inputs differs from the first: {error}")
    # Some faults show only once the chip is hot.
    if error := known_answer_error():
        return _wrong(error)
    rate = 2 * size**3 / min(times) / 1e9
    speed = f"{rate / 1e3:.3g} TFLOP/s" if rate >= 1e3 else f"{rate:.3g} GFLOP/s"
    return _timed_pass(f"{len(times):,} products, {speed}", f"size {size}", times, device)


def _rounding_error(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> str | None:
    size = len(left)
    rows = torch.randint(size, (_CHECKED_ROWS,)).tolist()
    expected = left[rows].cpu().double().numpy() @ right.cpu().double().numpy()
    got = product[rows].cpu().double().numpy()
    # An element is about √size. fp32 may be computed as TF32, whose mantissa is that of fp16.
    tolerance = 16 * max(torch.finfo(product.dtype).eps, 2**-10) * size**0.5
    for row, column in np.argwhere(~(np.abs(got - expected) <= tolerance))[:1]:
        return (
            f"element [{rows[row]}, {column}] is {got[row, column]:g} and should be {expected[row, column]:g}"
        )
    return None


def memory(device: str) -> Check:
    """Everything is written before anything is read, so that a write to a wrong address shows."""
    _select(device)
    if device == "cpu":
        size = min(256 * _MIB, psutil.virtual_memory().available // 4)
    else:
        size = int(torch.cuda.mem_get_info()[0] * 0.9)
    words = _CHUNK_BYTES // 8
    chunks = [
        torch.empty(words, dtype=torch.int64, device=device) for _ in range(max(1, size // _CHUNK_BYTES))
    ]
    offsets, expected = torch.arange(words, device=device), torch.empty_like(chunks[0])

    def content(number: int, pattern: int, addressed: bool) -> torch.Tensor:
        if addressed:
            return torch.add(offsets, number * words, out=expected).bitwise_xor_(pattern)
        return expected.fill_(pattern)

    passes = [(pattern, False) for pattern in _PATTERNS] + [(0, True), (-1, True)]
    for pattern, addressed in passes:
        for number, chunk in enumerate(chunks):
            chunk.copy_(content(number, pattern, addressed))
        for number, chunk in enumerate(chunks):
            if error := _difference(chunk, content(number, pattern, addressed), number * _CHUNK_BYTES):
                return _wrong(error)
    detail = f"{len(passes)} patterns over {len(chunks) * _CHUNK_BYTES // _MIB:,} MiB"
    return Check(status="pass", detail=detail)


def copy(device: str, target: str) -> Check:
    _select(device)
    size = (16 if device == "cpu" else 256) * _MIB
    torch.seed()
    source = torch.empty(size // 8, dtype=torch.int64, device=device).random_(-(2**63), None)
    there = torch.empty(size // 8, dtype=torch.int64, device=target, pin_memory=device != target == "cpu")
    back = torch.empty_like(source)
    times = []
    for _ in range(4 * _MIN_SAMPLES):
        # Otherwise a copy that did nothing would pass from the second time on.
        source.bitwise_not_()
        times.append(_timed(lambda: there.copy_(source), device, target))
        if error := _difference(back.copy_(there), source):
            return _wrong(f"to {target} and back: {error}")
    detail = f"to {target} and back, {size / min(times) / 1e9:.3g} GB/s"
    # Links differ by design, between sockets or with and without NVLink, so only like routes compare.
    return _timed_pass(detail, f"{size} bytes from {device} to {target}", times, device)


def all_reduce(device: str, rank: int, size: int, meeting: str | StoreAddress, timeout_s: float) -> Check:
    """`meeting` is a file for ranks of one node, else a store."""
    _select(device)
    if isinstance(meeting, str):
        if "lo" in psutil.net_if_addrs():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        shared = dist.FileStore(meeting, size)
    else:
        shared = store.connect(meeting, timeout_s)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(
        backend, store=shared, rank=rank, world_size=size, timeout=timedelta(seconds=timeout_s)
    )
    count = (1 if device == "cpu" else 64) * _MIB // 4
    # Every rank draws the same whole numbers, so each knows the exact sum.
    base = torch.randint(-1000, 1000, (count,), generator=torch.Generator().manual_seed(0)).to(
        device, torch.float32
    )
    small = torch.zeros(1, device=device)
    latencies, times, error = [], [], None
    for turn in range(1, 4 * _MIN_SAMPLES):
        values = base * (rank + 1) + turn
        latencies.append(_timed(lambda: dist.all_reduce(small), device))
        times.append(_timed(lambda: dist.all_reduce(values), device))  # noqa: B023
        # The turns go on after an error: leaving would make the peers fail too.
        error = error or _difference(values, base * (size * (size + 1) // 2) + size * turn)
    dist.destroy_process_group()
    if error:
        return _wrong(f"the sum on {device} is wrong: {error}")
    detail = f"{size} ranks, latency {min(latencies) * 1e6:,.0f} µs, {count * 4 / min(times) / 1e9:.3g} GB/s"
    return _timed_pass(detail, f"{count * 4} bytes on {size} ranks", times, device)


def _select(device: str) -> None:
    if device != "cpu":
        torch.cuda.set_device(device)


def _timed(operation: Callable[[], object], *involved: str) -> float:
    def drain() -> None:
        for device in set(involved) - {"cpu"}:
            torch.cuda.synchronize(device)

    drain()
    start = time.perf_counter()
    operation()
    drain()
    return time.perf_counter() - start


def _difference(got: torch.Tensor, expected: torch.Tensor, offset: int = 0) -> str | None:
    """Compares bits, so that NaN and -0.0 are no exceptions."""
    if torch.equal(got.view(torch.int64), expected.view(torch.int64)):
        return None
    ours, theirs = got.view(torch.uint8).flatten(), expected.view(torch.uint8).flatten()
    wrong = (ours != theirs).nonzero().flatten()
    if not len(wrong):
        return "two reads of the same memory disagree"
    first = int(wrong[0])
    return (
        f"byte {offset + first:,} is 0x{int(ours[first]):02x} and should be 0x{int(theirs[first]):02x}"
        f" ({len(wrong):,} wrong)"
    )


def _wrong(detail: str) -> Check:
    return Check(status="fail", fault="wrong", detail=detail)


def _timed_pass(detail: str, workload: str, times: list[float], device: str) -> Check:
    # The later half: caches are warm by then, and a chip that overheats has slowed down.
    settled = times[len(times) // 2 :]
    threads = f", {torch.get_num_threads()} threads" if device == "cpu" else ""
    return Check(
        status="pass",
        detail=detail,
        workload=f"{workload}{threads}, torch {torch.__version__}",
        seconds=min(settled),
        noise_seconds=statistics.median(settled) - min(settled),
    )
