"""Looks for the origin of a NaN around each backward pass, without waiting for a device."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankwatch.frameworks.torch.module_calls import Call, Listener, is_compiled, module_calls, outputs_of
from rankwatch.frameworks.torch.probes.causes.blocks import Blocks, Note, flag_of
from rankwatch.frameworks.torch.probes.causes.graph import first_gap
from rankwatch.frameworks.torch.probes.causes.origins import among_blocks, among_gradients, is_inside, narrow
from rankwatch.frameworks.torch.probes.causes.values import Held, alive, are_finite, first_not_finite, is_mask
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.schema.causes import NonFiniteOrigin
from rankwatch.schema.steps import StepRecord
from rankwatch.session.recorder import Recorder
from rankwatch.tensors import Later, Measurement, measure
from rankwatch.tensors.device import HostCopy
from rankwatch.tensors.torch_tensors import unobserved

# A job that goes on with NaN weights would otherwise be searched on every step.
_MOST_IN_A_ROW = 3
_SMALL_ELEMENTS = 16_384
_MOST_GRADIENTS = 256


class Tracing:
    def __init__(self, recorder: Recorder, blocks: Blocks) -> None:
        self._recorder, self._blocks = recorder, blocks
        self._source = torch_source(recorder)
        self._source.on_refresh.append(self._forget)
        self._small: list[tuple[str, Held]] | None = None
        self.recomputation: _Recomputation | None = None
        self._searched_at, self._in_a_row = -2, 0

    def _forget(self) -> None:
        self._small = None

    def _may_search(self) -> bool:
        done = self._recorder.steps_done
        if done == self._searched_at:
            return False
        self._in_a_row = self._in_a_row + 1 if done == self._searched_at + 1 else 1
        self._searched_at = done
        return self._in_a_row <= _MOST_IN_A_ROW

    def _report(self, pending: Any, find: Callable[[], NonFiniteOrigin | None]) -> None:
        compiled_whole = any(
            is_compiled(each)
            for _, root in self._source.roots
            for each in (root, getattr(root, "module", root))
        )

        def complete(record: StepRecord) -> None:
            if record.non_finite_origin is None and (origin := find()):
                origin.compiled_whole = compiled_whole
                record.non_finite_origin = origin

        self._recorder.step.defer(pending, complete)

    def _weights(self) -> list[tuple[str, torch.Tensor]]:
        found = ((place.name, place.parameter()) for place in self._source.places)
        return [(name, weight) for name, weight in found if weight is not None]

    def _tied_heads(self) -> dict[str, str]:
        modules = list(module_calls(self._recorder).modules())
        tables = {
            id(weight): name
            for name, each in modules
            if isinstance(each, torch.nn.Embedding)
            for weight in each.parameters(recurse=False)
        }
        return {
            tables[id(weight)]: name
            for name, each in modules
            if not isinstance(each, torch.nn.Embedding)
            for weight in each.parameters(recurse=False)
            if id(weight) in tables
        }

    def search_forward(
        self, number: int, loss: torch.Tensor, notes: list[Note], given: Sequence[tuple[str, Held]]
    ) -> None:
        """The loss is on the host and is not finite. Its graph still holds the activations."""
        if not self._may_search():
            return
        origin = among_blocks(number, notes, (note.is_finite() for note in notes))
        weights = self._weights()
        batch = [(name, tensor) for name, held in given if (tensor := alive(held)) is not None]
        origin.tensor = first_not_finite([each for each in batch if each[1].grad_fn is None])
        if origin.tensor:
            origin = NonFiniteOrigin(number, "batch", inputs_finite=False, tensor=origin.tensor)
        else:
            owners = {id(each.leaf): each.name.rpartition(".")[0] for each in self._source.accumulators()}
            narrow(origin, gap := first_gap(loss, owners, self._tied_heads()))
            own = [each for each in weights if not origin.block or is_inside(each[0], origin.block)]
            origin.tensor = first_not_finite(own)
            origin.weights_finite = origin.tensor is None
            if batch and not origin.block:
                origin.inputs_finite = True
            if origin.block and gap.is_hidden:
                self.recomputation = _Recomputation(origin)
                module_calls(self._recorder).listen(self.recomputation)
        self._report(None, lambda: origin)

    def end_recomputation(self) -> None:
        listener, self.recomputation = self.recomputation, None
        if listener:
            module_calls(self._recorder).leave(listener)

    def search_backward(self, number: int) -> None:
        """The gradients are on the host, some are not finite, and clipping has yet to spread that."""
        if self._may_search():
            named = [(each.name, each.leaf.grad) for each in self._source.accumulators()]
            named = [(name, each) for name, each in named if each is not None and each.is_cpu]
            named = named or [
                (name, each.grad) for name, each in self._weights() if each.grad is not None and each.is_cpu
            ]
            read = [
                (name, bool(is_finite))
                for (name, _), is_finite in zip(named, are_finite(named), strict=True)
                if is_finite is not None
            ]
            origin = among_gradients(number, read, self._blocks.names)
            self._report(None, lambda: origin)

    def copy_flags(
        self, number: int, loss: Later, notes: list[Note], given: Sequence[tuple[str, Held]]
    ) -> None:
        """The loss is on a device. The export thread looks at the flags if it turns out not to be finite."""
        batch = [
            (name, flag_of(tensor))
            for name, held in given
            if (tensor := alive(held)) is not None
            and not (tensor.is_cpu or tensor.requires_grad or is_mask(name))
        ]
        flags = [flag for _, flag in batch] + [note.flag for note in notes]
        on_device = [at for at, flag in enumerate(flags) if isinstance(flag, torch.Tensor)]
        on_device = [at for at in on_device if flags[at].device == flags[on_device[-1]].device]
        if not on_device:
            self._report(
                None, lambda: None if math.isfinite(loss.value()) else NonFiniteOrigin(number, "forward")
            )
            return
        with unobserved():
            copy = HostCopy(torch.stack([flags[at] for at in on_device]).float())
        names, count = [name for name, _ in batch], len(flags)
        notes = [note._replace(flag=None) for note in notes]

        def find() -> NonFiniteOrigin | None:
            if math.isfinite(loss.value()):
                return None
            read = dict(zip(on_device, map(math.isfinite, copy.arrays()[0].tolist()), strict=True))
            if spoilt := [name for at, name in enumerate(names) if read.get(at) is False]:
                return NonFiniteOrigin(number, "batch", inputs_finite=False, tensor=spoilt[0])
            return among_blocks(number, notes, map(read.get, range(len(names), count)))

        self._report(copy, find)

    def read_small_gradients(self, number: int, local: Measurement | None) -> None:
        """After a backward pass on a device: those of norms and biases, in one launch. They may hold a peer's
        NaN by now, which `local`, from before the reduction, does not."""
        if self._small is None:
            trained = [(name, each) for name, each in self._weights() if each.requires_grad]
            small = [each for each in trained if each[1].numel() <= _SMALL_ELEMENTS]
            self._small = [
                (name, weakref.ref(each)) for name, each in small[:: len(small) // _MOST_GRADIENTS + 1]
            ]
        named = [
            (name, each.grad)
            for name, held in self._small
            if (each := held()) is not None and each.grad is not None
        ]
        if not named:
            return
        names, blocks, measurement = (
            [name for name, _ in named],
            self._blocks.names,
            measure([each for _, each in named]),
        )

        def find() -> NonFiniteOrigin | None:
            if local is not None and local.first_norm()[1]:
                return None
            rows = measurement.stats()
            spoilt = rows["nans"] + rows["infs"]
            return (
                among_gradients(number, list(zip(names, (spoilt == 0).tolist(), strict=True)), blocks)
                if spoilt.any()
                else None
            )

        self._report(measurement, find)


class _Recomputation(Listener):
    """Backward runs a checkpointed block again, which shows its modules one by one."""

    def __init__(self, origin: NonFiniteOrigin) -> None:
        self._origin = origin
        self._is_found = False
        self._running: list[str] = []

    def entering(self, call: Call) -> None:
        if self._is_wanted(call):
            if self._running and any(
                flag_of(each) is False for each in call.args[:1] if isinstance(each, torch.Tensor)
            ):
                self._origin.before = call.name
                self._found(self._running[-1])
            self._running.append(call.name)

    def returned(self, call: Call, output: Any) -> None:
        if self._is_wanted(call):
            del self._running[-1:]
            if any(flag_of(each.tensor) is False for each in outputs_of(call, output)[:1]):
                self._found(call.name)
            else:
                self._origin.after = call.name

    def _is_wanted(self, call: Call) -> bool:
        return call.recomputing and not self._is_found and is_inside(call.name, self._origin.block or "")

    def _found(self, module: str) -> None:
        self._is_found, self._origin.module = True, module
