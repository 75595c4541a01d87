"""The Accelerate adapter. Its loop is the user's own, so steps and tensors come from what it wraps."""

import os
from typing import Any

import accelerate

from rankwatch.frameworks.torch import adapter
from rankwatch.frameworks.torch.adapting import End, note_gradient_norm, plain_setting, settings_of
from rankwatch.frameworks.torch.patching import observe
from rankwatch.probes.saves import saves
from rankwatch.safety.patching import on_success
from rankwatch.session.session import Session

PART = "the accelerate adapter"

_SETTINGS = """
    distributed_type mixed_precision gradient_accumulation_steps split_batches even_batches dispatch_batches
"""


def install(session: Session) -> None:
    def on_prepare(accelerator: Any, *_: Any, **__: Any) -> End:
        def describe(_: Any) -> None:
            config = settings_of(accelerator, _SETTINGS)
            if plugin := getattr(accelerator.state, "fsdp_plugin", None):
                config["fsdp_state_dict_type"] = plain_setting(plugin.state_dict_type)
            session.record_framework("accelerate", accelerate.__version__, config)

        return on_success(describe)

    def on_log(accelerator: Any, values: Any, *_: Any, **__: Any) -> None:
        session.log(values)

    def on_clipping(_accelerator: Any, *args: Any, **kwargs: Any) -> End:
        adapter(session).on_clip(*args, **kwargs)
        return on_success(lambda norm: note_gradient_norm(session, norm))

    def on_save(accelerator: Any, output_dir: Any = None, *_: Any, **__: Any) -> End | None:
        if accelerator.project_configuration.automatic_checkpoint_naming:
            name = f"checkpoint_{accelerator.save_iteration}"
            output_dir = accelerator.project_dir and os.path.join(
                accelerator.project_dir, "checkpoints", name
            )
        return saves(session).begin_save(output_dir).end if output_dir else None

    def on_load(accelerator: Any, input_dir: Any = None, *_: Any, **__: Any) -> End | None:
        return saves(session).begin_load(os.path.expanduser(input_dir)).end if input_dir else None

    observe(accelerate.Accelerator, "prepare", PART, on_prepare)
    observe(accelerate.Accelerator, "log", PART, on_log)
    observe(accelerate.Accelerator, "save_state", PART, on_save)
    observe(accelerate.Accelerator, "load_state", PART, on_load)
    # Versions without it clip with torch's function, which the torch adapter sees.
    if hasattr(accelerate.Accelerator, "_clip_grad_norm_dtensor_aware"):
        observe(accelerate.Accelerator, "_clip_grad_norm_dtensor_aware", PART, on_clipping)
