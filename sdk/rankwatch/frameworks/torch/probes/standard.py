"""The probes of a torch process, in the order in which they are called."""

from rankwatch.frameworks.torch.probes.adam_bound import AdamBound
from rankwatch.frameworks.torch.probes.all_local_gradients import AllLocalGradients
from rankwatch.frameworks.torch.probes.canary import Canary
from rankwatch.frameworks.torch.probes.causes.micro_batches import MicroBatches
from rankwatch.frameworks.torch.probes.device_memory import DeviceMemory
from rankwatch.frameworks.torch.probes.distributed_saves import DistributedCheckpoints
from rankwatch.frameworks.torch.probes.final_weights import FinalWeights
from rankwatch.frameworks.torch.probes.gpu import Gpu
from rankwatch.frameworks.torch.probes.gpu_identity import GpuIdentity
from rankwatch.frameworks.torch.probes.live_settings import LiveSettings
from rankwatch.frameworks.torch.probes.local_gradients import LocalGradients
from rankwatch.frameworks.torch.probes.operator_replay import OperatorReplay
from rankwatch.frameworks.torch.probes.repeated_work import RepeatedWork
from rankwatch.frameworks.torch.probes.saves import TorchFiles
from rankwatch.frameworks.torch.probes.topology import Topology
from rankwatch.probes.monitoring import monitoring
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.settings.profile import PROFILE

PROBES = (
    AdamBound,
    Gpu,
    GpuIdentity,
    Canary,
    LiveSettings,
    LocalGradients,
    MicroBatches,
    DeviceMemory,
    RepeatedWork,
    OperatorReplay,
    DistributedCheckpoints,
    TorchFiles,
    AllLocalGradients,
    FinalWeights,
)


def install_probes(recorder: Recorder) -> None:
    # Before any probe reads a tensor.
    recorder.add_probes("adapter", [Topology])
    recorder.add_probes("framework", PROBES)
    monitoring(recorder).offer(_monitors)
    if recorder.settings[PROFILE]:
        from rankwatch.frameworks.torch.probes.layers.profiler import Profiler

        recorder.add_probes("monitors", [Profiler])


def _monitors() -> list[type[Probe]]:
    from rankwatch.frameworks.torch.probes.monitors.activations import Activations
    from rankwatch.frameworks.torch.probes.monitors.collectives import Collectives
    from rankwatch.frameworks.torch.probes.monitors.unreduced_gradients import UnreducedGradients
    from rankwatch.frameworks.torch.probes.monitors.update_ratio import UpdateRatio

    return [Collectives, Activations, UnreducedGradients, UpdateRatio]
