"""DistributedDataParallel, as a wrapper and as the composable `replicate`."""

from types import ModuleType

import torch
from torch import nn

from rankwatch.frameworks.torch.layout import Layout, Place
from rankwatch.frameworks.torch.replicas import Ranks, axis_of, ranks_of
from rankwatch.schema.records import Axis

PART = "the DDP adapter"
# With these communication hooks, ranks drift apart by design.
_DRIFTING_HOOKS = ("post_localSGD_hook", "noop_hook")


class DdpLayout(Layout):
    def __init__(self, wrapper: nn.Module) -> None:
        super().__init__(wrapper)
        self._ranks = ranks_of(wrapper.process_group)

    def synchronised_ranks(self) -> Ranks:
        hooks = getattr(self.wrapper, "_comm_hooks", ())
        return (
            () if any(getattr(hook, "__name__", "") in _DRIFTING_HOOKS for hook, _ in hooks) else self._ranks
        )

    def replica_ranks(self, place: Place, parameter: torch.Tensor) -> Ranks:
        ignored = self.wrapper.parameters_to_ignore
        # The wrapper's names start at its own module, which need not be the outermost.
        is_ignored = any(f".{place.name}".endswith(f".{name}") for name in ignored)
        return () if is_ignored else self.synchronised_ranks()

    def data_ranks(self) -> Ranks:
        return self._ranks

    def is_shard(self, place: Place, parameter: torch.Tensor) -> bool:
        # Between passes, the wrapper swaps each DTensor of tensor parallelism for its local part.
        spec = getattr(parameter, "_st_info", None)
        return spec is not None and not all(placement.is_replicate() for placement in spec.placements)

    def axes(self) -> dict[str, Axis]:
        return {"data": axis_of(self._ranks)}


class _ReplicateLayout(DdpLayout):
    def __init__(self, wrapper: nn.Module, ignored_ids: set[int]) -> None:
        super().__init__(wrapper)
        self._ignored_ids = ignored_ids

    def replica_ranks(self, place: Place, parameter: torch.Tensor) -> Ranks:
        return () if id(parameter) in self._ignored_ids else self.synchronised_ranks()


def ddp_layout(module: nn.Module, _outer: Layout) -> Layout | None:
    return DdpLayout(module) if isinstance(module, nn.parallel.DistributedDataParallel) else None


def replicate_layout(composable: ModuleType, module: nn.Module, _outer: Layout) -> Layout | None:
    """`replicate` keeps a wrapper of its own out of sight, from the first forward pass on."""
    if not isinstance(module, composable.DDP):
        return None
    state = composable.replicate.state(module)
    if not state.has_initialized:
        return None
    synchronised = {id(parameter) for parameter in state._param_list}
    return _ReplicateLayout(state._ddp, {id(each) for each in module.parameters()} - synchronised)
