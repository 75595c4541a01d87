"""Started with RANKWATCH=1: prints, as JSON, what a training process in this Python would get."""

import importlib.util
import json
import sys


def main() -> None:
    started = getattr(sys.modules.get("rankwatch.startup"), "_active", False)
    from rankwatch.safety import guard
    from rankwatch.tensors import describe_kernels

    if importlib.util.find_spec("torch"):
        import torch

        # The hooks on the training loop go in with the first optimizer.
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    print(json.dumps({"started": started, "kernels": describe_kernels(), "disabled": guard.disabled}))


if __name__ == "__main__":
    main()
