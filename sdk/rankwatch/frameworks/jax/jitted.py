"""Sees the calls of compiled functions from outside, with their flattened arguments and results."""

import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax._src import core, pjit, source_info_util, traceback_util

from rankwatch.frameworks.jax.layout import Layout, Notes
from rankwatch.safety import patching
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import observe, on_success

PART = "the jax adapter"
_MAX_SIGNATURES = 64

# Given a layout and the flattened arguments. Returns what is then given the results.
OnCall = Callable[[Layout, list[Any]], Callable[[Any], None] | None]


class JitCalls:
    def __init__(self, notes: Notes, on_call: OnCall) -> None:
        # Until an optimizer library is imported, every call passes straight through.
        self.enabled = False
        self.notes = notes
        self.on_call = on_call
        self._staged: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        # So that profiles and tracebacks point at the user's line, not at ours.
        for path in (__file__, patching.__file__):
            source_info_util.register_exclusion(path)
            traceback_util.register_exclusion(path)
        observe(
            jax.stages.Traced, "lower", PART, lambda traced, *_, **__: self._stage(self.notes.layout(traced))
        )
        observe(jax.stages.Lowered, "compile", PART, lambda low, *_, **__: self._stage(self._staged.get(low)))
        observe(jax.stages.Compiled, "__call__", PART, self._on_compiled_call)
        # jit, pjit and pmap all end here, also where they were imported by name before us.
        make_jit = pjit.make_jit
        pjit.make_jit = lambda *args, **kwargs: _Jitted(make_jit(*args, **kwargs), self)

    def _stage(self, layout: Layout | None) -> Callable[[Any], None] | None:
        return on_success(lambda stage: self._staged.__setitem__(stage, layout)) if layout else None

    def _on_compiled_call(self, compiled: Any, /, *args: Any, **kwargs: Any) -> Callable[[Any], None] | None:
        layout = self._staged.get(compiled)
        end = self.on_call(layout, jax.tree.leaves((args, kwargs))) if layout else None
        return on_success(end) if end else None


class _Function:
    """What is known of one jitted function. Its static arguments may decide whether a call trains."""

    def __init__(self, jitted: Any, calls: JitCalls) -> None:
        self.jitted = jitted
        self.calls = calls
        # Set once a call was found to have no part in training, and cleared if a later trace has.
        self.is_plain = False
        self._layouts: dict[Any, Layout | None] = {}

    @guarded(PART)
    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        if not core.trace_state_clean() or jax.config.jax_disable_jit:
            return None
        try:
            leaves, signature = self._flatten(args, kwargs)
            # JAX keeps the trace for the call that follows, so the user's Python still runs once.
            traced = None if signature in self._layouts else self.jitted.trace(*args, **kwargs)
        except Exception:
            # A mistake in the user's call, which the call itself will now raise.
            return None
        if traced is not None:
            if len(self._layouts) >= _MAX_SIGNATURES:
                self._layouts.clear()
            self._layouts[signature] = self.calls.notes.layout(traced)
        if layout := self._layouts[signature]:
            return self.calls.on_call(layout, leaves)
        self.is_plain = not any(self._layouts.values())
        return None

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        info = self.jitted._jit_info
        static_at = sorted(at % len(args) for at in info.static_argnums if -len(args) <= at < len(args))
        static_names = [name for name in info.static_argnames if name in kwargs]
        leaves, tree = jax.tree.flatten(
            (
                [each for at, each in enumerate(args) if at not in static_at],
                {name: each for name, each in kwargs.items() if name not in static_names},
            )
        )
        return leaves, (
            tree,
            *(args[at] for at in static_at),
            *((name, kwargs[name]) for name in static_names),
        )


def _forwarded(name: str) -> Any:
    return property(lambda self: self.__getattr__(name), lambda self, value: self.__setattr__(name, value))


# Stands in for a jitted function, whose type is written in C and cannot be patched. A proxy of wrapt's
# would answer `__wrapped__` itself, which users call to get their function without jit.
class _Jitted:
    __slots__ = ("__weakref__", "_rankwatch")
    __class__, __doc__, __module__ = map(_forwarded, ("__class__", "__doc__", "__module__"))

    def __init__(self, jitted: Any, calls: JitCalls) -> None:
        object.__setattr__(self, "_rankwatch", _Function(jitted, calls))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._rankwatch
        if not function.calls.enabled:
            return function.jitted(*args, **kwargs)
        end = None if function.is_plain else function.begin(args, kwargs)
        notes_before = function.calls.notes.made
        results = function.jitted(*args, **kwargs)
        if function.is_plain and function.calls.notes.made != notes_before:
            function.is_plain = False
            end = function.begin(args, kwargs)
        if end:
            _finish(end, results)
        return results

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rankwatch.jitted, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._rankwatch.jitted, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._rankwatch.jitted, name)

    def __repr__(self) -> str:
        return repr(self._rankwatch.jitted)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        # Loads as JAX's own function, where rankwatch is not installed too.
        return operator.getitem, ((self._rankwatch.jitted,), 0)


@guarded(PART)
def _finish(end: Callable[[Any], None], results: Any) -> None:
    end(results)
