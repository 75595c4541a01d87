"""Shows calls of some aten operators to a handler, through kernels at the dispatcher's `BackendSelect` key.

That key is below autograd, autocast, DTensor and dispatch modes, and Inductor's library calls pass it too. A
Python kernel there costs every call about 12 µs, so it is registered only for the steps that need it. To
remove it while another thread is inside the operator is a segmentation fault: see `idle_threads`.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rankwatch.frameworks.torch.idle_threads import call_if_others_wait

# What the way into Python and back adds to a call, when the operator before it has emptied the caches.
CROSSING_S = 12e-6

# Given the operator, the keys that are left, and the arguments, it runs the operator.
Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_NO_BACKWARD = -1


class Interception:
    """An operator is any object whose `overload` is an aten overload."""

    def __init__(self) -> None:
        # Without one, calls pass straight through.
        self.handler: Handler | None = None
        self.calls = 0
        self._library: Any = None
        self._kernels: dict[Any, Callable[..., Any]] = {}
        self._registered: set[Any] = set()
        self._has_native_caller = False

    @property
    def is_installed(self) -> bool:
        return bool(self._registered)

    def install(self, operators: Iterable[Any]) -> None:
        if self._library is None:
            # A `torch.library.Library` removes its kernels at exit, under the job's daemon threads.
            self._library = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))
            os.register_at_fork(after_in_child=self._leave_child_alone)
        for operator in operators:
            if operator not in self._registered:
                if operator not in self._kernels:
                    self._kernels[operator] = self._kernel(operator)
                self._library.impl(operator.overload.name(), "BackendSelect", self._kernels[operator], True)
                self._registered.add(operator)

    def remove(self) -> bool:
        """Returns whether the kernels are gone. Those that must stay pass every call through."""
        self.handler = None
        if self._registered and not self._has_native_caller and call_if_others_wait(self._library.reset):
            self._registered.clear()
        return not self._registered

    def _leave_child_alone(self) -> None:
        self.handler = None
        self._library.reset()
        self._registered.clear()

    def _kernel(self, operator: Any) -> Callable[..., Any]:
        # Bound here, since a daemon thread can outlive this module's globals.
        run, below, frame = operator.overload._handle.redispatch_boxed, _BELOW, sys._getframe
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
        graph_task, no_backward = torch._C._current_graph_task_id, _NO_BACKWARD

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            if frame().f_back is None and graph_task() == no_backward:
                # Such as TorchScript's pool. Nothing tells where a thread without frames is.
                self._has_native_caller = True
            handler = self.handler
            if handler is None:
                return run(keys & below, *args, **kwargs)
            # Past a graph break, any Python function of ours would be compiled.
            compiler = set_compiler(None)
            try:
                return handler(operator, keys & below, args, kwargs)
            finally:
                set_compiler(compiler)

        torch._dynamo.eval_frame.skip_code(kernel.__code__)
        return kernel
