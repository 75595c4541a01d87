"""What each type of record is worth keeping for."""

from rankwatch.schema.agent import PackedSteps
from rankwatch.schema.causes import StackSamples
from rankwatch.schema.environment import StepInputs
from rankwatch.schema.hardware import GpuHealth, Headroom
from rankwatch.schema.integrity import LocalGradientNorm, Repeats, RestingParameters
from rankwatch.schema.loop import Evaluated, LoopEvents, StepDigests
from rankwatch.schema.records import Coverage, Event, Reading, Record, Span
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorTable

# They come every few steps or seconds, and once they are judged a sample of them will do.
PERIODIC: tuple[type[Record], ...] = (
    Coverage,
    Evaluated,
    GpuHealth,
    Headroom,
    LocalGradientNorm,
    LoopEvents,
    Reading,
    Repeats,
    RestingParameters,
    StackSamples,
    StepDigests,
    StepInputs,
)
# They grow with the number of steps. All others, such as saves and names, tell the run's history.
BULK: tuple[type[Record], ...] = (*PERIODIC, StepRecord, PackedSteps, TensorTable, Span, Event)
