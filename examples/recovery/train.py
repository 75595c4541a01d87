"""A job that goes on from its last good save, and ends with the same bits as if it had never stopped.

    RANKWATCH=1 RANKWATCH_HALT=critical torchrun --standalone --nproc-per-node 2 --max-restarts 2 \
        examples/recovery/train.py checkpoints

Put with_fault.py in this script's place to see it recover.
"""

import argparse
import hashlib
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

from rankwatch import checkpoint

CONTEXT, WIDTH = 8, 64


def join_ranks(device: torch.device) -> None:
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that are gone.
    fresh = dist.PrefixStore(f"restart-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=world_size)


def last_good_save(folder: Path) -> str | None:
    """Rank 0 chooses for all. With `run`, a save that is intact but may hold a fault is passed over."""
    chosen = [None]
    if dist.get_rank() == 0:
        run = Path(os.environ.get("RANKWATCH_DIR", "rankwatch-runs"), os.environ.get("RANKWATCH_RUN_ID", ""))
        folder.mkdir(parents=True, exist_ok=True)
        chosen = [checkpoint.latest(folder, run=run).path]
        print(f"starting from {chosen[0] or 'scratch'}", flush=True)
    dist.broadcast_object_list(chosen)
    return chosen[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=256)
    arguments = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    join_ranks(device)

    torch.manual_seed(0)
    layers = (nn.Embedding(256, WIDTH // CONTEXT), nn.Flatten(), nn.Linear(WIDTH, WIDTH), nn.GELU())
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    first_step = 0
    if path := last_good_save(arguments.checkpoints):
        state = torch.load(path, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_step = state["step"]
    # Otherwise it regroups the gradients after its first step, and a resumed job adds them in another order.
    replicated = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
    windows = text.unfold(0, CONTEXT + 1, 1)
    for step in range(first_step, arguments.steps):
        # What is random follows from the step, so the save needs no state for it.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = windows[torch.randint(len(windows), (arguments.batch_size,))].to(device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(replicated(batch[:, :-1]), batch[:, -1]).backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step + 1) % arguments.save_every == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
            torch.save(state, arguments.checkpoints / f"step-{step + 1}.pt")

    bits = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    # If the wrapper outlives the group, gloo's threads are joined under the GIL, which they may need.
    del replicated
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"final weights {hashlib.sha256(bits).hexdigest()[:16]}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
