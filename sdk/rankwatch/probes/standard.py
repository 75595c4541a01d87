"""The probes of every process, in the order in which they are called."""

from rankwatch.probes.controls import Controls
from rankwatch.probes.environment import EnvironmentProbe
from rankwatch.probes.gradients import Gradients
from rankwatch.probes.idle_parameters import IdleParameters
from rankwatch.probes.inputs import Inputs
from rankwatch.probes.job_spans import JobSpans
from rankwatch.probes.lost_time import LostTime
from rankwatch.probes.progress import Progress
from rankwatch.probes.saves import Saves
from rankwatch.probes.weights import OptimizerState, Weights
from rankwatch.session.recorder import Recorder

CHECKS = (
    Weights,
    OptimizerState,
    IdleParameters,
    Gradients,
    EnvironmentProbe,
    Inputs,
    LostTime,
    Saves,
    Controls,
    JobSpans,
)


def install_probes(recorder: Recorder) -> None:
    recorder.add_probes("checks", CHECKS)
    # A step counts as done only after its checks.
    recorder.add_probes("last", [Progress])
