"""The adapter for the Hugging Face Trainer. It adds no callback, so nothing of ours is in a saved state."""

import os
import sys
from types import ModuleType
from typing import Any

from rankwatch.safety.patching import when_imported
from rankwatch.session.session import Session

PART = "the transformers adapter"

# Not the folders, names and ranks, which differ between ranks and runs by nature.
_ARGUMENTS = """
    per_device_train_batch_size gradient_accumulation_steps learning_rate weight_decay adam_beta1 adam_beta2
    adam_epsilon max_grad_norm num_train_epochs max_steps lr_scheduler_type warmup_steps warmup_ratio optim
    bf16 fp16 tf32 gradient_checkpointing torch_compile seed data_seed full_determinism label_smoothing_factor
    dataloader_num_workers dataloader_drop_last ddp_backend ddp_find_unused_parameters eval_strategy
    eval_steps save_strategy save_steps save_total_limit save_only_model
"""


def install(session: Session) -> None:
    # The package imports its Trainer, and torch, only when asked for them.
    when_imported("transformers.trainer", PART, lambda module: _follow_trainer(session, module))


def _follow_trainer(session: Session, module: ModuleType) -> None:
    from rankwatch.frameworks.torch.adapting import End, begin_evaluation, settings_of
    from rankwatch.frameworks.torch.patching import observe
    from rankwatch.probes.saves import saves

    def on_event(handler: Any, event: str, args: Any, state: Any, *_: Any, **details: Any) -> None:
        if event in ("on_train_begin", "on_step_begin"):
            session.follow_count(state.global_step)
        if event == "on_train_begin":
            model_type = getattr(getattr(handler.model, "config", None), "model_type", None)
            config = {**settings_of(args, _ARGUMENTS), "model_type": model_type}
            session.record_framework("transformers", sys.modules["transformers"].__version__, config)
        elif event == "on_log":
            session.log(details["logs"])
            # After the last update there is no step left to carry them.
            if state.global_step >= state.max_steps:
                session.record_event("trainer.log", details["logs"])

    def on_evaluation(*_: Any, **options: Any) -> End:
        end = begin_evaluation(session, options.get("metric_key_prefix", "eval"))
        return lambda outcome: end(getattr(outcome, "metrics", None) or {}, outcome)

    def on_save(trainer: Any, model: Any, trial: Any = None, *_: Any, **__: Any) -> End:
        name = f"{module.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        return saves(session).begin_save(os.path.join(trainer._get_output_dir(trial=trial), name)).end

    def on_load(trainer: Any, resume_from_checkpoint: Any, *_: Any, **__: Any) -> End:
        return saves(session).begin_load(resume_from_checkpoint).end

    observe(module.CallbackHandler, "call_event", PART, on_event)
    observe(module.Trainer, "evaluation_loop", PART, on_evaluation)
    observe(module.Trainer, "_save_checkpoint", PART, on_save)
    observe(module.Trainer, "_load_from_checkpoint", PART, on_load)
