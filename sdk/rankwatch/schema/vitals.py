"""A run's vital signs: how much work it does, how fast, and in how much memory."""

from rankwatch.schema.catalogue import Metric
from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.records import Record
from rankwatch.schema.steps import StepRecord


class Capacity(Record):
    """What a rank's process and device can do at most. None: unknown, or without a limit of its own."""

    peak_flops: float | None = None
    # The resident size at which the process would reach its `ulimit -v`.
    host_bytes: int | None = None
    device_bytes: int | None = None


class FlopEstimate:
    """FLOPs are counted on some steps of a rank. The others are scaled by the size of their input."""

    def __init__(self) -> None:
        self._counted: StepFlops | None = None
        self._flops: float | None = None
        self._elements: int | None = None

    def add(self, counted: StepFlops) -> None:
        """It comes just before its step's record."""
        if not counted.with_evaluation:
            self._counted = counted

    def of(self, record: StepRecord) -> float | None:
        """Takes the steps in order."""
        if self._counted and self._counted.step == record.step:
            self._flops, self._elements = self._counted.flops, record.input_elements
        if self._flops and self._elements and record.input_elements:
            return self._flops * record.input_elements / self._elements
        return self._flops


SAMPLES = Metric("rankwatch.train.samples", "counter", "{sample}", "Samples that the rank has trained on.")
TOKENS = Metric(
    "rankwatch.train.tokens", "counter", "{token}", "Tokens that the rank has trained on, padding included."
)
FLOPS = Metric(
    "rankwatch.train.flops",
    "counter",
    "{flop}",
    "FLOPs of the rank's products, attention and convolutions, recomputation included.",
)
UTILIZATION = Metric(
    "rankwatch.train.utilization",
    "gauge",
    "1",
    "FLOP/s of the latest steps over the device's peak, if known.",
)
MEMORY = Metric(
    "rankwatch.train.memory",
    "gauge",
    "By",
    "Between steps: the rank's resident `host` memory, and the tensors on its `device`.",
    ("place",),
)
