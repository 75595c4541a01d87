"""The PyTorch adapter. Adapters of frameworks built on torch reach it through `adapter(session)`."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING

from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import when_imported
from rankwatch.session.session import Session

if TYPE_CHECKING:
    from rankwatch.frameworks.torch.training import TorchTraining


def install(session: Session) -> None:
    from rankwatch.frameworks.torch import ddp, discovery, fsdp, pipelining
    from rankwatch.frameworks.torch.probes.standard import install_probes
    from rankwatch.frameworks.torch.runtime import TorchRuntime

    def follow_replicate(composable: ModuleType) -> None:
        discovery.layout_makers.append(guarded(ddp.PART)(functools.partial(ddp.replicate_layout, composable)))

    session.use_runtime(TorchRuntime())
    adapter(session)
    for module, part, follow in (
        ("fsdp", fsdp.PART, functools.partial(fsdp.follow_fsdp, session)),
        ("pipelining", pipelining.PART, functools.partial(pipelining.follow_pipelining, session)),
        ("_composable.replicate", ddp.PART, follow_replicate),
    ):
        when_imported(f"torch.distributed.{module}", part, follow)
    install_probes(session)


@functools.cache
def adapter(session: Session) -> "TorchTraining":
    from rankwatch.frameworks.torch.training import TorchTraining

    return TorchTraining(session)
