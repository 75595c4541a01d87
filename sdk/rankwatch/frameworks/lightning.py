"""The Lightning adapter. It adds no callback, so nothing of ours is pickled with a trainer or saved."""

import sys
from types import ModuleType
from typing import Any

from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.adapting import End, begin_evaluation, settings_of
from rankwatch.frameworks.torch.patching import observe
from rankwatch.probes.saves import saves
from rankwatch.safety.patching import when_imported
from rankwatch.schema.steps import FORWARD
from rankwatch.session.session import Session

PART = "the lightning adapter"

_SETTINGS = """
    precision accumulate_grad_batches gradient_clip_val gradient_clip_algorithm max_epochs max_steps
    num_nodes num_devices val_check_interval
"""


def install(session: Session, package: str = "lightning.pytorch") -> None:
    when_imported(package, PART, _Fitting(session).follow)


class _Fitting:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._version = ""
        # What Lightning logs while it evaluates.
        self._evaluation_metrics: dict[str, Any] = {}

    def follow(self, package: ModuleType) -> None:
        self._version = package.__version__

        def module(name: str) -> ModuleType:
            return sys.modules[f"{package.__name__}.{name}"]

        connector = module("trainer.connectors.logger_connector.logger_connector")._LoggerConnector
        observe(module("trainer.call"), "_call_callback_hooks", PART, self._on_hook)
        observe(package.strategies.Strategy, "training_step", PART, self._on_training_step)
        observe(connector, "log_metrics", PART, self._on_log)
        observe(module("loops.evaluation_loop")._EvaluationLoop, "run", PART, self._on_evaluation)
        observe(package.Trainer, "save_checkpoint", PART, self._on_save)

    def _on_hook(self, trainer: Any, hook_name: str, *_: Any, **__: Any) -> None:
        if hook_name in ("on_train_start", "on_train_batch_start"):
            # Its loggers' count. It is `global_step`, except that several optimizers count once.
            self._session.follow_count(trainer.fit_loop.epoch_loop._batches_that_stepped)
        if hook_name == "on_train_start":
            config = {
                "strategy": type(trainer.strategy).__name__,
                "accelerator": type(trainer.accelerator).__name__,
                **settings_of(trainer, _SETTINGS),
                "hyperparameters": dict(trainer.lightning_module.hparams),
            }
            self._session.record_framework("lightning", self._version, config)

    def _on_training_step(self, strategy: Any, *args: Any, **__: Any) -> End | None:
        """`training_step` is the forward pass, and need not call the module. By hand, it is all phases."""
        session = self._session
        model, loop = strategy.lightning_module, adapter(session).journal
        if not session.is_open:
            return None
        if session.step.plan.details:
            adapter(session).source.refresh()
        if loop.window.is_open or model.training != loop.in_train_mode:
            loop.note_forward(model, args[:1])
        if not model.automatic_optimization:
            return None
        session.begin_phase(FORWARD)
        return lambda _: session.end_phase(FORWARD)

    def _on_log(self, connector: Any, metrics: Any, *_: Any, **__: Any) -> None:
        self._session.log(metrics)
        if connector.trainer.evaluating:
            self._evaluation_metrics = dict(metrics)

    def _on_evaluation(self, loop: Any, *_: Any, **__: Any) -> End:
        end = begin_evaluation(self._session, loop.trainer.state.stage.value)

        def finish(outcome: Any) -> None:
            metrics, self._evaluation_metrics = self._evaluation_metrics, {}
            end(metrics, outcome)

        return finish

    def _on_save(self, trainer: Any, filepath: Any, *_: Any, **__: Any) -> End:
        return saves(self._session).begin_save(filepath).end
