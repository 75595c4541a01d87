"""What the tests of watched jobs share."""

import os
import textwrap

from rankwatch.schema.checkpoints import CheckpointChecked

PRELUDE = """
import os, shutil, sys, threading, time, warnings
import safetensors.torch as st
from rig.training import *

warnings.simplefilter("ignore")
model, called, optimizer = set_up()
done = 0

def train(steps=1):
    global done
    for _ in range(steps):
        train_step(called, optimizer, *batch(done))
        done += 1
"""


def script(body):
    return PRELUDE + textwrap.dedent(body)


def checks(job):
    """By operation and file name."""
    found = (record for _, record in job.run.records(CheckpointChecked))
    return {(one.operation, os.path.basename(one.path)): one for one in found}
