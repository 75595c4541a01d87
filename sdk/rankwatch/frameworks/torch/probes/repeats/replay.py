"""Handles the intercepted calls of one step: counts their FLOPs, and runs the chosen ones again at once."""

import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from rankwatch.frameworks.torch.probes.repeats import second_run
from rankwatch.frameworks.torch.probes.repeats.operators import ATTENTION, MATRIX, Operator
from rankwatch.frameworks.torch.probes.repeats.origin import in_backward
from rankwatch.frameworks.torch.probes.repeats.results import Results
from rankwatch.frameworks.torch.probes.repeats.sampling import Kind, Lane, Sampler
from rankwatch.safety import guard
from rankwatch.session.coverage import CoverageLog
from rankwatch.tensors import capturing
from rankwatch.tensors.device import NO_MEMORY
from rankwatch.tensors.torch_tensors import unobserved
from rankwatch.tensors.watched import dtype_name

PART = "the replay probe"

_DEVICES = {torch._C.DispatchKey.CPU: "cpu", torch._C.DispatchKey.CUDA: "cuda"}
# A replay holds a second result for a moment, and a job may have no memory to spare.
_MAX_RESULT_BYTES = 512 << 20
_TOO_LARGE = (
    f"replay of whole results above {_MAX_RESULT_BYTES >> 20} MiB",
    "a second one might not fit; blocks of matrix products are replayed",
)
_IN_GRAPHS = ("replay on the GPU", "torch.compile's CUDA graphs allow no other memory in their pool")
_MAX_SIGNATURES = 4096
# A first guess for a GPU, until a replay has been timed there.
_GPU_FLOPS = 1e14
_LEAST_COST_S = 30e-6


class _Signature(NamedTuple):
    kind: Kind
    flops: int


class Replay:
    """Lasts for the process. `begin` starts a step's account."""

    def __init__(self, coverage: CoverageLog, sampler: Sampler, results: Results) -> None:
        self._coverage = coverage
        self._sampler = sampler
        self._signatures: dict[tuple[Any, ...], _Signature] = {}
        self._is_busy = False
        self._turn = 0
        self.seen: set[Operator] = set()
        self.begin(results)

    def begin(self, results: Results) -> None:
        self.results = results
        self._thread = threading.get_ident()
        self.calls = self.flops = self.attention_flops = self.replayable_flops = 0
        # Our time on the host: in all, and the part of it that went into second runs.
        self.host_s = self.replaying_s = 0.0

    def handle(self, operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        began = perf_counter()
        device = _DEVICES.get(keys.highestPriorityTypeId())
        # A GPU's backward runs on a thread of autograd's. Operators that call others count once.
        is_ours = threading.get_ident() == self._thread or (device == "cuda" and in_backward())
        if device is None or not is_ours or self._is_busy or PART in guard.disabled:
            return operator.run(keys, *args, **kwargs)
        self._is_busy = True
        try:
            as_it_was = None
            if operator.is_in_place or "out" in kwargs:
                as_it_was = _guarded(self._copy_if_read, operator, device, args, kwargs)
            called = perf_counter()
            # The job's own call: its errors are the job's.
            returned = operator.run(keys, *args, **kwargs)
            run_s = perf_counter() - called
            _guarded(self._follow, operator, device, keys, args, kwargs, returned, as_it_was, run_s)
            self.host_s += perf_counter() - began - run_s
            return returned
        finally:
            self._is_busy = False

    def _copy_if_read(
        self, operator: Operator, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """An accumulating product overwrites one of its inputs."""
        written = second_run.destination(operator, args, kwargs)
        if written is not args[0] or second_run.span_bytes(written) > _MAX_RESULT_BYTES:
            return None
        known = self._signatures.get(_signature_key(operator, device, args))
        if not self._sampler.may_take(known.kind if known else None) or not self._may_run(device, args):
            return None
        with unobserved():
            try:
                return second_run.stand_in(written).copy_(written)
            except RuntimeError:
                # No memory, or a destination that the job's own call is about to refuse.
                return None

    def _follow(
        self,
        operator: Operator,
        device: str,
        keys: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        returned: Any,
        as_it_was: Any,
        run_s: float,
    ) -> None:
        # The compiler times kernels to choose among them.
        if torch._guards.TracingContext.try_get() is not None:
            return
        key = _signature_key(operator, device, args)
        kind, flops = self._signatures.get(key) or self._learn(key, operator, device, args, returned, run_s)
        if operator.family != MATRIX:
            flops = operator.flops(args, returned)
            self.attention_flops += flops * (operator.family == ATTENTION)
        self.calls += 1
        self.flops += flops
        if obstacle := operator.obstacle(args, device):
            self._coverage.skip(*obstacle)
            return
        kind.calls += 1
        self.replayable_flops += flops * (kind.whole is not None)
        for lane in (kind.whole, kind.block):
            if lane and lane.takes_call() and flops and self._may_run(device, args):
                began = perf_counter()
                with unobserved():
                    try:
                        if lane is kind.whole:
                            self._run_whole(lane, operator, keys, args, kwargs, returned, as_it_was)
                        else:
                            self._run_block(lane, operator, keys, args)
                    except torch.cuda.OutOfMemoryError:
                        self._coverage.skip("some replays", NO_MEMORY)
                spent_s = perf_counter() - began
                self.replaying_s += spent_s
                if device == "cpu":
                    lane.note_cost(spent_s)

    def _learn(
        self,
        key: tuple[Any, ...],
        operator: Operator,
        device: str,
        args: tuple[Any, ...],
        returned: Any,
        run_s: float,
    ) -> _Signature:
        self.seen.add(operator)
        flops = operator.flops(args, returned)
        outputs = returned if isinstance(returned, tuple | list) else [returned]
        fits = sum(each.nbytes for each in outputs if isinstance(each, torch.Tensor)) <= _MAX_RESULT_BYTES
        if not fits:
            self._coverage.skip(*_TOO_LARGE)
        whole_s = _LEAST_COST_S + (run_s if device == "cpu" else flops / _GPU_FLOPS)
        has_blocks = operator.has_blocks and flops > 8 * second_run.BLOCK_EDGES[device] ** 3
        sizes = tuple(size.bit_length() for position in operator.factors for size in args[position].shape)
        kind = self._sampler.kind((*key[:3], sizes, fits), whole_s if fits else None, has_blocks)
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.clear()
        signature = self._signatures[key] = _Signature(kind, flops)
        return signature

    def _may_run(self, device: str, args: tuple[Any, ...]) -> bool:
        if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
            return False
        if device == "cpu":
            # Another process may write to shared weights between the two runs.
            return not any(isinstance(each, torch.Tensor) and each.is_shared() for each in args)
        if "torch._inductor.cudagraph_trees" in sys.modules and _has_graph_pool():
            self._coverage.skip(*_IN_GRAPHS)
            return False
        return not capturing() and self.results.has_room

    def _run_whole(
        self,
        lane: Lane,
        operator: Operator,
        keys: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        returned: Any,
        as_it_was: Any,
    ) -> None:
        if (written := second_run.destination(operator, args, kwargs)) is not None:
            is_lost = as_it_was is None and any(each is written for each in args)
            is_sparse = second_run.span_bytes(written) > _MAX_RESULT_BYTES
            if is_lost or is_sparse or written.is_conj() or second_run.overlaps_input(written, args):
                return
        factors = [args[position] for position in operator.factors]
        started = self.results.start(factors[0])
        again = second_run.run_whole(operator, keys, args, kwargs, as_it_was)
        pairs = zip(operator.results(args, returned), operator.results(args, again), strict=True)
        self.results.compare(_kernel(operator.name, factors), list(pairs), False, lane, started)

    def _run_block(self, lane: Lane, operator: Operator, keys: Any, args: tuple[Any, ...]) -> None:
        self._turn += 1
        left, right = (args[position] for position in operator.factors)
        started = self.results.start(left)
        factors, (first, second) = second_run.run_block(keys, left, right, self._turn)
        self.results.compare(_kernel("mm", factors), [(first, second)], True, lane, started)


def _signature_key(operator: Operator, device: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    first, second = args[operator.factors[0]], args[operator.factors[1]]
    return operator, device, first.dtype, first.shape, second.shape


def _kernel(name: str, factors: list[torch.Tensor]) -> tuple[str, str, tuple[tuple[int, ...], ...]]:
    return name, dtype_name(factors[0].dtype), tuple(tuple(each.shape) for each in factors)


def _has_graph_pool() -> bool:
    trees = sys.modules["torch._inductor.cudagraph_trees"]
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        guard.fail(PART, error)
        return None
