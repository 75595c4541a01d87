"""What the integrity checks record beyond weights, gradients and optimizer state."""

from typing import Literal

import msgspec
import numpy as np

from rankwatch.schema.records import Record

# Scopes of tables.
# Every gradient of a checked step, before any reduction across ranks.
LOCAL_GRADIENT = "local_gradient"
# The gradients of parameters that no optimizer holds.
UNAPPLIED_GRADIENT = "unapplied_gradient"
# m / √v of Adam, element by element, in units of its bound for the betas in use.
MOMENT_BOUND = "moment_bound"

# The keys of optimizer state that have a meaning for the checks.
FIRST_MOMENT, SECOND_MOMENT, STEP_COUNTER = "exp_avg", "exp_avg_sq", "step"


class Outcome(msgspec.Struct, frozen=True):
    """One result of a computation that was made twice."""

    fingerprint: tuple[int, int, int, int]
    count: int
    norm: float
    non_finite: int

    @classmethod
    def of(cls, row: np.void) -> "Outcome":
        """From a row of a table."""
        non_finite = int(row["nans"] + row["infs"])
        return cls(tuple(row["fingerprint"].tolist()), int(row["count"]), float(row["norm"]), non_finite)


class Comparison(msgspec.Struct, omit_defaults=True):
    module: str
    # "output0", or "gradient of weight".
    what: str
    dtype: str
    # Comparisons with the same key are repeatable, or not, together.
    calibration_key: str
    # The first result and the second, when their bits differ.
    differing: tuple[Outcome, Outcome] | None = None


class Repeats(Record):
    """The computations of one step that were made twice, in the order of the second time."""

    step: int
    # "replay" is in runs from when modules were replayed; operators give `Replays`.
    check: Literal["recomputation", "replay"]
    comparisons: list[Comparison]


class Difference(msgspec.Struct, omit_defaults=True):
    """Two results of one operator on the same inputs."""

    first: Outcome
    second: Outcome
    # Of the results.
    dtype: str
    module: str = ""
    in_backward: bool = False
    # Both are of a block of the job's product. Otherwise the first is the one that the job went on with.
    is_block: bool = False


class ReplayedKernel(msgspec.Struct, omit_defaults=True):
    """The replays of one operator, dtype and shape. They are repeatable, or not, together."""

    operator: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    agreed: int = 0
    differed: int = 0
    # The first few.
    differences: list[Difference] = []


class Replays(Record):
    """The operators of one step that were run twice."""

    step: int
    device: str
    kernels: list[ReplayedKernel]
    # Every call of the step was replayed in full.
    is_whole: bool = False


class StepFlops(Record):
    """The FLOPs of a rank's products, attention and convolutions in one step, recomputation included."""

    step: int
    flops: float
    # The parts of `flops` that are fused attention, and that replay could run again in full.
    attention: float = 0.0
    replayable: float = 0.0
    # The model also ran without gradients during the step, and that work is included.
    with_evaluation: bool = False


class LocalGradientNorm(Record):
    """Over all of a rank's gradients before any reduction, without any loss scale."""

    step: int
    norm: float
    largest: str


class RestingParameters(Record):
    """The parameters whose learning rate is zero on this checked step."""

    step: int
    names: list[str]


class CanaryResult(Record):
    """A matrix product with a known answer."""

    device: str
    dtype: str
    # The first wrong element, in words; None if all were right.
    wrong: str | None = None


class Limits(Record):
    """The absolute limits that the user has set for this rank from here on."""

    gradient_norm: float | None = None
    magnitude: float | None = None


class CheckBeforeSave(Record):
    """The rank has just reported its weights for `step`, and waits for the verdict before it saves."""

    step: int
