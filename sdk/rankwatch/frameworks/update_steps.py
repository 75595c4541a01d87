"""Steps for frameworks whose updates name their own weights: JAX, TensorFlow, Keras and MindSpore."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankwatch.schema.steps import OPTIMIZER
from rankwatch.schema.tensors import WEIGHT_FINAL
from rankwatch.session.probe import Probe
from rankwatch.session.session import Session
from rankwatch.session.step_ends import StepEnds
from rankwatch.tensors.watched import TensorSource, Watched

_MAX_MODELS = 32

Named = Sequence[tuple[str, Any]]
# Gives this process's copies of a tensor, one for each device that holds it; none once it is freed.
Describe = Callable[[str, Any], list[Watched]]


@dataclass
class Update:
    """One call of an optimizer."""

    # Equal for all updates of the same weights.
    key: Hashable
    weights: Named
    describe: Describe
    # None inside a compiled function.
    gradients: Named | None = None
    gradient_scale: float | None = None
    learning_rate: Any = None
    # The optimizer applies the gradients of this many calls at once.
    accumulates: int = 1
    # The count in the optimizer's state. Called before the first update only, as it waits for the device.
    steps_before: Callable[[], int] = int
    phase: str | None = OPTIMIZER


@dataclass
class _Model:
    describe: Describe
    prefix: str
    weights: list[tuple[str, weakref.ref[Any]]] = field(default_factory=list)
    calls: int = 0

    def hold(self, weights: Named) -> None:
        self.weights = [(name, weakref.ref(tensor)) for name, tensor in weights]

    def live(self) -> Named:
        return [(name, tensor) for name, ref in self.weights if (tensor := ref()) is not None]


class UpdateSteps(Probe, TensorSource):
    name = "update"
    why_no_gradients = "they exist only inside a compiled function, or no optimizer was given any"
    why_no_state = "it is read only from torch optimizers"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._models: dict[Hashable, _Model] = {}
        self.session = session
        self._ends = StepEnds(session, lambda key: key in self._models)
        session.add_probe("adapter", self)

    def begin(self, update: Update) -> None:
        session = self.session
        if not session.start():
            return
        self._ends.before_update(update.key)
        if not (session.steps_done or session.step.updated or session.step.number):
            session.number_first_step(update.steps_before)
        self.watch(update.key, update.weights, update.describe)
        session.before_update(update, update.learning_rate, update.phase)

    def end(self, update: Update, weights: Named | None = None, gradients: Named = ()) -> None:
        """`weights` replace arrays that cannot change. `gradients` came out of a compiled function."""
        session, model = self.session, self._models.get(update.key)
        if model is None or not session.is_open:
            return
        if update.phase:
            session.end_phase(update.phase)
        if gradients:
            update.gradients = gradients
            session.before_update(update, phase=None)
        if weights is not None:
            model.hold(weights)
        model.calls += 1
        if model.calls % update.accumulates == 0:
            self._ends.after_update(update.key)

    def skip(self) -> None:
        """A loss scaler left the update out."""
        if self.session.start():
            self.session.step.note_skipped()
            self._ends.after_update(*self._ends.expected or [None])

    def watch(self, key: Hashable, weights: Named, describe: Describe) -> None:
        self.session.use_source(self)
        if key not in self._models:
            self._add_model(key, [name for name, _ in weights], describe)
        self._ends.expected.add(key)
        self._models[key].hold(weights)

    def switch_training(self, training: int) -> None:
        """The models of other trainings are not watched while they rest."""
        self._ends.finish()
        self._models, self._ends.expected = {}, set()
        self.session.switch_training(training)

    def begin_batch(self) -> None:
        """A trainer takes over the ending of steps, so that its logs go with the step that made them."""
        self._ends.held = True

    def end_batch(self, steps: int) -> None:
        """`steps`: how many the trainer ran in this one call."""
        self._ends.held = False
        if self._ends.finish():
            self.session.set_step(self.session.step.number + steps - 1)

    def abandon_batch(self) -> None:
        self._ends.held = False

    def _add_model(self, key: Hashable, names: list[str], describe: Describe) -> None:
        live = [(key, model) for key, model in self._models.items() if model.live()]
        self._models = dict(live[-_MAX_MODELS:])
        taken = {model.prefix + name for model in self._models.values() for name, _ in model.weights}
        self._models[key] = _Model(describe, free_prefix(names, taken))

    def weights(self) -> list[Watched]:
        return [
            copy
            for key, model in self._models.items()
            if key in self._ends.expected
            for name, tensor in model.live()
            for copy in model.describe(model.prefix + name, tensor)
        ]

    def gradients(self, optimizer: Any) -> list[Watched]:
        if not isinstance(optimizer, Update) or optimizer.gradients is None:
            return []
        prefix = self._models[optimizer.key].prefix
        # Further copies would count again in the gradient norm.
        return [
            first
            for name, gradient in optimizer.gradients
            for first in optimizer.describe(prefix + name, gradient)[:1]
        ]

    def gradient_scale(self, optimizer: Any) -> Any:
        return optimizer.gradient_scale if isinstance(optimizer, Update) else None

    def close(self) -> None:
        session = self.session
        self._ends.finish()
        if session.source is self and session.steps_done and (weights := self.weights()):
            session.tables.record(WEIGHT_FINAL, session.step.number, weights)
            session.coverage.count("final weights")


@functools.cache
def update_steps(session: Session) -> UpdateSteps:
    """Shared by the adapters, so that Keras and its backend count a step once."""
    return UpdateSteps(session)


def free_prefix(names: Iterable[str], taken: set[str]) -> str:
    """Keeps the names of a second model apart from those of the first."""
    names, prefix, number = list(names), "", 0
    while any(prefix + name in taken for name in names):
        number += 1
        prefix = f"model{number}/"
    return prefix


def unique_names(names: Iterable[str]) -> list[str]:
    """Nothing stops two variables from having one name; the later ones get "#2" and so on."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return unique
