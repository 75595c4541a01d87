"""Follows torch.save, torch.load, their safetensors counterparts, and `load_state_dict` after them."""

import functools
import io
import itertools
import os
import re
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from rankwatch.checkpoint.nested import MODULE_PARTS, Children, named_leaves, plain_children
from rankwatch.frameworks.torch.patching import observe, observed
from rankwatch.frameworks.torch.probes.resumes import Resumes
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.probes.saves import Transfer, saves
from rankwatch.safety.patching import on_success, when_imported
from rankwatch.safety.user_text import packable
from rankwatch.schema.steps import DATA
from rankwatch.session.probe import Probe

if TYPE_CHECKING:
    from rankwatch.session.recorder import Recorder

End = Callable[[Any], None]

# Jobs also keep samples and activations in these formats, by the thousand.
_MAX_OTHER_FILES = 200
# A state can hold a list of a million numbers, in which no tensor need be looked for.
_MAX_LEAVES = 500_000
_MAX_LACKING = 20
_SHARD = re.compile(r"\d+-of-\d+|shard|(rank|part)[-_]?\d", re.IGNORECASE)
_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.")
_PLAIN_FILES = (
    io.BufferedWriter,
    io.BufferedReader,
    io.BufferedRandom,
    io.FileIO,
    tempfile._TemporaryFileWrapper,
)


class _Origin(NamedTuple):
    """Where a loaded tensor came from."""

    storage: weakref.ref[Any]
    version: int
    path: str
    name: str


class TorchFiles(Probe):
    name = "torch.save"

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__(recorder)
        self._saves = saves(recorder)
        self._other_files = 0
        self._origins: dict[int, _Origin] = {}
        self._resumes = Resumes(recorder)
        # It numbers the step, so it comes before any probe that records.
        recorder.add_probe("adapter", self._resumes)
        for name, observer in (("save", self._on_torch_save), ("load", self._on_torch_load)):
            observe(torch.serialization, name, self.part, observer)
            # Pickle requires both names to hold the same function.
            setattr(torch, name, getattr(torch.serialization, name))
        observe(nn.Module, "load_state_dict", self.part, self._on_load_state_dict)
        when_imported("safetensors.torch", self.part, self._follow_safetensors)
        when_imported("transformers.modeling_utils", self.part, self._follow_pretrained)

    def _follow_safetensors(self, module: ModuleType) -> None:
        observe(module, "save_file", self.part, self._on_save_file)
        observe(module, "load_file", self.part, self._on_load_file)

    def _follow_pretrained(self, module: ModuleType) -> None:
        original = vars(module.PreTrainedModel)["from_pretrained"].__func__
        module.PreTrainedModel.from_pretrained = classmethod(
            observed(original, self.part, self._on_from_pretrained)
        )

    def _on_from_pretrained(
        self, _: type, /, pretrained_model_name_or_path: Any = None, *__: Any, **options: Any
    ) -> End | None:
        """It reads tensors one by one and fills the model itself, so neither shows otherwise."""
        folder = pretrained_model_name_or_path
        if not isinstance(folder, str | os.PathLike) or not follows_loads(self.recorder):
            return None
        folder = os.path.join(folder, options.get("subfolder") or "")

        def loaded(model: Any) -> None:
            # A model that no watched job saved has no standing to inherit, and may be large to verify.
            if isinstance(model, nn.Module) and self._resumes.knows(folder):
                load = self._saves.begin_load(folder)
                load.end()
                self._resumes.note_fill(model, load.whole.path, None)

        return on_success(loaded) if os.path.isfile(os.path.join(folder, "config.json")) else None

    def _on_torch_save(self, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> End | None:
        # Under skip_data, room is left in the file for someone else to fill.
        skips_data = getattr(getattr(torch.serialization, "_serialization_tls", None), "skip_data", False)
        return None if skips_data else self._begin_save(obj, f)

    def _on_save_file(self, tensors: Any = None, filename: Any = None, *_: Any, **__: Any) -> End | None:
        return self._begin_save(tensors, filename)

    def _on_torch_load(self, f: Any = None, map_location: Any = None, *_: Any, **options: Any) -> End | None:
        # Reading a mapped file would fetch all of it, where the job may want a slice.
        return self._begin_load(f, fingerprints=not options.get("mmap"))

    def _on_load_file(self, filename: Any = None, *_: Any, **__: Any) -> End | None:
        return self._begin_load(filename, fingerprints=True)

    def _begin_save(self, state: Any, target: Any) -> End | None:
        path = _path_of(target)
        if path is None or not trains(self.recorder):
            return None
        tensors = _tensors_in(state)
        holds_weights = self._holds_weights(tensors)
        if not holds_weights and not self._saves.open and not self._follows_another_file():
            self._saves.session.before_save()
            return None
        save = self._saves.begin_save(path, collective=False, holds_weights=holds_weights)
        save.claim_file()
        save.fingerprint(tensors)
        is_whole = save.whole is save and not _SHARD.search(os.path.basename(save.path))
        if holds_weights and is_whole and self._saves.on_training_thread:
            save.lacks = _lacking(self._resumes.trained_shapes(), tensors)[:_MAX_LACKING]
        return save.end

    def _begin_load(self, source: Any, fingerprints: bool) -> End | None:
        path = _path_of(source)
        if path is None or not follows_loads(self.recorder):
            return None
        if not self._saves.open and not self._follows_another_file():
            return None
        load = self._saves.begin_load(path)

        def end(outcome: Any) -> None:
            if fingerprints and load.wants_fingerprints:
                tensors = _tensors_in(outcome)
                load.fingerprint(tensors)
                self._remember(load, tensors)
                self._other_files -= self._holds_weights(tensors)
            load.end(outcome)

        return end

    def _follows_another_file(self) -> bool:
        if self._other_files >= _MAX_OTHER_FILES:
            why = (
                f"only the first {_MAX_OTHER_FILES} that hold no weights are followed, and no load after them"
            )
            self.recorder.coverage.skip("some saved and loaded files", why)
            return False
        self._other_files += 1
        return True

    def _holds_weights(self, tensors: dict[str, torch.Tensor]) -> bool:
        """By memory, or by name for a copy that was moved, cast or gathered."""
        weights = self.recorder.source.weights()
        names = {weight.info.name for weight in weights}
        addresses = {_address(weight.tensor) for weight in weights} - {0}
        return any(
            _address(tensor) in addresses
            or name.endswith((".weight", ".bias"))
            or not names.isdisjoint(_tails(name))
            for name, tensor in tensors.items()
        )

    def _remember(self, load: Transfer, tensors: dict[str, torch.Tensor]) -> None:
        self._origins = {key: origin for key, origin in self._origins.items() if origin.storage() is not None}
        if load.whole is load:
            for name, tensor in tensors.items():
                if not tensor.is_inference():
                    # By way of its storage: `swap_tensors` refuses a tensor that has a weak reference.
                    storage = weakref.ref(tensor.untyped_storage())
                    self._origins[id(tensor)] = _Origin(storage, tensor._version, load.path, name)

    def _on_load_state_dict(
        self, module: nn.Module, state_dict: Any = None, *_: Any, **__: Any
    ) -> End | None:
        if not isinstance(state_dict, dict) or not (self._origins or self._resumes.is_loading()):
            return None
        return functools.partial(self._check_restored, module, state_dict)

    def _check_restored(self, module: nn.Module, state: dict[str, Any], outcome: Any) -> None:
        if isinstance(outcome, BaseException):
            return
        origins = (self._origins.get(id(given)) for given in state.values())
        self._resumes.note_fill(
            module, next((one.path for one in origins if one and one.storage() is not None), None), outcome
        )
        by_path: dict[str, dict[str, torch.Tensor]] = {}
        for name, restored in _copied_as_given(module).items() if self._origins else ():
            given: Any = state.get(name)
            origin = self._origins.get(id(given))
            if (
                origin
                and _is_plain(given)
                and origin.storage() is given.untyped_storage()
                and origin.version == given._version
            ):
                by_path.setdefault(origin.path, {})[origin.name] = restored
        for path, tensors in by_path.items():
            load = self._saves.begin_load(path)
            if load.whole is load:
                load.into_model = True
                load.fingerprint(tensors)
            load.end()


def trains(recorder: "Recorder") -> bool:
    """Whether a save should make this process a rank: converters and writer processes have no optimizer."""
    has_begun = recorder.exporter is not None or bool(torch_source(recorder).optimizers)
    return has_begun and recorder.is_open and torch.utils.data.get_worker_info() is None


def follows_loads(recorder: "Recorder") -> bool:
    return recorder.is_open and not recorder.in_phase(DATA) and torch.utils.data.get_worker_info() is None


def _path_of(target: Any) -> Any:
    """None for a buffer, a device, a compressed stream, or a place in the middle of a file."""
    # Lightning loads through fsspec, which wraps a local file.
    if type(target).__name__ == "LocalFileOpener" and vars(target).get("mode") == "rb":
        target = vars(target).get("f")
    if isinstance(target, _PLAIN_FILES):
        target = target.name if not target.closed and target.seekable() and target.tell() == 0 else None
    if not isinstance(target, str | os.PathLike) or (os.path.exists(target) and not os.path.isfile(target)):
        return None
    return target


def _children(value: Any) -> Children:
    if isinstance(value, nn.Module):
        return ((None, vars(value).get(part)) for part in MODULE_PARTS)
    return plain_children(value)


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def _tensors_in(state: Any) -> dict[str, torch.Tensor]:
    """Without those whose name is not theirs alone, as with the keys 1 and "1"."""
    tensors, repeated = {}, set()
    for name, value in itertools.islice(named_leaves(state, _children), _MAX_LEAVES):
        if isinstance(value, torch.Tensor) and _is_plain(local := getattr(value, "_local_tensor", value)):
            if name in tensors:
                repeated.add(name)
            tensors[name] = local
    return {name: tensor for name, tensor in tensors.items() if name not in repeated}


def _address(tensor: Any) -> int:
    try:
        return tensor.data_ptr() if _is_plain(tensor) else 0
    except RuntimeError:
        return 0


def _tails(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[at:]) for at in range(len(parts)))


def _lacking(trained: dict[str, tuple[int, ...]], saved: dict[str, torch.Tensor]) -> list[str]:
    """Nothing for a file that is not meant to hold the model, such as an adapter's or a submodule's."""
    named, unnamed = set(), Counter[tuple[int, ...]]()
    for name, tensor in saved.items():
        if found := trained.keys() & _tails(name):
            named.add(max(found, key=len))
        elif not _OPTIMIZER_STATE.search(name):
            unnamed[tuple(tensor.shape)] += 1
    # One of the same shape under another name may be it: tied, or renamed on the way.
    lacking = [name for name, shape in trained.items() if name not in named and not unnamed[shape]]
    return [packable(name) for name in lacking] if 2 * len(named) > len(trained) else []


def _copied_as_given(root: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that `load_state_dict` only copies into: not tied, and under no hook that may convert."""
    tensors: dict[str, torch.Tensor] = {}
    for prefix, module in root.named_modules(remove_duplicate=False):
        loader = type(module)._load_from_state_dict
        if (
            module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
            or not loader.__module__.startswith("torch.nn.")
        ):
            return {}
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if _is_plain(tensor) and name not in module._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}" if prefix else name] = tensor
    holders = Counter(_address(tensor) for tensor in tensors.values())
    return {name: tensor for name, tensor in tensors.items() if holders[_address(tensor)] == 1}
