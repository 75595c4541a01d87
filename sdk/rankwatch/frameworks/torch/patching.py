"""Wraps torch's functions so that the compiler does not notice: while it traces, we stand aside."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rankwatch.safety import patching
from rankwatch.safety.patching import LeftBehind, Observer


def observed(original: Callable[..., Any], part: str, observer: Observer) -> Callable[..., Any]:
    return patching.observed(original, part, observer, torch.compiler.is_compiling)


def observe(owner: Any, name: str, part: str, observer: Observer) -> None:
    """Replace the function `owner.name`, on a class or a module and never on an instance."""
    patching.replace(owner, name, observed(getattr(owner, name), part, observer))


def observe_calls(kind: type, part: str, observer: Observer) -> None:
    """See the calls of a module class's instances."""
    original = vars(kind).get("__call__") or _inherited_call(kind)
    kind.__call__ = observed(original, part, observer)  # type: ignore[method-assign]


def observe_results(kind: type, part: str, observer: Callable[..., None]) -> None:
    """A cheaper `observe_calls`, for many calls a step: after each that returns, `observer` is given the
    module, the arguments, the keywords and the result."""
    own, is_compiling = vars(kind).get("__call__"), torch.compiler.is_dynamo_compiling
    is_plain = next(base for base in kind.__mro__ if "__call__" in vars(base)) is torch.nn.Module
    ours: LeftBehind | None = LeftBehind(observer)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_plain and is_compiling():
            # Through `super`, the compiler would guard on `Module.__call__`, which some steps replace.
            return self._wrapped_call_impl(*args, **kwargs)
        above: Any = super(kind, self)
        result = own(self, *args, **kwargs) if own else above.__call__(*args, **kwargs)
        if (is_plain or not is_compiling()) and ours is not None and part not in ours.guard.disabled:
            try:
                ours(self, args, kwargs, result)
            except Exception as error:
                ours.guard.fail(part, error)
        return result

    __call__.__code__ = __call__.__code__.replace()
    kind.__call__ = functools.wraps(own)(__call__) if own else __call__  # type: ignore[method-assign]


def _inherited_call(kind: type) -> Callable[..., Any]:
    # Looked up on each call: torch.fx and torch.export trace by replacing `nn.Module.__call__`.
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(kind, self).__call__(*args, **kwargs)  # type: ignore[arg-type]

    __call__.__code__ = __call__.__code__.replace()
    return __call__
