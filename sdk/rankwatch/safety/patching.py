"""Wraps a framework's function so that we see its calls, and the framework does not notice."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankwatch.safety import guard

# Given the call's arguments. May return a function that is then given the result, or the exception.
Observer = Callable[..., Callable[[Any], None] | None]


def observed(
    original: Callable[..., Any], part: str, observer: Observer, bypassed: Callable[[], bool] | None = None
) -> Callable[..., Any]:
    """`original` is called exactly once, and its result or exception passes through unchanged."""
    ours: LeftBehind | None = LeftBehind(observer)

    # The guard is written out: on every step, a call that finds the caches cold costs microseconds.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (bypassed is not None and bypassed()) or ours is None or part in ours.guard.disabled:
            return original(*args, **kwargs)
        guard = ours.guard
        end = None
        try:
            end = ours(*args, **kwargs)
        except Exception as error:
            guard.fail(part, error)
        if end is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            guard.guarded(part)(end)(error)
            raise
        if part not in guard.disabled:
            try:
                end(result)
            except Exception as error:
                guard.fail(part, error)
        return result

    # torch's compiler keeps its cache and its recompile limit on the code object.
    wrapper.__code__ = wrapper.__code__.replace()
    return functools.wraps(original)(wrapper)


def observe(owner: Any, name: str, part: str, observer: Observer) -> None:
    """Replace the function `owner.name`, on a class or a module and never on an instance."""
    replace(owner, name, observed(getattr(owner, name), part, observer))


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if isinstance(owner, ModuleType):
        # Pickle looks for a function where it says it lives, and `owner` may only re-export the original.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


def when_imported(module: str, part: str, install: Callable[[ModuleType], None]) -> None:
    """Call `install`, guarded as `part`, once `module` has been imported; at once if it already is."""
    from wrapt import register_post_import_hook

    register_post_import_hook(guard.guarded(part)(install), module)


def on_success(then: Callable[[Any], None]) -> Callable[[Any], None]:
    """For an observer to return, when it has nothing to do about an exception."""
    return lambda outcome: None if isinstance(outcome, BaseException) else then(outcome)


class LeftBehind(functools.partial):
    """cloudpickle copies a wrapper that has no importable name. All that it has of ours is in here, and
    becomes None in the copy, which therefore loads without rankwatch."""

    guard = guard

    def __reduce__(self) -> Any:
        return type(None), ()


def _observe_nothing(*_: Any, **__: Any) -> None:
    """Wrappers that cloudpickle copied under the first release call it."""
