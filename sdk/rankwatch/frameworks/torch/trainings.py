"""Tells a new training, as in a sweep, from one more optimizer of the training under way."""

import weakref

import torch

from rankwatch.frameworks.torch.source import TorchSource
from rankwatch.session.session import Session
from rankwatch.session.trainings import TrainingParts


class Trainings:
    """An optimizer joins a training at its first update."""

    def __init__(self, session: Session, source: TorchSource) -> None:
        # The id of the latest model to be called with gradients on, and `steps_done` at the time.
        self.last_called = (0, -1)
        self._session = session
        self._source = source
        self._training_of: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        self._modules = TrainingParts()
        self._previous: int | None = None

    def knows(self, optimizer: torch.optim.Optimizer) -> bool:
        return optimizer in self._training_of

    def enter(self, optimizer: torch.optim.Optimizer) -> bool:
        """Before an update. Returns whether it belongs to another training than the last one did."""
        session = self._session
        training = self._training_of.get(optimizer)
        if training is None:
            training = self._training_of[optimizer] = self._choose(optimizer)
        if training == session.training:
            return False
        if training == self._previous and session.steps_in_training <= 1:
            # They take turns, as a generator and a discriminator that starts late do.
            self._modules.merge(session.training, into=training)
            self._training_of.update(dict.fromkeys(self._members(session.training), training))
        self._previous = session.training
        others = [each for each, of in self._training_of.items() if of != training]
        self._source.switch_optimizers(self._members(training), others)
        session.switch_training(training)
        return True

    def _members(self, training: int) -> list[torch.optim.Optimizer]:
        return [each for each, of in self._training_of.items() if of == training]

    def _choose(self, optimizer: torch.optim.Optimizer) -> int:
        session, modules = self._session, self._source.modules_trained_by(optimizer)
        called, when = self.last_called
        # Its loss came through the other model, as a generator's does through its discriminator.
        is_coupled = when == session.steps_done and self._modules.has(session.training, called)
        has_begun = session.steps_in_training > 0 and not session.step.updated
        return self._modules.assign(modules, session.training, has_begun and not is_coupled)
