"""Turns JAX updates into steps, whether they run one operation at a time or compiled."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.array import ArrayImpl
from jax._src.core import trace_state_clean

from rankwatch.frameworks.jax import cluster, sharding
from rankwatch.frameworks.jax.compilation import time_compilations
from rankwatch.frameworks.jax.jitted import PART, JitCalls
from rankwatch.frameworks.jax.layout import COUNT, GRADIENTS, LOSS, WEIGHTS, Layout, Notes, Positions
from rankwatch.frameworks.jax.orbax import OrbaxSaves
from rankwatch.frameworks.update_steps import Named, Update, update_steps
from rankwatch.safety.patching import observed, on_success, replace
from rankwatch.schema.steps import COMPILED
from rankwatch.session.session import Session
from rankwatch.tensors import read_later


class JaxTraining:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._notes = Notes()
        self._calls = JitCalls(self._notes, self._on_compiled_call)
        self._introduced = False
        # What an optimizer was last given outside the function that applies the update.
        self._gradients: list[tuple[str, weakref.ref[Any]]] = []
        self._accumulates = 1
        self._steps_before = 0
        self._calls.install()
        OrbaxSaves(session)
        session.rank.add_locator(functools.partial(cluster.locate, session))
        session.on_watch(self._watch)

    def expect_updates(self) -> None:
        if self._calls.enabled:
            return
        self._calls.enabled = True
        time_compilations(self._session)
        differentiate = jax.value_and_grad
        watched = functools.wraps(differentiate)(
            lambda *args, **kwargs: observed(differentiate(*args, **kwargs), PART, self._on_gradient_call)
        )
        replace(jax, "value_and_grad", watched)

    def note_gradients(self, gradients: Named, count: Any, accumulates: int) -> None:
        """An optimizer is given `gradients`; `count` is the number of its updates so far."""
        if any(is_traced(each) for each in (count, *dict(gradients).values())):
            self._notes.add(GRADIENTS, gradients, accumulates=accumulates)
            self._notes.add(COUNT, [("", count)], accumulates=accumulates)
        else:
            self._keep(gradients, count, accumulates)

    def on_update(self, weights: Named, accumulates: int = 1) -> Callable[[Named], None]:
        """`weights` are about to be updated. Returns what to call with the new ones."""
        if not trace_state_clean():
            return lambda updated: self._notes.add(WEIGHTS, weights, updated, accumulates)
        key = tuple(f"{name} {weight.shape}" for name, weight in weights)
        update = self._begin(Update(key, _arrays(weights), sharding.describe, accumulates=accumulates))
        return lambda updated: update_steps(self._session).end(update, _arrays(updated))

    def _keep(self, gradients: Named, count: Any, accumulates: int) -> None:
        self._gradients = [(name, weakref.ref(gradient)) for name, gradient in _arrays(gradients)]
        self._accumulates = accumulates
        if isinstance(count, jax.Array) and not self._introduced:
            self._steps_before = int(jax.device_get(count.addressable_data(0)).max())

    def _on_compiled_call(self, layout: Layout, arguments: list[Any]) -> Callable[[Any], None] | None:
        session = self._session
        if not session.is_open:
            return None
        if layout.gradients_in or layout.count_in is not None:
            count = None if layout.count_in is None else arguments[layout.count_in]
            self._keep(_pick(layout.gradients_in, arguments), count, layout.accumulates)
        update = None
        if layout.updates:
            weights = _pick(layout.weights_in, arguments)
            update = self._begin(
                Update(layout.key, weights, sharding.describe, accumulates=layout.accumulates, phase=COMPILED)
            )

        def end(outcome: Any) -> None:
            results = jax.tree.leaves(outcome)
            if layout.loss_out is not None:
                self._note_loss(results[layout.loss_out])
            if update:
                updated, gradients = _pick(layout.weights_out, results), _pick(layout.gradients_out, results)
                update_steps(session).end(update, updated, gradients)

        return end

    def _begin(self, update: Update) -> Update:
        kept, self._gradients = self._gradients, []
        gradients = [(name, gradient) for name, ref in kept if (gradient := ref()) is not None]
        update.gradients = gradients or (None if update.phase == COMPILED else [])
        update.accumulates = max(update.accumulates, self._accumulates)
        update.steps_before = lambda: self._steps_before
        self._accumulates = 1
        self._introduce(update.weights)
        update_steps(self._session).begin(update)
        return update

    def _introduce(self, weights: Named) -> None:
        if not self._introduced:
            self._introduced = True
            cluster.describe_job(self._session, weights)

    def _on_gradient_call(self, *_: Any, **__: Any) -> Callable[[Any], None]:
        def note(results: Any) -> None:
            # With `has_aux`, the loss comes first in a pair.
            loss = results[0][0] if isinstance(results[0], tuple) else results[0]
            if is_traced(loss):
                self._notes.add(LOSS, [("", loss)])
            else:
                self._note_loss(loss)

        return on_success(note)

    def _note_loss(self, loss: Any) -> None:
        if self._session.is_open and isinstance(loss, jax.Array) and loss.addressable_data(0).size == 1:
            self._session.step.add_loss(read_later(loss))

    def _watch(self, tree: Any, _optimizer: Any) -> bool:
        weights = named_arrays(tree)
        if not weights or any(is_traced(weight) for _, weight in weights):
            return False
        self._introduce(weights)
        update_steps(self._session).watch("watched", _arrays(weights), sharding.describe)
        return True


def named_arrays(tree: Any) -> Named:
    """The floating-point arrays of a pytree, each under its path, as in "Dense_0/kernel"."""
    return [
        (_name(path), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
    ]


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _name(path: tuple[Any, ...]) -> str:
    # Flax boxes an array that has metadata.
    boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    return jax.tree_util.keystr(path[:-1] if boxed else path, simple=True, separator="/") or "params"


def _pick(positions: Positions, leaves: list[Any]) -> Named:
    return [(name, leaves[at]) for name, at in positions if type(leaves[at]) is ArrayImpl]


def _arrays(named: Named) -> Named:
    """A restored checkpoint may hand over numpy arrays, for one step."""
    return [(name, each) for name, each in named if type(each) is ArrayImpl]
