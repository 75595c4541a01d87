"""Hooks a torch process's training loop: data, backward, clipping, and the parts that the others need."""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import nn

from rankwatch.frameworks.torch import process_group
from rankwatch.frameworks.torch.forward import ForwardTiming
from rankwatch.frameworks.torch.loop.journal import journal
from rankwatch.frameworks.torch.loop.ties import Ties
from rankwatch.frameworks.torch.loss_scaling import follow_scaler
from rankwatch.frameworks.torch.patching import observe, observed
from rankwatch.frameworks.torch.probes.causes.passes import passes
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.frameworks.torch.updates import Updates
from rankwatch.schema.steps import BACKWARD, DATA, FORWARD, OPTIMIZER
from rankwatch.session.probe import Probe
from rankwatch.session.session import Session
from rankwatch.tensors import Later, capturing, read_later

# One optimizer for each parameter is a known recipe; past this many, models are looked for at first use.
_EAGER_OPTIMIZERS = 4


class TorchTraining(Probe):
    name = "torch"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.session = session
        self.source = torch_source(session)
        self.journal = journal(session)
        self.updates = Updates(session, self.source)
        # An adapter clears this when it reports the loss itself, as when it reaches backward scaled.
        self.reads_loss = True
        self._hooked = False
        self._passes = passes(session)
        self._training_thread: int | None = None
        session.use_source(self.source)
        session.rank.add_locator(process_group.locate)
        session.rank.use_rendezvous(process_group.open_rendezvous)
        session.on_watch(self._watch)
        ForwardTiming(session, self.source, self.updates.trainings)
        self.source.on_refresh.append(self._describe_rank)
        for name in ("__init__", "__setstate__"):
            observe(torch.optim.Optimizer, name, self.part, self._on_new_optimizer)
        # Wrapped now, since users import it by name.
        for name, observer in (("clip_grad_norm_", self._on_norm_clip), ("clip_grad_value_", self.on_clip)):
            observe(nn.utils.clip_grad, name, self.part, observer)
            setattr(nn.utils, name, getattr(nn.utils.clip_grad, name))
        session.add_probe("adapter", self)
        session.add_probe("framework", self.journal)
        session.add_probes("framework", [Ties])

    def hook_training(self) -> None:
        """Left until there is an optimizer: it needs torch's compiler, which takes a second to import."""
        if self._hooked:
            return
        self._hooked = True
        self.updates.install()
        follow_scaler(self.session, self.updates)
        backward = observed(torch.autograd.backward, "the backward span", self.on_backward)
        torch.autograd.backward = torch.compiler.disable(backward)
        loading = torch.utils.data.dataloader
        observe(loading._BaseDataLoaderIter, "__next__", "the data span", self._on_next_batch)
        observe(loading._MultiProcessingDataLoaderIter, "__init__", "the data span", self._on_new_workers)

    def _on_new_optimizer(
        self, optimizer: torch.optim.Optimizer, *_: Any, **__: Any
    ) -> Callable[[Any], None]:
        def adopt(outcome: Any) -> None:
            if isinstance(outcome, BaseException):
                return
            # Loading a state dict sets the state of an optimizer that is known already.
            if id(optimizer) in self.source.optimizers:
                self.journal.note_change()
                return
            self.hook_training()
            self.source.add_optimizer(optimizer)
            self.updates.expect(optimizer)
            self.journal.note_optimizer()
            if len(self.source.optimizers) <= _EAGER_OPTIMIZERS:
                self.source.refresh()

        return adopt

    def _watch(self, model_or_chunks: Any, optimizer: Any) -> bool:
        chunks = list(model_or_chunks) if isinstance(model_or_chunks, list | tuple) else [model_or_chunks]
        if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
            return False
        self.hook_training()
        self.source.choose(
            [(f"vp{index}." if len(chunks) > 1 else "", chunk) for index, chunk in enumerate(chunks)]
        )
        if optimizer is not None:
            given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
            # A wrapper such as Accelerate's fires no hook; the optimizer inside it does.
            self.updates.restrict_to([getattr(each, "optimizer", each) for each in given])
        return True

    def _on_next_batch(self, iterator: Any) -> Callable[[Any], None] | None:
        session = self.session
        if not session.is_open:
            return None
        # Training does not wait while a prefetching thread does.
        if self._training_thread not in (None, get_ident()):
            return functools.partial(self._passes.loaders.note_fetch, iterator)
        if session.in_phase(DATA):
            return None
        if not torch.is_grad_enabled():
            session.note_evaluation()
            return None
        # One that is still being made has no count.
        if getattr(iterator, "_num_yielded", None) == 0:
            self.journal.note_pass()
        session.begin_phase(DATA)
        return functools.partial(self._end_batch, iterator)

    def _on_new_workers(self, iterator: Any, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        """A wait for input too. It also makes this process a rank before its workers are forked."""
        is_ours = self._training_thread in (None, get_ident()) and self._on_next_batch(iterator)
        return (lambda _: self.session.end_phase(DATA)) if is_ours else None

    def _end_batch(self, iterator: Any, outcome: Any) -> None:
        self.session.end_phase(DATA)
        self._passes.loaders.note_fetch(iterator, outcome)
        if isinstance(outcome, BaseException):
            self.journal.passes.note_progress(iterator, has_ended=isinstance(outcome, StopIteration))
            return
        if self.session.wants_batches:
            self.session.note_batch("batch", outcome)
        if self.journal.window.is_open:
            self.journal.note_batch(iterator, outcome)

    def on_backward(
        self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any
    ) -> Callable[[Any], None] | None:
        session = self.session
        # Reentrant checkpointing calls backward inside backward.
        if session.in_phase(BACKWARD) or session.in_phase(FORWARD) or capturing():
            return None
        if not ((session.is_open and session.exporter) or session.start()):
            return None
        self._training_thread = get_ident()
        if session.step.plan.details:
            self.source.refresh()
        noted = root = loss = None
        # An optimizer that calls its closure again is trying out other weights.
        if is_training := not session.in_phase(OPTIMIZER):
            if self.reads_loss:
                for root in tensors if isinstance(tensors, list | tuple) else [tensors]:
                    loss = self.note_loss(root)
            if self.journal.window.is_open:
                noted = self.journal.before_backward()
        session.begin_phase(BACKWARD)
        if is_training:
            self._passes.before_backward(root, loss)
        return functools.partial(self._end_noted_backward, noted) if noted else self._end_backward

    def _end_backward(self, outcome: Any) -> None:
        self.session.end_phase(BACKWARD)
        self._passes.after_backward(outcome)

    def _end_noted_backward(self, noted: Callable[[Any], None], outcome: Any) -> None:
        self._end_backward(outcome)
        noted(outcome)

    def on_clip(self, parameters: Any = None, limit: Any = None, *_: Any, **named: Any) -> None:
        if self.journal.window.is_open:
            self.journal.note_clipping(parameters, named.get("max_norm", named.get("clip_value", limit)))

    def _on_norm_clip(self, *args: Any, **kwargs: Any) -> Callable[[Any], None]:
        if self.journal.window.is_open:
            self.on_clip(*args, **kwargs)
        return self._note_gradient_norm

    def note_loss(self, loss: Any) -> Later | None:
        if not _is_readable_scalar(loss):
            return None
        self.session.step.add_loss(later := read_later(loss))
        return later

    def _note_gradient_norm(self, norm: Any) -> None:
        if self.session.is_open and _is_readable_scalar(norm) and (norm.is_cpu or not capturing()):
            self.session.step.set_gradient_norm(read_later(norm))

    def _describe_rank(self) -> None:
        if self.source.places and (parameter := self.source.places[0].parameter()) is not None:
            self.session.rank.set_device(str(parameter.device))

    def start(self) -> None:
        self.session.record_framework("torch", torch.__version__, {})

    def close(self) -> None:
        # A last step may still be waiting for an optimizer that never updates.
        self.updates.ends.finish()


def _is_readable_scalar(value: Any) -> bool:
    # The usual case, and far quicker than asking whether it is fake.
    if type(value) is torch.Tensor and not torch._is_functional_tensor(value):
        return value.numel() == 1 and value.is_floating_point() and not value.is_meta
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.is_floating_point():
        return False
    # A DTensor that is not replicated holds only this rank's part of the value.
    is_whole = all(placement.is_replicate() for placement in getattr(value, "placements", ()))
    return is_whole and not value.is_meta and not torch._subclasses.fake_tensor.is_fake(value)
