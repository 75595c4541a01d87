"""Follows the saves and loads of torch.distributed.checkpoint."""

import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rankwatch.checkpoint.nested import named_leaves
from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.probes.saves import End, follows_loads, trains
from rankwatch.probes.saves import Shard, Transfer, saves
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import when_imported
from rankwatch.session.probe import Probe

if TYPE_CHECKING:
    from rankwatch.session.recorder import Recorder


class DistributedCheckpoints(Probe):
    name = "torch.distributed.checkpoint"

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__(recorder)
        self._saves = saves(recorder)
        # `.save` is (transfer, writer) and `.load` a transfer, while their state is yet to be fingerprinted.
        self._awaited = threading.local()
        when_imported("torch.distributed.checkpoint", self.part, self._install)

    def _install(self, package: ModuleType) -> None:
        saver, loader = package.state_dict_saver, package.state_dict_loader
        for module, name, observer in (
            (saver, "save", self._on_save),
            (saver, "async_save", self._on_save),
            (saver, "save_state_dict", self._on_save_state_dict),
            (loader, "load", self._on_load),
            (loader, "load_state_dict", self._on_load),
        ):
            if hasattr(module, name):
                observe(module, name, self.part, observer)
                setattr(package, name, getattr(module, name))
        # These see the state once its objects have given their tensors. Asking them again starts collectives.
        for module, name, observer in (
            (saver, "_stateful_to_state_dict", lambda *_, **__: self._fingerprint_saved),
            (loader, "_load_state_dict", self._on_fill),
        ):
            if hasattr(module, name):
                observe(module, name, self.part, observer)

    def _on_save(
        self, state_dict: Any = None, storage_writer: Any = None, *_: Any, **options: Any
    ) -> End | None:
        path = _path_of(storage_writer, options)
        if path is None or not trains(self.recorder):
            return None
        save = self._saves.begin_save(path)
        if _plans_as_given(options):
            alone = options.get("no_dist") or not dist.is_initialized()
            self._awaited.save = save, 0 if alone else dist.get_rank(options.get("process_group"))

        def end(outcome: Any) -> None:
            self._awaited.save = None
            upload = getattr(outcome, "upload_completion", outcome)
            if hasattr(upload, "add_done_callback"):
                save.unblock()
                upload.add_done_callback(guarded(self.part)(lambda done: save.end(_error_of(done))))
            else:
                save.end(outcome)

        return end

    def _on_save_state_dict(
        self, state_dict: Any = None, storage_writer: Any = None, *rest: Any, **options: Any
    ) -> End | None:
        end = self._on_save(state_dict, storage_writer, **options)
        # A planner or a group may be among the positional arguments.
        self._fingerprint_saved({} if rest else state_dict)
        return end

    def _fingerprint_saved(self, state: Any) -> None:
        awaited, self._awaited.save = getattr(self._awaited, "save", None), None
        if awaited and awaited[0].wants_fingerprints:
            awaited[0].fingerprint_shards(list(_shards_in(state)), writer=awaited[1])

    def _on_load(
        self, state_dict: Any = None, storage_reader: Any = None, *_: Any, **options: Any
    ) -> End | None:
        path = _path_of(storage_reader, options)
        if path is None or not follows_loads(self.recorder):
            return None
        load = self._saves.begin_load(path)
        self._awaited.load = load if _plans_as_given(options) else None
        return load.end

    def _on_fill(self, state_dict: Any = None, *_: Any, **__: Any) -> End | None:
        load: Transfer | None = getattr(self._awaited, "load", None)
        self._awaited.load = None
        if load is None or not load.wants_fingerprints:
            return None
        return lambda outcome: load.fingerprint_shards(
            [] if isinstance(outcome, BaseException) else list(_shards_in(state_dict))
        )


def _path_of(storage: Any, options: dict[str, Any]) -> Any:
    """None for storage of the user's own, whose ids need not be paths."""
    if storage is not None and not hasattr(storage, "fs"):
        return None
    path = options.get("checkpoint_id") or getattr(storage, "path", None)
    return path if isinstance(path, str | os.PathLike) else None


def _plans_as_given(options: dict[str, Any]) -> bool:
    """Another planner may rename or convert tensors on their way."""
    planner = options.get("planner")
    return planner is None or type(planner).__name__ in ("DefaultSavePlanner", "DefaultLoadPlanner")


def _error_of(future: Any) -> BaseException | None:
    try:
        future.result()
    except BaseException as error:  # CheckpointException is no Exception.
        return error
    return None


def _shards_in(state: Any) -> Iterator[Shard]:
    for name, value in named_leaves(state):
        if not isinstance(value, torch.Tensor):
            continue
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            yield name, (), value
        elif hasattr(value, "local_shards"):
            yield from (
                (name, tuple(shard.metadata.shard_offsets), shard.tensor) for shard in value.local_shards()
            )
        elif hasattr(value, "__create_chunk_list__") and hasattr(value, "_local_tensor"):
            chunks = value.__create_chunk_list__() if value.device_mesh.get_coordinate() is not None else []
            if len(chunks) == 1:
                yield name, tuple(chunks[0].offsets), value._local_tensor
