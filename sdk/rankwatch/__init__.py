"""OpenTelemetry for ML training. Set `RANKWATCH=1` on a job; none of this API is needed for that.

The names in `__all__` are the public API. Every other module and name is private.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from rankwatch.safety import guard, patching

if TYPE_CHECKING:
    from rankwatch import checkpoint
    from rankwatch.api import event, findings, log, span, step, watch
    from rankwatch.tensors import tensor_stats

__all__ = ["checkpoint", "event", "findings", "log", "span", "step", "tensor_stats", "watch"]

# A model class that cloudpickle or dill copied under the first release asks for them by these names.
sys.modules.update({"rankwatch.guard": guard, "rankwatch.patching": patching})


def __getattr__(name: str) -> Any:
    # Loaded on use: with RANKWATCH=1 every Python process imports this package.
    if name not in __all__:
        raise AttributeError(f"module 'rankwatch' has no attribute {name!r}")
    if name == "checkpoint":
        return importlib.import_module("rankwatch.checkpoint")
    module = importlib.import_module("rankwatch.tensors" if name == "tensor_stats" else "rankwatch.api")
    globals()[name] = getattr(module, name)
    return globals()[name]
