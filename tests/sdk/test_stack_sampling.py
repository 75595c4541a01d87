"""Which line of a sampled stack stands for it."""

from rankwatch.probes.stack_sampling import _telling_frame
from rankwatch.schema.liveness import Frame

LIBRARIES = "/env/lib/python3.11/site-packages"
TORCH = Frame(f"{LIBRARIES}/torch/nn/functional.py", 1, "pad")
COLLATOR = Frame(f"{LIBRARIES}/transformers/data/data_collator.py", 2, "torch_call")
TRAINER = Frame(f"{LIBRARIES}/transformers/trainer.py", 3, "train")
CALLBACK, MAIN = Frame("/job/train.py", 4, "on_step_end"), Frame("/job/train.py", 5, "main")


def test_it_is_the_users_unless_that_only_starts_a_trainer():
    assert _telling_frame([TORCH, COLLATOR, MAIN]) == MAIN
    assert _telling_frame([TORCH, CALLBACK, TRAINER, MAIN]) == CALLBACK
    assert _telling_frame([TORCH, COLLATOR, TRAINER, MAIN]) == COLLATOR
