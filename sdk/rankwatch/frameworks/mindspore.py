"""The MindSpore adapter: `Model.train` in either mode, optimizer calls in PyNative mode, and saves."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
from mindspore import communication, nn
from mindspore.experimental import optim as torch_style
from mindspore.train import serialization
from mindspore.train.callback._callback import CallbackManager

from rankwatch.frameworks.update_steps import Named, Update, unique_names, update_steps
from rankwatch.identity.live_placement import placed_by_runtime
from rankwatch.identity.placement import Placement
from rankwatch.identity.replicas import replicas_of
from rankwatch.probes.saves import saves
from rankwatch.safety.patching import observe, on_success
from rankwatch.schema.steps import COMPILED
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.session import Session
from rankwatch.tensors import read_later
from rankwatch.tensors.watched import Watched

_PART = "the mindspore adapter"
_PARALLEL_SETTINGS = ("parallel_mode", "device_num", "gradients_mean", "enable_parallel_optimizer")


def install(session: Session) -> None:
    MindSporeTraining(session)


class MindSporeTraining:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._introduced = False
        self._applying = False
        # The update of the `Model.train` step under way.
        self._batch: Update | None = None
        for optimizers in (nn.Optimizer, torch_style.Optimizer):
            observe(optimizers, "__call__", _PART, self._on_optimizer_call)
        observe(CallbackManager, "on_train_step_begin", _PART, self._on_step_begin)
        observe(CallbackManager, "on_train_step_end", _PART, self._on_step_end)
        observe(CallbackManager, "__exit__", _PART, lambda *_: update_steps(session).abandon_batch())
        # `save_checkpoint` is imported by name all over the package; it writes through this function.
        observe(serialization, "_exec_save", _PART, self._on_write)
        session.rank.add_locator(_locate)
        session.on_watch(self._watch)

    def _on_optimizer_call(self, optimizer: Any, gradients: Any = None, *_: Any, **__: Any) -> Any:
        if self._applying or not isinstance(gradients, Sequence):
            return None
        update, steps = self._update_by(optimizer), update_steps(self._session)
        update.gradients = [(name, each) for (name, _), each in zip(update.weights, gradients, strict=False)]
        steps.begin(update)
        self._applying = True

        def finish(outcome: Any) -> None:
            self._applying = False
            if not isinstance(outcome, BaseException):
                steps.end(update)

        return finish

    def _on_step_begin(self, _callbacks: Any, run_context: Any) -> Callable[[Any], None]:
        return on_success(lambda _: self._begin_batch(run_context.original_args()))

    def _begin_batch(self, state: Any) -> None:
        optimizer = state.optimizer or _optimizer_inside(state.train_network)
        if optimizer is None:
            self._session.coverage.skip("Model.train", "no optimizer was found in its network")
            return
        self._batch = self._update_by(optimizer)
        self._batch.phase = COMPILED if mindspore.get_context("mode") == mindspore.GRAPH_MODE else None
        update_steps(self._session).begin_batch()
        update_steps(self._session).begin(self._batch)

    def _on_step_end(self, _callbacks: Any, run_context: Any) -> None:
        update, self._batch = self._batch, None
        if update is None:
            return
        state, steps = run_context.original_args(), update_steps(self._session)
        outputs = state.net_outputs if isinstance(state.net_outputs, Sequence) else [state.net_outputs]
        if isinstance(outputs[0], mindspore.Tensor) and outputs[0].size == 1:
            self._session.step.add_loss(read_later(outputs[0]))
        steps.end(update)
        # With a data sink, one call runs many steps.
        steps.end_batch(max(state.cur_step_num - self._session.step.number, 1))

    def _update_by(self, optimizer: Any) -> Update:
        self._introduce()
        parameters = list(optimizer.parameters)
        count = getattr(optimizer, "global_step", None)
        return Update(
            key=id(optimizer),
            weights=_named(parameters),
            describe=_describe,
            gradient_scale=getattr(optimizer, "loss_scale", None),
            steps_before=lambda: 0 if count is None else int(count.asnumpy().item()),
        )

    def _introduce(self) -> None:
        if self._introduced:
            return
        self._introduced = True
        config = {name: mindspore.get_auto_parallel_context(name) for name in _PARALLEL_SETTINGS}
        config["mode"] = "graph" if mindspore.get_context("mode") == mindspore.GRAPH_MODE else "pynative"
        config["device_target"] = mindspore.get_context("device_target")
        self._session.record_framework("mindspore", mindspore.__version__, config)
        self._session.rank.set_device(config["device_target"].lower())

    def _on_write(self, path: str, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        # An asynchronous save may write in a forked process, which is no rank.
        if not self._session.is_open:
            return None
        return saves(self._session).begin_save(os.fspath(path), collective=False).end

    def _watch(self, cell: Any, _optimizer: Any) -> bool:
        if not isinstance(cell, nn.Cell):
            return False
        self._introduce()
        update_steps(self._session).watch(id(cell), _named(cell.trainable_params()), _describe)
        return True


def _locate(launcher: Placement) -> Placement:
    if not communication.GlobalComm.INITED:
        return launcher
    return placed_by_runtime(launcher, communication.get_rank(), communication.get_group_size())


def _optimizer_inside(network: Any) -> Any:
    cells = (cell for _, cell in network.cells_and_names())
    return next((cell for cell in cells if isinstance(cell, nn.Optimizer | torch_style.Optimizer)), None)


def _named(parameters: Sequence[Any]) -> Named:
    return list(zip(unique_names(parameter.name for parameter in parameters), parameters, strict=True))


def _describe(name: str, tensor: Any) -> list[Watched]:
    if not isinstance(tensor, mindspore.Tensor):
        return []
    mode = mindspore.get_auto_parallel_context("parallel_mode")
    replicated = mode == "data_parallel" and communication.GlobalComm.INITED
    replicas = replicas_of(range(communication.get_group_size())) if replicated else None
    shard = mode not in ("stand_alone", "data_parallel")
    return [
        Watched(TensorInfo(name, str(tensor.dtype).lower(), tuple(tensor.shape), replicas, shard), tensor)
    ]
