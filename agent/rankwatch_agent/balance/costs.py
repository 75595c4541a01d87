"""What a model's layers cost. Memory is in MB; time is in any one unit, for one micro-batch."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

NONE, SELECTIVE, COMMUNICATION, BOTH, FULL = "none", "selective", "communication", "both", "full"

# Kind of recomputation -> the share of backward time that it adds, where that was not measured.
ADDED_BACKWARD_SHARE = {NONE: 0.0, SELECTIVE: 0.04, COMMUNICATION: 0.125, BOTH: 0.165, FULL: 0.5}
# The leanest first: frameworks recompute the first layers of a stage.
KIND_ORDER = (FULL, BOTH, COMMUNICATION, SELECTIVE, NONE)
# Settings that count from a stage's first layer cannot give some layers only one of these and others only
# the other, so no plan does.
RIVAL_KINDS = {SELECTIVE: COMMUNICATION, COMMUNICATION: SELECTIVE}

MB = 1 << 20
MAX_LAYERS = 2048


@dataclass(frozen=True)
class Layer:
    """Layers that cost the same are equal, whatever their names."""

    forward: float = 0.0
    backward: float = 0.0
    parameter_mb: float = 0.0
    # By kind of recomputation. A kind that is absent may not be used.
    activation_mb: dict[str, float] = field(default_factory=lambda: {NONE: 0.0})
    added_backward: dict[str, float] = field(default_factory=dict)
    name: str = field(default="", compare=False)

    @classmethod
    def from_total_time(cls, time: float, parameter_mb: float, activation_mb: dict[str, float]) -> "Layer":
        """Backward does two matrix products for each one in forward."""
        return cls(time / 3, time * 2 / 3, parameter_mb, activation_mb)

    def backward_with(self, kind: str) -> float:
        return self.backward + self.added_backward.get(kind, self.backward * ADDED_BACKWARD_SHARE[kind])

    def memory_mb(self, kind: str, micro_batches_held: int) -> float:
        return self.parameter_mb + micro_batches_held * self.activation_mb[kind]

    @property
    def leanest_kind(self) -> str:
        return min(self.activation_mb, key=lambda kind: (self.activation_mb[kind], self.backward_with(kind)))


@dataclass(frozen=True)
class Costs:
    """The head runs on the first stage and the tail on the last; the body is what gets split."""

    head: Layer
    body: list[Layer]
    tail: Layer
    constant_mb: float = 0.0
    time_unit: str = ""
    estimated: bool = False
    # What the reader of a plan should know about these figures.
    notes: list[str] = field(default_factory=list)
    # The layout in which they were measured, where there was one.
    stages: int | None = None
    micro_batches: int | None = None

    @cached_property
    def runs(self) -> list[tuple[Layer, int]]:
        """The body as runs of equal layers, each with its length."""
        return [(layer, len(list(run))) for layer, run in groupby(self.body)]

    @cached_property
    def run_of(self) -> tuple[int, ...]:
        """For each body layer, the index of its run."""
        return tuple(run for run, (_, length) in enumerate(self.runs) for _ in range(length))

    def layer_name(self, index: int) -> str:
        return self.body[index].name or f"layers.{index}"
