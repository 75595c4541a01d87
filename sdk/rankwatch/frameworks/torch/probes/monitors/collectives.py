"""Monitors the tensors that Python code passes to collectives, by wrapping the process group's methods.

`torch.distributed`'s own functions stay as they are: the compiler and `P2POp` know them by identity.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.frameworks.torch.patching import observed
from rankwatch.probes.monitoring import monitoring
from rankwatch.schema.monitors import CC, COLLECTIVE_INPUT, COLLECTIVE_OUTPUT
from rankwatch.schema.tensors import TensorInfo
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.session.tables import Readings
from rankwatch.tensors.watched import Watched, dtype_name

# Method -> (its name for users, the argument that it reads, the argument that it writes).
_METHODS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce": ("all_reduce", 0, 0),
    "allreduce_coalesced": ("all_reduce", 0, 0),
    "broadcast": ("broadcast", 0, 0),
    "reduce": ("reduce", 0, 0),
    "allgather": ("all_gather", 1, 0),
    "all_gather_single": ("all_gather", 1, 0),
    "_allgather_base": ("all_gather", 1, 0),
    "reduce_scatter": ("reduce_scatter", 1, 0),
    "reduce_scatter_single": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base": ("reduce_scatter", 1, 0),
    "alltoall": ("all_to_all", 1, 0),
    "all_to_all_single": ("all_to_all", 1, 0),
    "alltoall_base": ("all_to_all", 1, 0),
    "gather": ("gather", 1, 0),
    "scatter": ("scatter", 1, 0),
    "send": ("send", 0, None),
    "recv": ("recv", None, 0),
    "recv_anysource": ("recv", None, 0),
}
_MAX_CALLS_PER_STEP = 20_000
# Results are held until their `wait`, and some are never waited for that way.
_MAX_AWAITED = 64
# The frames between the user's call and ours.
_PASSED_THROUGH = (
    "rankwatch.",
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "torch._dynamo.",
)


class Collectives(Probe):
    name = "collective monitor"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._monitoring = monitoring(recorder)
        self._readings: dict[str, list[Readings]] = {COLLECTIVE_INPUT: [], COLLECTIVE_OUTPUT: []}
        self._awaited: dict[int, tuple[Any, list[Watched]]] = {}
        self._originals: list[tuple[type, str, Any]] = []

    def step_begin(self, step: Step) -> None:
        if self._monitoring.active(CC) and dist.is_available() and not self._originals:
            for method, meaning in _METHODS.items():
                self._wrap(dist.ProcessGroup, method, functools.partial(self._on_collective, *meaning))
            self._wrap(dist.Work, "wait", self._on_wait)
            self.recorder.coverage.skip(
                "collectives that C++ starts",
                "DDP's buckets, DTensor's and compiled ones never pass through Python",
            )

    def _wrap(self, owner: type, method: str, observer: Callable[..., Any]) -> None:
        if method in vars(owner):
            self._originals.append((owner, method, vars(owner)[method]))
            wrapper = observed(getattr(owner, method), self.part, observer)
            setattr(owner, method, torch.compiler.disable(wrapper))

    def _on_collective(
        self, operation: str, read: int | None, written: int | None, _group: Any, /, *args: Any, **_: Any
    ) -> Callable[[Any], None] | None:
        monitor, name = self._monitoring.active(CC), f"{operation} {_call_site()}"
        if not (monitor and self.recorder.is_open and monitor.matches(name)):
            return None
        self._read(COLLECTIVE_INPUT, _tensors(name, args, read))
        results = _tensors(name, args, written)

        def started(work: Any) -> None:
            # NCCL gives no handle for a call that is ordered on the current stream.
            if work is None:
                self._read(COLLECTIVE_OUTPUT, results)
            elif results and not isinstance(work, BaseException):
                self._awaited[id(work)] = work, results
                if len(self._awaited) > _MAX_AWAITED:
                    del self._awaited[next(iter(self._awaited))]

        return started

    def _on_wait(self, work: Any, /, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        _, results = self._awaited.pop(id(work), (None, []))
        return lambda outcome: self._read(
            COLLECTIVE_OUTPUT, [] if isinstance(outcome, BaseException) else results
        )

    def _read(self, scope: str, watched: list[Watched]) -> None:
        if (
            watched
            and self._monitoring.active(CC, scope)
            and len(self._readings[scope]) < _MAX_CALLS_PER_STEP
        ):
            self._readings[scope].append(Readings.of(watched))

    def step_end(self, step: Step) -> None:
        if not self._originals:
            return
        for owner, method, original in self._originals:
            setattr(owner, method, original)
        self._originals, self._awaited = [], {}
        self._monitoring.account(CC, any(self._readings.values()), "Python called no collective that matches")
        for scope, readings in self._readings.items():
            self.recorder.tables.put(scope, step.number, readings)
            self._readings[scope] = []


def _tensors(name: str, args: tuple[Any, ...], position: int | None) -> list[Watched]:
    tensors = [] if position is None else _flattened(args[position : position + 1])
    return [
        Watched(
            TensorInfo(f"{name} #{index}" if len(tensors) > 1 else name, dtype_name(each.dtype), ()), each
        )
        for index, each in enumerate(tensors)
    ]


def _flattened(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _flattened(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _call_site() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
