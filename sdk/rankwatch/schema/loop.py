"""What a training loop does, event by event. Ranks send these for stretches of steps, not for all."""

from typing import Literal

import msgspec

from rankwatch.schema.records import Record
from rankwatch.schema.tensors import Replicas


class Sample(msgspec.Struct, frozen=True, array_like=True):
    """A few of one optimizer's parameters at one moment: two digests, and the norm of the gradients."""

    weights: int
    gradients: int
    norm: float
    # By a parameter's id: the digest of its gradient, unless that is zero.
    each: dict[int, int] = {}


# By the optimizer's number. One whose gradients a framework keeps elsewhere is left out.
Samples = dict[int, Sample]


class _Event(msgspec.Struct, tag=True, array_like=True):
    pass


class Fetched(_Event):
    """A loader gave a batch."""

    # Numbers the passes of all loaders, and the batches of a pass from 1.
    loader_pass: int
    position: int
    # (digest, shape) of its first few tensors.
    tensors: list[tuple[int, tuple[int, ...]]]
    batch_size: int | None = None
    workers: int = 0
    # Its sampler gives each index once in a pass; and does so in a random order.
    is_once_through: bool = False
    shuffles: bool = False
    # Of a distributed sampler: equal in passes that have the same order.
    order: int | None = None
    # The loader has more batches, and the job seems to take this one by `next(iter(loader))`.
    is_by_next: bool = False
    # Several samples share a row.
    is_packed: bool = False


class Called(_Event):
    """A model ran with gradients on."""

    model: str
    # "eval" if all its modules are, and "mixed" if only some.
    mode: Literal["train", "eval", "mixed"]
    inputs: int | None = None
    inputs_need_gradient: bool = False
    # In "eval": the optimizers that hold its trainable parameters, and a layer that goes by the mode.
    optimizers: list[int] = []
    modal_layer: str = ""
    # The length of its first input.
    rows: int | None = None


class Backward(_Event):
    """It has no samples once many steps in a row have made one pass, from no gradients, and used it."""

    # Of the gradients only.
    before: Samples
    after: Samples


class Clipped(_Event):
    limit: float | None
    # Of the gradients only. Empty after a single backward pass without a loss scaler.
    before: Samples
    # It was given an iterator that had been used up.
    is_spent: bool = False


class Updated(_Event):
    optimizer: int
    # The lowest and the highest of its groups'. None if one is not a plain number.
    rates: tuple[float, float] | None
    before: Sample | None
    # Only its gradients are of after the update.
    after: Sample | None
    # Before a loss scaler took it out of the gradients.
    loss_scale: float | None = None
    # None of all its parameters had a gradient.
    is_empty: bool = False


LoopEvent = Fetched | Called | Backward | Clipped | Updated


class LoopEvents(Record):
    """Of one step, or of a part of a long one."""

    step: int
    events: list[LoopEvent]
    # No event was left out since the rank's last such record.
    follows: bool = False
    # Number -> the optimizer's class, and one parameter of its sample.
    optimizers: dict[int, tuple[str, str]] = {}
    # An event's class name -> the user's file and line that led to it.
    lines: dict[str, str] = {}


class StepDigests(Record):
    """What ranks are compared on in such a step."""

    step: int
    # Of all that loaders gave and models were called with.
    data: int | None = None
    # Generator name -> a digest of its state, at the first forward pass and at the end of the step.
    # A loop that has proved plain leaves out the former.
    random_before: dict[str, int] = {}
    random_after: dict[str, int] = {}
    # That torch's generator was last given.
    seed: int | None = None
    # A loader gave a batch; and the model ran without gradients, as in an evaluation or a rollout.
    has_loader: bool = False
    has_inference: bool = False
    # No wrapper or mesh joins the model to other ranks, whatever mesh an earlier one had.
    is_alone: bool = False
    # Those that training may write, and that nothing of torch's keeps equal among `replicas`.
    buffers: dict[str, int] = {}
    replicas: Replicas | None = None


class Unaveraged(Record):
    """On each step after DistributedDataParallel has let an update go by without averaging."""

    step: int
    since_step: int
    replicas: Replicas
    # A digest of a few weights before this step's update.
    weights: int


class LoneTensors(Record):
    """A digest of each tensor in a table that no wrapper or mesh calls a replica or a shard. 0: all zeros."""

    step: int
    scope: str
    digests: dict[str, int]


class Evaluated(Record):
    """A model ran without gradients, and drew random numbers."""

    step: int
    model: str
    in_train_mode: bool
    modal_layer: str
    # Since its last such run, or since the training began.
    steps_since: int
    line: str = ""


class Unreached(Record):
    """Trainable parameters of modules that a forward pass called, and that no backward pass has reached."""

    step: int
    passes: int
    # Called inside an autograd function, as under reentrant checkpointing, and not again in backward.
    in_function: list[str] = []
    # Called with gradients on, ahead of modules that do get gradients.
    cut_off: list[str] = []


class LostTie(Record):
    """Two names that shared one parameter when the model was built, and do not at its first update."""

    step: int
    names: tuple[str, str]


class CopyMoved(Record):
    """A 16-bit copy of the trained model, which the job writes to and no optimizer holds."""

    step: int
    steps: int
    tensor: str
    dtype: str
    # Of a sample of elements, over those steps: the shares that changed in the model and in the copy.
    model_share: float
    copy_share: float
