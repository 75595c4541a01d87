"""The demo's training job. It uses nothing of rankwatch: it is watched as any other job is."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import OrderedDict
from multiprocessing.connection import wait
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

RANKS, STEPS, CONTEXT, BATCH, WIDTH = 3, 32, 8, 1024, 96
# The default budget is a share of the step, and a toy's step is far shorter than a real job's. So it waits.
PAUSE_S = 0.25
FAULTY_RANK, FAULTY_STEP, FAULTY_TENSOR, FAULTY_ELEMENT, FAULTY_BIT = 1, 27, "blocks.1.fc.weight", 1234, 3


def make_model() -> nn.Module:
    """Predicts a byte of text from the few before it."""

    def named(**layers: nn.Module) -> nn.Module:
        return nn.Sequential(OrderedDict(layers))

    blocks = (named(norm=nn.LayerNorm(WIDTH), fc=nn.Linear(WIDTH, WIDTH), gelu=nn.GELU()) for _ in range(3))
    return named(
        tokens=nn.Embedding(256, WIDTH // CONTEXT),
        join=nn.Flatten(),
        blocks=nn.Sequential(*blocks),
        head=nn.Linear(WIDTH, 256),
    )


def train(rank: int, store_file: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store_file}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = make_model()
    replicated = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(replicated.parameters(), lr=3e-3)
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
    windows = text.unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(1 + rank)

    for step in range(STEPS):
        if (rank, step) == (FAULTY_RANK, FAULTY_STEP):
            flip_bit(model.get_parameter(FAULTY_TENSOR))
        batch = windows[torch.randint(len(windows), (BATCH,))]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(replicated(batch[:, :-1]), batch[:, -1])
        loss.backward()
        # The same on all ranks: one that padded its own step to a length would stay late for good.
        time.sleep(PAUSE_S)
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def flip_bit(weight: torch.Tensor) -> None:
    """Behind torch's back, as faulty memory would."""
    values = weight.data.view(-1)
    before = values[FAULTY_ELEMENT].item()
    values.view(torch.int32)[FAULTY_ELEMENT] ^= 1 << FAULTY_BIT
    print(
        f"step {FAULTY_STEP}  the demo flips bit {FAULTY_BIT} of {FAULTY_TENSOR}[{FAULTY_ELEMENT}] on rank "
        f"{FAULTY_RANK}: {before:.9f} becomes {values[FAULTY_ELEMENT].item():.9f}",
        flush=True,
    )


def main() -> int:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Imported once here, and not by each rank as it makes its optimizer.
    __import__("torch._dynamo")
    start = multiprocessing.get_context("fork").Process
    with tempfile.TemporaryDirectory() as folder:
        running = [start(target=train, args=(rank, f"{folder}/store"), daemon=True) for rank in range(RANKS)]
        for process in running:
            process.start()
        while running:
            wait([process.sentinel for process in running])
            if any(process.exitcode for process in running):
                return 1
            running = [process for process in running if process.exitcode != 0]
    return 0


if __name__ == "__main__":
    sys.exit(main())
