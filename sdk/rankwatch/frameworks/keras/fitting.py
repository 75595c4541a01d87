"""Follows `fit` through the list of its callbacks.

A callback of our own would make Keras fetch the logs from the device after every batch.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras

from rankwatch.frameworks.keras import PART
from rankwatch.frameworks.keras.optimizers import iterations
from rankwatch.frameworks.update_steps import update_steps
from rankwatch.safety.patching import observe, on_success
from rankwatch.schema.steps import EVALUATION_SPAN, StepRecord
from rankwatch.session.session import Session
from rankwatch.session.trainings import TrainingParts
from rankwatch.tensors import Later, read_later


class Fitting:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._layers = TrainingParts()
        self._steps_fitted = 0
        self._first_batch = 0
        self._accumulates = 1
        # What a `train_step` of the user's logs is not known.
        self._logs_the_mean = False
        self._logged_loss: Later | None = None
        callbacks = keras.callbacks.CallbackList
        observe(callbacks, "on_train_begin", PART, self._on_train_begin)
        observe(callbacks, "on_train_batch_begin", PART, self._on_batch_begin)
        observe(callbacks, "on_train_batch_end", PART, self._on_batch_end)
        observe(callbacks, "on_epoch_end", PART, self._on_epoch_end)
        for name in ("on_test_batch_end", "on_predict_batch_end"):
            observe(callbacks, name, PART, lambda *_, **__: session.note_evaluation())
        observe(keras.Model, "fit", PART, lambda *_, **__: lambda _: update_steps(session).abandon_batch())
        observe(keras.Model, "evaluate", PART, self._on_evaluate)

    def _on_train_begin(self, callbacks: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
        # After the user's callbacks, one of which may restore a backup.
        return on_success(lambda _: self._describe(callbacks.model))

    def _describe(self, model: Any) -> None:
        session, optimizer = self._session, getattr(model, "optimizer", None)
        if optimizer is None:
            return
        self._enter(model)
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        self._accumulates = getattr(inner, "gradient_accumulation_steps", None) or 1
        self._logs_the_mean = type(model).train_step is keras.Model.train_step
        distribution = keras.distribution.distribution()
        config = {
            "backend": keras.backend.backend(),
            "dtype_policy": model.dtype_policy.name,
            "jit_compile": model.jit_compile,
            "run_eagerly": model.run_eagerly,
            "steps_per_execution": model.steps_per_execution,
            "distribution": distribution and type(distribution).__name__,
            "loss_scaling": inner is not optimizer,
            "optimizer": type(inner).__name__,
            **{f"optimizer.{name}": value for name, value in getattr(inner, "get_config", dict)().items()},
        }
        session.record_framework("keras", keras.__version__, config)
        if not session.steps_in_training:
            session.set_step(iterations(optimizer))

    def _enter(self, model: Any) -> None:
        """A `fit` may go on from a loop of the user's, whose model is not known. All is then one training."""
        session, layers = self._session, {id(each): each for each in (model, *model.layers)}
        may_be_new = self._steps_fitted == session.steps_done and session.steps_in_training > 0
        if (training := self._layers.assign(layers, session.training, may_be_new)) != session.training:
            update_steps(session).switch_training(training)

    def _on_batch_begin(self, _callbacks: Any, batch: int, *_: Any, **__: Any) -> None:
        self._first_batch = batch
        update_steps(self._session).begin_batch()

    def _on_batch_end(self, _callbacks: Any, batch: int, logs: Mapping[str, Any] | None = None) -> None:
        session = self._session
        if not session.is_open:
            return
        logs = dict(logs) if isinstance(logs, Mapping) else {}
        if "loss" in logs and session.step.updated:
            self._note_loss(read_later(logs.pop("loss") if self._logs_the_mean else logs["loss"]), batch + 1)
        session.log(logs)
        done = session.steps_done
        update_steps(session).end_batch(max((batch - self._first_batch + 1) // self._accumulates, 1))
        self._steps_fitted += session.steps_done - done

    def _note_loss(self, logged: Later, batches: int) -> None:
        """Keras logs the mean of the epoch so far, in which each first batch would look like a spike."""
        earlier, earlier_batches = self._logged_loss, self._first_batch
        self._logged_loss, logs_the_mean = logged, self._logs_the_mean

        def complete(record: StepRecord) -> None:
            loss = logged.value()
            if not math.isfinite(loss):
                record.loss = loss
            elif logs_the_mean:
                before = earlier.value() * earlier_batches if earlier and earlier_batches else 0.0
                record.loss = (loss * batches - before) / (batches - earlier_batches)

        self._session.step.losses.clear()
        self._session.step.defer(logged, complete)

    def _on_epoch_end(self, _callbacks: Any, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._session.log({name: value for name, value in (logs or {}).items() if name.startswith("val_")})

    def _on_evaluate(self, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        if not self._session.steps_done:
            return None
        session, start_ns = self._session, time.time_ns()

        def record(outcome: Any) -> None:
            metrics = outcome if isinstance(outcome, dict) else {}
            session.record_span(
                EVALUATION_SPAN, start_ns, session.step.number, {**metrics, "kind": "validate"}
            )

        return record
