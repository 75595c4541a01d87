"""Sees each call of a Keras optimizer, on every backend, and names its weights."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.optimizers.base_optimizer import BaseOptimizer

from rankwatch.frameworks.keras import PART
from rankwatch.frameworks.update_steps import Named, Update, unique_names, update_steps
from rankwatch.safety.patching import observe, on_success
from rankwatch.session.session import Session
from rankwatch.tensors.watched import Watched


class Optimizers:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._backend = keras.backend.backend()
        self._applying = False
        self._applied = 0
        observe(BaseOptimizer, "apply", PART, self._on_apply)
        observe(keras.optimizers.LossScaleOptimizer, "apply", PART, self._on_scaled_apply)
        if self._backend == "jax":
            from rankwatch.frameworks.jax import adapter

            self._jax = adapter(session)
            self._jax.expect_updates()
            for kind in (BaseOptimizer, keras.optimizers.LossScaleOptimizer):
                observe(kind, "stateless_apply", PART, self._on_stateless_apply)

    def _on_apply(
        self, optimizer: Any, grads: Sequence[Any], trainable_variables: Any = None
    ) -> Callable[[Any], None] | None:
        # Under a strategy, the other replicas call while the first waits for them.
        if self._applying or in_stateless_scope() or not isinstance(trainable_variables, list | tuple | None):
            return None
        variables = _variables(optimizer, trainable_variables)
        names = _names(variables)
        gradients = [(name, each) for name, each in zip(names, grads, strict=False) if each is not None]
        accumulates = optimizer.gradient_accumulation_steps or 1
        self._applied += 1
        if self._backend == "jax":
            self._jax.note_gradients(gradients, None, accumulates)
            end = self._jax.on_update(_values(names, variables), accumulates)
            return on_success(lambda _: end(_values(names, variables)))

        owner = weakref.ref(optimizer)
        update = Update(
            key=tuple(map(id, variables)),
            weights=_values(names, variables),
            describe=_describe_torch,
            gradients=gradients,
            gradient_scale=optimizer.loss_scale_factor,
            accumulates=accumulates,
            steps_before=lambda: iterations(owner()),
        )
        if self._backend == "tensorflow" and self._is_traced(update):
            return None
        update.learning_rate = optimizer.learning_rate
        update_steps(self._session).begin(update)
        self._applying = True

        def finish(outcome: Any) -> None:
            self._applying = False
            if not isinstance(outcome, BaseException):
                update_steps(self._session).end(update)

        return finish

    def _is_traced(self, update: Update) -> bool:
        import tensorflow as tf

        from rankwatch.frameworks.tensorflow import adapter, strategy

        update.describe = strategy.describe
        if tf.executing_eagerly():
            adapter(self._session).introduce(update.weights)
            return False
        adapter(self._session).note_traced(update)
        return True

    def _on_scaled_apply(self, *_: Any, **__: Any) -> Callable[[Any], None]:
        session, applied_before = self._session, self._applied
        # What was differentiated is the scaled loss.
        session.step.losses.clear()

        def note_skip(_: Any) -> None:
            if self._applied == applied_before and not in_stateless_scope():
                update_steps(session).skip()

        return on_success(note_skip)

    def _on_stateless_apply(
        self, optimizer: Any, optimizer_variables: Any, grads: Sequence[Any], trainable_variables: Any
    ) -> Callable[[Any], None] | None:
        # A loss scaler calls the optimizer inside it.
        if self._applying or not optimizer.built:
            return None
        names = _names(optimizer._trainable_variables)
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        accumulates = inner.gradient_accumulation_steps or 1
        if inner is optimizer:
            self._jax.note_gradients(list(zip(names, grads, strict=False)), None, accumulates)
        end = self._jax.on_update(list(zip(names, trainable_variables, strict=False)), accumulates)
        self._applying = True

        def finish(outcome: Any) -> None:
            self._applying = False
            if not isinstance(outcome, BaseException):
                end(list(zip(names, outcome[0], strict=True)))

        return finish


def iterations(optimizer: Any) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations)) if hasattr(optimizer, "iterations") else 0


def _variables(optimizer: Any, given: Any) -> Sequence[Any]:
    return getattr(optimizer, "_trainable_variables", ()) if given is None else given


def _names(variables: Sequence[Any]) -> list[str]:
    # The optimizer also takes TensorFlow's own variables.
    return unique_names(getattr(each, "path", None) or each.name.removesuffix(":0") for each in variables)


def _values(names: list[str], variables: Sequence[Any]) -> Named:
    # `value` would cast under mixed precision, and so make a tensor that nothing else holds.
    return [
        (name, each._value if isinstance(each, keras.Variable) else each)
        for name, each in zip(names, variables, strict=True)
    ]


def _describe_torch(name: str, tensor: Any) -> list[Watched]:
    from rankwatch.frameworks.torch.layout import describe

    return [describe(name, tensor)]
