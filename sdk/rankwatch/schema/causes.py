"""What leads from an alarm to its cause: the origin of a NaN, a step's samples, and where time goes."""

from typing import Literal

import msgspec

from rankwatch.schema.liveness import Frame
from rankwatch.schema.records import Record

# In the run folder.
BATCHES_FOLDER = "batches"


class NonFiniteOrigin(msgspec.Struct, omit_defaults=True):
    """Where a rank's step first held a NaN or an infinity. None: it is not known."""

    # Counts the step's backward passes from 0.
    micro_batch: int
    # batch: in what the model or the loss was given. loss: past the last module that has weights.
    arose_in: Literal["batch", "forward", "loss", "backward"]
    # One of the model's repeated blocks, and the innermost module that is known to hold the origin.
    block: str | None = None
    module: str | None = None
    # The nearest modules on either side, in the order of the pass.
    after: str | None = None
    before: str | None = None
    inputs_finite: bool | None = None
    weights_finite: bool | None = None
    # The batch's tensor or the weight that is not finite.
    tensor: str | None = None
    # In backward: the weight nearest the origin whose gradient is not finite.
    gradient: str | None = None
    compiled_whole: bool = False


class MicroBatch(msgspec.Struct, omit_defaults=True):
    number: int
    # Counts from 0 the batches of this pass over the loader or, with no loader, the training's micro-batches.
    position: int
    from_loader: bool = False
    # What the loader's sampler gave, where that is whole numbers.
    indices: list[int] = []
    loss: float | None = None


class Place(msgspec.Struct, array_like=True):
    # Empty between the phases.
    phase: str
    frame: Frame
    samples: int


class StackSamples(Record):
    """Where the training thread stood at even intervals, from `first_step` to `step`."""

    first_step: int
    step: int
    samples: int
    # Those inside a call that waits for other ranks.
    waiting: int
    # The commonest of the others, by their innermost line outside libraries.
    places: list[Place]
