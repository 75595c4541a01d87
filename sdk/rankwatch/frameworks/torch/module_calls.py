"""Shows the calls of a model's modules to listeners, by wrapping `nn.Module.__call__` while any listens.

Forward hooks would switch off fused paths, make the compiler warn, and stay on the model. The wrapper is
out of the way whenever the compiler traces or a compiled module runs, so it changes no graph.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from rankwatch.frameworks.torch.discovery import innermost, unwrapped
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.safety.guard import guarded
from rankwatch.schema.steps import DETAILS
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.recorder import Recorder
from rankwatch.tensors import capturing
from rankwatch.tensors.watched import Watched, dtype_name

_PART = "watching module calls"
_COMPILED = "torch.compile runs them, so their activations are not covered"
# Of one call's arguments or result. A cache of keys and values can hold hundreds.
_MAX_TENSORS = 16
_MAX_NESTING = 3
_NO_BACKWARD = -1

_compiler_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)


class Call(NamedTuple):
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Made inside backward, as activation checkpointing does.
    recomputing: bool


class Listener:
    def entering(self, call: Call) -> None:
        pass

    def returned(self, call: Call, output: Any) -> None:
        pass

    def raised(self, call: Call) -> None:
        pass


class ModuleCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._source = torch_source(recorder)
        self._source.on_refresh.append(self._forget_names)
        self._named: dict[int, tuple[str, weakref.ref[nn.Module]]] | None = None
        self._listeners: list[Listener] = []
        self._pauses = 0
        self._thread = 0
        self._original: Callable[..., Any] = nn.Module.__call__
        self._wrapper: Callable[..., Any] | None = None

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Under the names that their parameters start with. A root goes by the name of its class."""
        for name, ref in self._names().values():
            if (module := ref()) is not None:
                yield name, module

    def name_of(self, module: object) -> str:
        """Empty for one that is no part of the model."""
        name, ref = self._names().get(id(module), ("", None))
        return name if ref is not None and ref() is module else ""

    def listen(self, listener: Listener) -> bool:
        """From the start of a phase. Returns whether the calls can be seen."""
        if _compiler_callback():
            self._recorder.coverage.skip("the model's modules", _COMPILED)
            return False
        if capturing():
            return False
        if not self._listeners:
            self._names()
            self._thread, self._pauses = threading.get_ident(), 0
            # Each time, since `torch.compiler.reset` forgets them.
            torch._dynamo.callback_handler.register_start_callback(self._pause)
            torch._dynamo.callback_handler.register_end_callback(self._resume)
        if listener not in self._listeners:
            self._listeners = [*self._listeners, listener]
        self._update_wrapper()
        return True

    def leave(self, listener: Listener) -> None:
        self._listeners = [other for other in self._listeners if other is not listener]
        self._update_wrapper()
        if not self._listeners:
            handler = torch._dynamo.callback_handler
            handler.start_callbacks[:] = [each for each in handler.start_callbacks if each != self._pause]
            handler.end_callbacks[:] = [each for each in handler.end_callbacks if each != self._resume]

    def _pause(self, *_: Any) -> None:
        self._pauses += 1
        self._update_wrapper()

    def _resume(self, *_: Any) -> None:
        self._pauses = max(self._pauses - 1, 0)
        self._update_wrapper()

    def _update_wrapper(self) -> None:
        wanted = self._listeners and not self._pauses
        current = vars(nn.Module)["__call__"]
        if wanted and current is not self._wrapper:
            if self._wrapper is None or current is not self._original:
                self._original, self._wrapper = current, self._wrap(current)
            nn.Module.__call__ = self._wrapper
        elif not wanted and current is self._wrapper:
            nn.Module.__call__ = self._original

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        enter, tell = guarded(_PART)(self._enter), guarded(_PART)(self._tell)

        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Past a graph break, any Python function of ours would be compiled.
            if _compiler_callback():
                return original(module, *args, **kwargs)
            call, compiled = enter(module, args, kwargs) or (None, False)
            try:
                output = original(module, *args, **kwargs)
            except BaseException:
                tell(call, compiled, "raised")
                raise
            tell(call, compiled, "returned", output)
            return output

        torch._dynamo.eval_frame.skip_code(__call__.__code__)
        return functools.wraps(original)(__call__)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Call | None, bool]:
        recomputing = torch._C._current_graph_task_id() != _NO_BACKWARD
        if not (recomputing or threading.get_ident() == self._thread):
            return None, False
        name, ref = (self._named or {}).get(id(module), ("", None))
        # Inside torch.func, tensors are wrappers that hold no memory and take no hooks.
        seen = ref is not None and ref() is module and torch._C._functorch.peek_interpreter_stack() is None
        call = Call(name, module, args, kwargs, recomputing) if seen else None
        self._tell(call, False, "entering")
        if compiled := is_compiled(module):
            self._pause()
            self._recorder.coverage.skip(
                f"the modules inside {name or type(innermost(module)).__name__}", _COMPILED
            )
        return call, compiled

    def _tell(self, call: Call | None, was_compiled: bool, event: str, *arguments: Any) -> None:
        if was_compiled:
            self._resume()
        if call is None:
            return
        began = time.perf_counter()
        for listener in self._listeners:
            getattr(listener, event)(call, *arguments)
        self._recorder.spend(DETAILS, time.perf_counter() - began)

    def _forget_names(self) -> None:
        self._named = None

    def _names(self) -> dict[int, tuple[str, "weakref.ref[nn.Module]"]]:
        if self._named is None:
            self._named = {}
            owners = {id(place.module()): place.name.rpartition(".")[0] for place in self._source.places}
            for prefix, root in self._source.roots:
                inside = list(_walk(root, "", set()))
                # Several roots are told apart by a prefix that only their parameters' names show.
                prefixes = (
                    f"{owners[id(module)]}.".removesuffix(path).lstrip(".")
                    for path, module in inside
                    if id(module) in owners
                )
                prefix = next(prefixes, prefix)
                for path, module in inside:
                    name = (prefix + path).removesuffix(".") or type(innermost(module)).__name__
                    self._named.setdefault(id(module), (name, weakref.ref(module)))
        return self._named


@functools.cache
def module_calls(recorder: Recorder) -> ModuleCalls:
    return ModuleCalls(recorder)


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Paths end in a dot. A compiled module stands for the one inside it; other wrappers are left out."""
    if id(module) in seen:
        return
    seen.add(id(module))
    inner = unwrapped(module)
    if inner is None or "_orig_mod" in module._modules:
        yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, path if child is inner else f"{path}{name}.", seen)


def is_compiled(module: nn.Module) -> bool:
    forward = module.forward
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or (hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(forward, "_torchdynamo_disable"))
    )


def inputs_of(call: Call) -> list[Watched]:
    found = [(f"input{index}", tensor) for index, tensor in enumerate(_tensors(call.args))]
    for keyword, value in call.kwargs.items():
        found += [(f"input.{keyword}{index or ''}", tensor) for index, tensor in enumerate(_tensors(value))]
    return _activations(call, found)


def outputs_of(call: Call, output: Any) -> list[Watched]:
    return _activations(call, [(f"output{index}", tensor) for index, tensor in enumerate(_tensors(output))])


def _activations(call: Call, found: list[tuple[str, torch.Tensor]]) -> list[Watched]:
    # No shape: it changes with every batch, and each new one would take an id.
    return [
        Watched(TensorInfo(f"{call.name}:{label}", dtype_name(tensor.dtype), ()), tensor)
        for label, tensor in found[:_MAX_TENSORS]
    ]


def _tensors(value: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if depth == _MAX_NESTING or not isinstance(value, list | tuple | Mapping):
        return []
    items = list(value.values()) if isinstance(value, Mapping) else value
    return [tensor for item in items[:_MAX_TENSORS] for tensor in _tensors(item, depth + 1)]
