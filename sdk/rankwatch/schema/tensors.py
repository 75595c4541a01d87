"""Per-tensor figures: the packed table, the names that it refers to, and their metrics."""

import msgspec
import numpy as np

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.records import Record

# What a kernel gives for one tensor. The four statistics are over finite values; where there are none,
# min, max and mean are NaN and the norm is 0. `fingerprint` is S0, S1, S2 and X.
STATS = np.dtype(
    [
        ("count", "<u8"),
        ("min", "<f8"),
        ("max", "<f8"),
        ("mean", "<f8"),
        ("norm", "<f8"),
        ("nans", "<u8"),
        ("infs", "<u8"),
        ("zeros", "<u8"),
        ("fingerprint", "<u8", (4,)),
    ]
)
STATISTICS = ("min", "max", "mean", "norm", "nans", "infs", "zeros")

# Scopes: what a table measured. Weights are read just before step i's update and just after it.
WEIGHT_BEFORE = "weight_before"
WEIGHT_AFTER = "weight_after"
# The weights as the process exits; the step is the number of steps done.
WEIGHT_FINAL = "weight_final"
# The weights as a save under RANKWATCH_HALT finds them; the step is the number of updates done.
WEIGHT_SAVED = "weight_saved"
# After the reduction across ranks, and after any clipping.
GRADIENT = "gradient"
# Optimizer state, read at the same moments as the weights. Names are "<parameter>:<key>".
STATE_BEFORE = "state_before"
STATE_AFTER = "state_after"


class Replicas(msgspec.Struct, frozen=True):
    """The ranks that must hold the same bits of a tensor. All members use the same `name`."""

    name: str
    size: int


class TensorInfo(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    dtype: str  # as numpy and ml_dtypes spell it: "float32", "bfloat16"
    shape: tuple[int, ...]  # of the part that this rank holds
    replicas: Replicas | None = None
    shard: bool = False
    # For a shard that is one flat run of the whole tensor: the flat index of its first element.
    offset: int | None = None


class TensorNames(Record):
    """Gives `tensors` the ids `first`, `first + 1`, ... on this rank. An id never changes its meaning."""

    first: int
    tensors: list[TensorInfo]


class TensorTable(Record):
    """Figures of some tensors at one moment. A step may have several tables of one scope."""

    step: int
    scope: str
    time_ns: int
    packed_ids: bytes
    packed_stats: bytes
    # The framework's count of in-place writes to each tensor; empty where it keeps none.
    packed_versions: bytes = b""
    micro_batch: int | None = None

    def __post_init__(self) -> None:
        rows, rest = divmod(len(self.packed_ids), 4)
        if rest or len(self.packed_stats) != rows * STATS.itemsize:
            raise ValueError("a tensor table's ids and rows differ in number")
        if len(self.packed_versions) not in (0, rows * 8):
            raise ValueError("a tensor table's ids and versions differ in number")

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(self.packed_ids, "<u4")

    @property
    def stats(self) -> np.ndarray:
        return np.frombuffer(self.packed_stats, STATS)

    @property
    def versions(self) -> np.ndarray:
        return np.frombuffer(self.packed_versions, "<i8")


class ReplicaReport(Record):
    """The fingerprints that `ranks`, all of one replica group, agree on at one moment of a step."""

    step: int
    replicas: Replicas
    ranks: list[int]
    tensors: list[TensorInfo]
    packed_fingerprints: bytes
    final: bool = False
    # WEIGHT_BEFORE, GRADIENT, or WEIGHT_AFTER for the update that led to `step`.
    scope: str = WEIGHT_BEFORE
    # A hash of `tensors`.
    layout: bytes = b""
    # Of gradients only.
    packed_norms: bytes = b""

    def __post_init__(self) -> None:
        if len(self.packed_fingerprints) != len(self.tensors) * 32:
            raise ValueError("a replica report's tensors and fingerprints differ in number")
        if len(self.packed_norms) != len(self.tensors) * 8 * (self.scope == GRADIENT):
            raise ValueError("a replica report's tensors and norms differ in number")

    @property
    def norms(self) -> np.ndarray:
        return np.frombuffer(self.packed_norms, "<f8")

    @property
    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self.packed_fingerprints, "<u8").reshape(-1, 4)


class UnusedWrapper(Record):
    """The wrapper that should keep these replicas equal had not run by the first update."""

    replicas: Replicas


class NonFiniteTensors(Record):
    """The first names in one table that hold NaN or infinity, in the table's order."""

    step: int
    scope: str
    with_nans: list[str]
    with_only_infinities: list[str]


TENSOR_METRICS = {
    statistic: Metric(f"rankwatch.tensor.{statistic}", "gauge", unit, description, ("tensor", "scope"))
    for statistic, unit, description in [
        ("min", "", "Smallest finite value."),
        ("max", "", "Largest finite value."),
        ("mean", "", "Mean of the finite values."),
        ("norm", "", "L2 norm of the finite values."),
        ("nans", "{element}", "NaN elements."),
        ("infs", "{element}", "Infinite elements."),
        ("zeros", "{element}", "Elements equal to zero."),
    ]
}
