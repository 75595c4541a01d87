"""Turns TensorFlow updates into steps. A `tf.function` whose trace held an update is watched from outside."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from rankwatch.frameworks.tensorflow.strategy import describe, strategy_config, worker_position
from rankwatch.frameworks.update_steps import Named, Update, unique_names, update_steps
from rankwatch.identity.live_placement import placed_by_runtime
from rankwatch.identity.placement import Placement
from rankwatch.probes.saves import saves
from rankwatch.safety.patching import observe, on_success
from rankwatch.schema.records import Axis
from rankwatch.schema.steps import COMPILED
from rankwatch.session.session import Session
from rankwatch.tensors import read_later

_PART = "the tensorflow adapter"


@dataclass
class _Trace:
    """What happened while one graph was built. It must not refer to the graph, or to a variable."""

    # Each update without its tensors, and the variables that it changes.
    updates: dict[Hashable, tuple[Update, list[tuple[str, weakref.ref[Any]]]]] = field(default_factory=dict)
    # The graph's names for its tensors: the loss, and each update's gradients with their weights' names.
    loss: str | None = None
    gradients: dict[Hashable, dict[str, str]] = field(default_factory=dict)
    # The graph's name for each flattened result.
    results: list[str | None] | None = None


class TensorFlowTraining:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._traces: weakref.WeakKeyDictionary[Any, _Trace] = weakref.WeakKeyDictionary()
        self._introduced = False
        self._position: tuple[int, int] | None = None
        observe(ConcreteFunction, "_call_flat", _PART, self._on_function_call)
        observe(tf.GradientTape, "gradient", _PART, self._on_gradient_call)
        observe(tf.distribute.MultiWorkerMirroredStrategy, "__init__", _PART, self._on_new_strategy)
        observe(tf.train.Checkpoint, "_write", _PART, self._on_write)
        session.rank.add_locator(self._locate)
        session.on_watch(self._watch)

    def note_traced(self, update: Update) -> None:
        """`update` is being built into a graph, and will happen whenever that graph runs."""
        variables = [(name, weakref.ref(variable)) for name, variable in update.weights]
        bare = dataclasses.replace(update, weights=(), gradients=None, learning_rate=None, phase=COMPILED)
        self._add_to_enclosing_graphs({update.key: (bare, variables)})
        graph = tf.compat.v1.get_default_graph()
        self._traces[graph].gradients[update.key] = {
            gradient.name: name
            for name, gradient in update.gradients or ()
            if getattr(gradient, "graph", None) is graph and isinstance(gradient, tf.Tensor)
        }

    def introduce(self, variables: Named, jit_compile: bool = False) -> None:
        if self._introduced or not variables:
            return
        self._introduced = True
        session, variable = self._session, variables[0][1]
        strategy = getattr(variable, "distribute_strategy", None) or tf.distribute.get_strategy()
        config = {**strategy_config(strategy), "jit_compile": jit_compile}
        session.record_framework("tensorflow", tf.__version__, config)
        device = tf.DeviceSpec.from_string(variable.device)
        session.rank.set_device(f"{device.device_type}:{device.device_index}".lower())
        if self._position:
            session.rank.set_axes({"data": Axis(*self._position)})

    def _on_new_strategy(self, strategy: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
        return on_success(lambda _: setattr(self, "_position", worker_position(strategy)))

    def _on_write(self, _checkpoint: Any, file_prefix: Any, options: Any = None) -> Any:
        # An asynchronous save comes here again, on the thread that writes it.
        deferred = options and options.experimental_enable_async_checkpoint
        if deferred or not tf.executing_eagerly() or not isinstance(file_prefix, str | os.PathLike):
            return None
        # The prefix is no file, and the names of the data files are not known until they are written.
        index = f"{os.fspath(file_prefix)}.index"
        return saves(self._session).begin_save(index, collective=False, holds_weights=False).end

    def _locate(self, launcher: Placement) -> Placement:
        return placed_by_runtime(launcher, *self._position) if self._position else launcher

    def _add_to_enclosing_graphs(self, updates: dict[Hashable, Any]) -> None:
        graph = tf.compat.v1.get_default_graph()
        while graph is not None:
            self._traces.setdefault(graph, _Trace()).updates.update(updates)
            outer = getattr(graph, "outer_graph", None)
            graph = outer if getattr(outer, "building_function", False) else None

    def _on_function_call(self, function: Any, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        trace = self._traces.get(function.graph)
        if trace is None or not self._session.is_open:
            return None
        if not tf.executing_eagerly():
            self._add_to_enclosing_graphs(trace.updates)
            return None
        steps, updates = update_steps(self._session), []
        for bare, variables in trace.updates.values():
            live = [(name, variable) for name, ref in variables if (variable := ref()) is not None]
            if not self._introduced:
                attributes = function.function_def.attr
                self.introduce(live, "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b)
            updates.append(dataclasses.replace(bare, weights=live))
            steps.begin(updates[-1])

        def end(outcome: Any) -> None:
            if trace.results is None:
                trace.results = [_source_name(each) for each in tf.nest.flatten(function.structured_outputs)]
            results = dict(zip(trace.results, tf.nest.flatten(outcome), strict=False))
            if trace.loss and trace.loss in results:
                self._note_loss(results[trace.loss])
            for update in updates:
                gradients = trace.gradients.get(update.key, {})
                steps.end(
                    update, gradients=[(name, results[at]) for at, name in gradients.items() if at in results]
                )

        return on_success(end)

    def _on_gradient_call(self, _tape: Any, target: Any = None, *_: Any, **__: Any) -> None:
        if not isinstance(target, tf.Tensor) or target.shape.rank != 0:
            return
        if tf.is_symbolic_tensor(target):
            self._traces.setdefault(target.graph, _Trace()).loss = target.name
        else:
            self._note_loss(target)

    def _note_loss(self, loss: Any) -> None:
        if self._session.is_open:
            self._session.step.add_loss(read_later(loss))

    def _watch(self, module: Any, _optimizer: Any) -> bool:
        if not isinstance(module, tf.Module):
            return False
        names = unique_names(each.name.removesuffix(":0") for each in module.trainable_variables)
        variables = list(zip(names, module.trainable_variables, strict=True))
        self.introduce(variables)
        update_steps(self._session).watch(id(module), variables, describe)
        return True


def _source_name(result: Any) -> str | None:
    """A function returns each of its tensors through an identity."""
    if not tf.is_symbolic_tensor(result):
        return None
    return result.op.inputs[0].name if result.op.type == "Identity" else result.name
