"""`run.py NAME...` trains each in turn, and prints the number of its training. `NAME:BUG` has a bug."""

import gc
import json
import os
import sys

import torch.distributed as dist

sys.path.insert(0, os.path.dirname(__file__))

import healthy
import reported
import siblings

from rankwatch.startup import session

if "RANK" in os.environ:
    dist.init_process_group("gloo")
gc.freeze()
trainings = {}
for case in sys.argv[1:]:
    name, _, bad = case.partition(":")
    if hasattr(healthy, name):
        getattr(healthy, name)()
    else:
        (getattr(reported, name, None) or getattr(siblings, name))(bad == "bad" or bad or False)
    trainings[case] = session().training
    gc.collect()
print(json.dumps(trainings), flush=True)
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
