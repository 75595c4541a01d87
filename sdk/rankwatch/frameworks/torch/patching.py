"""Wraps torch's functions so that the compiler does not notice: while it traces, we stand aside."""

from collections.abc import Callable
from typing import Any

import torch

from rankwatch.safety import patching
from rankwatch.safety.patching import Observer


def observed(original: Callable[..., Any], part: str, observer: Observer) -> Callable[..., Any]:
    return patching.observed(original, part, observer, torch.compiler.is_compiling)


def observe(owner: Any, name: str, part: str, observer: Observer) -> None:
    """Replace the function `owner.name`, on a class or a module and never on an instance."""
    patching.replace(owner, name, observed(getattr(owner, name), part, observer))


def observe_calls(kind: type, part: str, observer: Observer) -> None:
    """See the calls of a module class's instances."""
    original = vars(kind).get("__call__") or _inherited_call(kind)
    kind.__call__ = observed(original, part, observer)  # type: ignore[method-assign]


def _inherited_call(kind: type) -> Callable[..., Any]:
    # Looked up on each call: torch.fx and torch.export trace by replacing `nn.Module.__call__`.
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(kind, self).__call__(*args, **kwargs)  # type: ignore[arg-type]

    __call__.__code__ = __call__.__code__.replace()
    return __call__
