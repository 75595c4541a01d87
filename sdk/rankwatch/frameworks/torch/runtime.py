"""What torch's compiler and process groups say about where a rank's time goes."""

import sys
from collections.abc import Iterable

from rankwatch.frameworks.torch.flight_recorder import FlightRecorder
from rankwatch.frameworks.torch.replicas import in_process_group
from rankwatch.liveness.runtime import Runtime
from rankwatch.schema.liveness import Collective

_COLLECTIVES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/_functional_collectives.py")
_OPERATOR_CALL = "/torch/_ops.py"


class TorchRuntime(Runtime):
    def __init__(self) -> None:
        self._recorder = FlightRecorder()

    def compile_ns(self) -> int:
        # Read from the compiler's own totals: its callbacks are dropped by `torch.compiler.reset`.
        totals = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", {})
        return totals.get("entire_frame_compile", 0) + totals.get("entire_backward_compile", 0)

    def collectives(self) -> list[Collective] | None:
        return self._recorder.places()

    def is_in_collective(self, files: Iterable[str]) -> bool:
        return next((file for file in files if not file.endswith(_OPERATOR_CALL)), "").endswith(_COLLECTIVES)

    def collective_timeout_s(self) -> float | None:
        if not in_process_group():
            return None
        try:
            group = sys.modules["torch.distributed"].group.WORLD
            timeouts = [group._get_backend(kind).options._timeout for kind in group._device_types]
            return min(timeouts).total_seconds()
        except (AttributeError, RuntimeError, ValueError):
            # Only the built-in backends tell.
            return None
