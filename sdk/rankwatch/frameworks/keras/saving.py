"""Marks each file that Keras saves or loads."""

import os
from collections.abc import Callable
from typing import Any

from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

from rankwatch.probes.saves import saves
from rankwatch.safety.patching import observe
from rankwatch.session.session import Session

_PART = "the keras saves"


def follow_saves(session: Session) -> None:
    def on_save(model: Any, filepath: Any, *_: Any, **options: Any) -> Callable[[Any], None] | None:
        # A model is also pickled by way of a buffer; shards go into files of other names.
        if not isinstance(filepath, str | os.PathLike) or options.get("max_shard_size"):
            return None
        return saves(session).begin_save(filepath, collective=False).end

    def on_load(filepath: Any, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        return saves(session).begin_load(filepath).end if isinstance(filepath, str | os.PathLike) else None

    observe(saving_lib, "save_model", _PART, on_save)
    observe(saving_lib, "save_weights_only", _PART, on_save)
    observe(legacy_h5_format, "save_model_to_hdf5", _PART, on_save)
    observe(saving_lib, "load_model", _PART, on_load)
    observe(saving_lib, "load_weights_only", _PART, lambda model, filepath, *_, **__: on_load(filepath))
