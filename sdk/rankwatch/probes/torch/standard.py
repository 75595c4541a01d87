"""The probes of a torch process, in the order in which they are called."""

from rankwatch.monitoring import monitoring
from rankwatch.probe import Probe
from rankwatch.probes.torch.adam_bound import AdamBound
from rankwatch.probes.torch.all_local_gradients import AllLocalGradients
from rankwatch.probes.torch.canary import Canary
from rankwatch.probes.torch.distributed_saves import DistributedCheckpoints
from rankwatch.probes.torch.final_weights import FinalWeights
from rankwatch.probes.torch.gpu import Gpu
from rankwatch.probes.torch.gpu_identity import GpuIdentity
from rankwatch.probes.torch.live_settings import LiveSettings
from rankwatch.probes.torch.local_gradients import LocalGradients
from rankwatch.probes.torch.repeated_work import RepeatedWork
from rankwatch.probes.torch.saves import TorchFiles
from rankwatch.probes.torch.topology import Topology
from rankwatch.session import Session
from rankwatch.settings.profile import PROFILE

PROBES = (
    AdamBound,
    Gpu,
    GpuIdentity,
    Canary,
    LiveSettings,
    LocalGradients,
    RepeatedWork,
    DistributedCheckpoints,
    TorchFiles,
    AllLocalGradients,
    FinalWeights,
)


def install_probes(session: Session) -> None:
    # Before any probe reads a tensor.
    session.add_probes("adapter", [Topology])
    session.add_probes("framework", PROBES)
    monitoring(session).offer(_monitors)
    if session.settings[PROFILE]:
        from rankwatch.probes.torch.layers.profiler import Profiler

        session.add_probes("monitors", [Profiler])


def _monitors() -> list[type[Probe]]:
    from rankwatch.probes.torch.monitors.activations import Activations
    from rankwatch.probes.torch.monitors.collectives import Collectives
    from rankwatch.probes.torch.monitors.unreduced_gradients import UnreducedGradients
    from rankwatch.probes.torch.monitors.update_ratio import UpdateRatio

    return [Collectives, Activations, UnreducedGradients, UpdateRatio]
