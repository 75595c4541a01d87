"""The optax adapter: tells the JAX adapter of each optimizer call and each applied update."""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import jax
import optax

from rankwatch.frameworks.jax import adapter
from rankwatch.frameworks.jax.training import named_arrays
from rankwatch.safety.patching import observe, observed, on_success, when_imported
from rankwatch.session.session import Session

_PART = "the optax adapter"
# These take non-finite gradients by design.
_TOLERANT_STATES = (optax.ApplyIfFiniteState, optax.ZeroNansState)
_COUNT_NAMES = ("gradient_step", "count")


def install(session: Session) -> None:
    training = adapter(session)
    training.expect_updates()
    calls = threading.local()

    def on_update(updates: Any = None, state: Any = None, *_: Any, accumulates: int = 1) -> Any:
        # A chain calls the transformations inside it.
        if getattr(calls, "inside", False):
            return None
        states = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _TOLERANT_STATES))
        tolerant = any(isinstance(each, _TOLERANT_STATES) for each in states)
        training.note_gradients([] if tolerant else named_arrays(updates), _count(state), accumulates)
        calls.inside = True
        return lambda _: setattr(calls, "inside", False)

    def on_accumulation(wrapper: Any, updates: Any = None, state: Any = None, *_: Any, **__: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return on_update(updates, state, accumulates=int(wrapper._every_k_schedule(0)))

    def on_apply(*args: Any, **kwargs: Any) -> Callable[[Any], None] | None:
        weights = named_arrays(args[0] if args else kwargs.get("params", kwargs.get("model")))
        if not weights or getattr(calls, "inside", False):
            return None
        end = training.on_update(weights)
        return on_success(lambda updated: end(named_arrays(updated)))

    # The same function each time, so that `jax.jit(optimizer.update)` compiles no more often.
    @functools.lru_cache(maxsize=1024)
    def watched(update: Callable[..., Any]) -> Callable[..., Any]:
        return observed(update, _PART, lambda *args, **_: on_update(*args[:2]))

    def update_of(transformation: tuple[Any, Any]) -> Any:
        update = transformation[1]
        return watched(update) if isinstance(update, types.FunctionType) else update

    # A transformation is a tuple of closures, so only reading its field leads through a class.
    optax.GradientTransformation.update = property(update_of)
    observe(optax.MultiSteps, "update", _PART, on_accumulation)
    observe(optax, "apply_updates", _PART, on_apply)
    when_imported("equinox", _PART, lambda equinox: observe(equinox, "apply_updates", _PART, on_apply))


def _count(state: Any) -> Any:
    for path, leaf in jax.tree.leaves_with_path(state):
        if jax.tree_util.keystr(path[-1:], simple=True) in _COUNT_NAMES:
            return leaf
    return None
