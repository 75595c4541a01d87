"""Runs train.py with a fault on the last rank at step 13. The first argument says which.

flip: one bit of a weight changes, in the first attempt only, as on a faulty device.
nan: the batch gives a NaN, in every attempt, as bad data does.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

STEP = 13
# Checks keep to a share of the step time. This model's own steps are too short to pay for one each.
STEP_SECONDS = 0.4
fault = sys.argv.pop(1)
is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
has_restarted = any(int(os.environ.get(f"{by}_RESTART_COUNT", 0)) for by in ("TORCHELASTIC", "SLURM"))
will_flip = fault == "flip" and not has_restarted
updates = 0


def count_updates(optimizer: torch.optim.Optimizer, *_: object) -> None:
    global updates
    updates = int(next(iter(optimizer.state.values()))["step"])


def strike(module: torch.nn.Module, _: object, output: torch.Tensor) -> torch.Tensor | None:
    if updates != STEP or not isinstance(module, torch.nn.Embedding):
        return None
    if will_flip:
        # Behind torch's back, as faulty memory would.
        module.weight.data.view(-1).view(torch.int32)[1234] ^= 1 << 3
    return output * torch.nan if fault == "nan" else None


if fault not in ("flip", "nan"):
    sys.exit(__doc__)
if will_flip:
    register_optimizer_step_post_hook(lambda *_: time.sleep(STEP_SECONDS))
if is_last_rank:
    register_optimizer_step_post_hook(count_updates)
    register_module_forward_hook(strike)
runpy.run_path(str(Path(__file__).with_name("train.py")), run_name="__main__")
