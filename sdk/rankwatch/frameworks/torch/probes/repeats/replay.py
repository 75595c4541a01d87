"""Runs the forward and the backward of a few layers a second time, right after the first.

Only standard layers are replayed: they have no state, draw no random numbers and start no collective,
which cannot be known of the user's own. Backward is replayed by calling the layer's autograd nodes again,
so no `.grad` is touched and no tensor is kept.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rankwatch.frameworks.torch.module_calls import Call, Listener
from rankwatch.safety.guard import guarded
from rankwatch.schema.integrity import Comparison, Outcome
from rankwatch.schema.steps import DETAILS
from rankwatch.session.recorder import Recorder
from rankwatch.tensors import Measurement, capturing, measure
from rankwatch.tensors.torch_tensors import dense_storage, unobserved
from rankwatch.tensors.watched import dtype_name

PART = "replay"

_TORCH_LAYERS = """
    Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d
    LayerNorm GroupNorm RMSNorm Embedding GELU
"""
_LAYERS = {getattr(nn, name) for name in _TORCH_LAYERS.split()}
_GPT2_LINEAR = "transformers.pytorch_utils.Conv1D"
_ARITHMETIC_NODES = (
    *("Addmm", "Mm", "Bmm", "Convolution", "Embedding", "Gelu"),
    *("NativeLayerNorm", "NativeGroupNorm", "FusedRmsNorm"),
)
# A GPU may run these with atomic additions. In half precision two results then agree often enough to pass
# the calibration, and differ later in one element, just as after a fault.
_ATOMIC_NODES = ("Convolution", "Embedding")
_DEVICES_WITH_ATOMICS = ("cuda",)
_UNORDERED = "on a GPU their additions have no fixed order, unless the job asks for deterministic algorithms"
# A standard layer makes fewer autograd nodes than this.
_MAX_NODES = 16
# A replay holds a second result for a moment, and a job may have no memory to spare.
_MAX_RESULT_BYTES = 512 << 20
_ORDINARY = (torch.Tensor, nn.Parameter)


def is_replayable(module: nn.Module) -> bool:
    kind = type(module)
    is_standard = kind in _LAYERS or f"{kind.__module__}.{kind.__name__}" == _GPT2_LINEAR
    # With a max_norm, an embedding's forward writes to its weight.
    is_pure = getattr(module, "max_norm", None) is None
    return is_standard and is_pure and "forward" not in vars(module) and not module._forward_pre_hooks


class Replay(Listener):
    def __init__(self, recorder: Recorder, chosen: set[str]) -> None:
        self._recorder = recorder
        self._chosen = chosen
        self._awaiting_graph: set[str] = set()
        self._pairs: list[tuple[Comparison, Measurement]] = []
        # Cleared when the step ends: a retained graph may be run again later.
        self.is_open = True

    @property
    def size(self) -> int:
        return len(self._pairs)

    def returned(self, call: Call, output: Any) -> None:
        if call.name in (self._awaiting_graph if call.recomputing else self._chosen):
            guarded(PART)(self._replay)(call, output)

    def _replay(self, call: Call, output: Any) -> None:
        self._chosen.discard(call.name)
        self._awaiting_graph.discard(call.name)
        if reason := _obstacle(call, output):
            self._recorder.coverage.skip(f"replay of {call.name}", reason)
            return
        key = _calibration_key(call, output)
        if not call.recomputing:
            self._replay_forward(call, output, key)
        if output.grad_fn is None:
            # Reentrant checkpointing builds the graph only when it recomputes.
            self._awaiting_graph.add(call.name)
        elif _saved_tensors_are_plain():
            self._hook_backward(call, output, key)
        else:
            self._recorder.coverage.skip(
                "replay of backward",
                "where checkpointing or offloading hands out each saved tensor only once",
            )

    def _replay_forward(self, call: Call, output: torch.Tensor, key: str) -> None:
        # Its forward is a convolution's backward.
        if getattr(call.module, "transposed", False) and _may_use_atomics("Convolution", output):
            self._recorder.coverage.skip("replay of transposed convolutions", _UNORDERED)
            return
        try:
            # In the job's own grad mode, which can choose the kernel; what autograd would keep is dropped.
            with torch.autograd.graph.saved_tensors_hooks(_dropped, _dropped):
                again = type(call.module).forward(call.module, call.args[0])
        except torch.cuda.OutOfMemoryError:
            self._recorder.coverage.skip(f"replay of {call.name}", "there was no memory for it")
        else:
            self._compare(Comparison(call.name, "output0", dtype_name(output.dtype), key), output, again)

    def _hook_backward(self, call: Call, output: torch.Tensor, key: str) -> None:
        for node in _nodes_between(output.grad_fn, call.args[0].grad_fn):
            if _may_use_atomics(node.name(), output):
                self._recorder.coverage.skip("replay of backward in convolutions and embeddings", _UNORDERED)
            elif node.name().startswith(_ARITHMETIC_NODES):
                labels = [_label(following, call.module) for following, _ in node.next_functions]
                # The hook must not refer to its node, or neither would ever be freed.
                replay = functools.partial(self._replay_node, call.name, key, labels)
                node.register_hook(guarded(PART)(replay))

    def _replay_node(self, name: str, key: str, labels: list[str], results: Any, arriving: Any) -> None:
        # A backward that builds a graph, or runs under a mode, takes other kernels than the replay would.
        if not self.is_open or torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack():
            return
        if not all(type(gradient) is torch.Tensor for gradient in arriving):
            return
        began = time.perf_counter()
        with unobserved():
            try:
                repeated = torch._C._current_autograd_node()(*arriving)
            except torch.cuda.OutOfMemoryError:
                return
            repeated = repeated if isinstance(repeated, tuple) else (repeated,)
            for label, first, second in zip(labels, results, repeated, strict=False):
                if first is not None and second is not None and not first.is_sparse:
                    # The engine has done the same to the first result.
                    second = second.sum_to_size(first.shape).to(first.dtype)
                    self._compare(
                        Comparison(name, label, dtype_name(first.dtype), f"{key} {label}"), first, second
                    )
        self._recorder.spend(DETAILS, time.perf_counter() - began)

    def _compare(self, comparison: Comparison, first: torch.Tensor, second: torch.Tensor) -> None:
        measurement = measure([first, second])
        if not measurement.skipped:
            self._pairs.append((comparison, measurement))

    def measurements(self) -> list[Measurement]:
        return [measurement for _, measurement in self._pairs]

    def comparisons(self) -> list[Comparison]:
        """On the export thread."""
        for comparison, measurement in self._pairs:
            first, second = map(Outcome.of, measurement.stats())
            if first.fingerprint != second.fingerprint:
                comparison.differing = first, second
        return [comparison for comparison, _ in self._pairs]


def _obstacle(call: Call, output: Any) -> str | None:
    tensors = [*call.args, output]
    parameters = [each for key in ("weight", "bias") if (each := getattr(call.module, key, None)) is not None]
    if len(call.args) != 1 or call.kwargs or any(type(each) not in _ORDINARY for each in tensors):
        return "it was not called with one ordinary tensor"
    if any(type(each) not in _ORDINARY or not each.numel() for each in parameters):
        return "its parameters are sharded or of a special kind"
    if any(each.numel() * each.itemsize > _MAX_RESULT_BYTES for each in (*tensors, *parameters)):
        return f"a second copy of its results would take more than {_MAX_RESULT_BYTES >> 20} MiB"
    if any(each.is_contiguous() and dense_storage(each) is None for each in parameters):
        return "its parameters are freed after each use"
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode, such as selective checkpointing, would see the extra work"
    if capturing():
        return "a CUDA graph was being captured"
    return None


def _may_use_atomics(node_name: str, output: torch.Tensor) -> bool:
    if output.device.type not in _DEVICES_WITH_ATOMICS or not node_name.startswith(_ATOMIC_NODES):
        return False
    by_cudnn_setting = node_name.startswith("Convolution") and torch.backends.cudnn.deterministic
    return not (by_cudnn_setting or torch.are_deterministic_algorithms_enabled())


def _calibration_key(call: Call, output: torch.Tensor) -> str:
    """Layers with the same key run the same kernels."""
    module = call.module
    weight = getattr(module, "weight", None)
    key = (
        f"{type(module).__name__} {dtype_name(output.dtype)} {() if weight is None else tuple(weight.shape)}"
    )
    if isinstance(module, nn.modules.conv._ConvNd):
        # Each size of input gets its own algorithm, and only some are deterministic.
        key += f" {tuple(call.args[0].shape)} {module.stride} {module.groups}"
    # A hook of the user's may change the output.
    return f"{key} {call.name} {list(module._forward_hooks)}" if module._forward_hooks else key


def _saved_tensors_are_plain() -> bool:
    hooks_in_force = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks_in_force is not None and hooks_in_force(True) is None


def _dropped(_: Any) -> None:
    return None


def _nodes_between(last: Any, before_first: Any) -> Iterator[Any]:
    waiting = [last]
    seen: list[Any] = []
    while waiting and len(seen) < _MAX_NODES:
        node = waiting.pop()
        if node is not None and node is not before_first and not any(node is other for other in seen):
            seen.append(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _label(node: Any, module: nn.Module) -> str:
    """Names a node's result after the parameter that it reaches through transposes and casts."""
    for _ in range(3):
        if node is None or len(node.next_functions) != 1:
            break
        node = node.next_functions[0][0]
    variable = getattr(node, "variable", None)
    names = (name for name, parameter in module._parameters.items() if parameter is variable)
    return f"gradient of {next(names, 'input0') if variable is not None else 'input0'}"
