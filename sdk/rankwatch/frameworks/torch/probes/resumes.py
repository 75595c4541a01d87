"""Leaves a note of each save, and tells which save a training goes on from."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash
from msgspec.structs import replace
from torch import nn
from torch.optim import lr_scheduler

from rankwatch.export.queue import Deferred
from rankwatch.frameworks.torch.layout import local
from rankwatch.frameworks.torch.loop.journal import journal
from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.resume_step import (
    Loaded,
    ask_first_rank,
    await_identity,
    is_resume,
    tell_peers,
)
from rankwatch.frameworks.torch.source import torch_source
from rankwatch.probes.inputs import InputTrail, input_trail
from rankwatch.probes.save_notes import SaveNotes
from rankwatch.probes.saves import Transfer, saves
from rankwatch.safety.guard import guarded
from rankwatch.safety.patching import on_success
from rankwatch.schema.history import Restored, SaveId, SaveNote, TrainingState, weight_key, weight_name
from rankwatch.schema.records import Record
from rankwatch.schema.steps import DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step
from rankwatch.settings.checkpoints import VERIFY
from rankwatch.settings.core import DIR
from rankwatch.tensors import Measurement, measure
from rankwatch.tensors.watched import shared_shape

if TYPE_CHECKING:
    from rankwatch.session.recorder import Recorder

_MAX_WEIGHTS = 256
_MAX_PENDING = 64


class _Fill(NamedTuple):
    """A call of a module's `load_state_dict`."""

    module: weakref.ref[nn.Module]
    path: str
    missing: frozenset[str]


class _Snapshot(NamedTuple):
    """A device may still be working on the weights' figures."""

    state: TrainingState
    keys: list[str]
    measurement: Measurement

    def read(self) -> tuple[TrainingState, str | None]:
        """Also the first weight that holds NaN."""
        stats = self.measurement.stats()
        rows = [row for row in range(len(self.keys)) if row not in self.measurement.skipped]
        weights = {
            self.keys[row]: xxhash.xxh3_64_intdigest(stats["fingerprint"][row].tobytes()) for row in rows
        }
        with_nans = (weight_name(self.keys[row]) for row in rows if stats["nans"][row])
        return replace(self.state, weights=weights), next(with_nans, None)


class Resumes(Probe):
    name = "resume"
    # A training's first step has that, and so an ordinary step pays nothing here.
    work = DETAILS

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__(recorder)
        self._saves = saves(recorder)
        self._session = self._saves.session
        self._source = torch_source(recorder)
        self._notes = SaveNotes(Path(recorder.settings[DIR]).expanduser().absolute())
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        # What has been loaded since the last update: path -> its save, if that is known.
        self._loads: dict[str, SaveNote | None] = {}
        self._fills: deque[_Fill] = deque(maxlen=_MAX_PENDING)
        self._with_state = False
        self._loaded_at, self._loaded_ns, self._seed_at_load = -1, 0, 0
        # The id of the optimizer that was last asked for its state, while no file has been loaded since.
        self._own_state: int | None = None
        # As the training began. A final save can come after its optimizer is gone.
        self._first_shapes: dict[str, tuple[int, ...]] = {}
        self._saves.on_save = guarded(self.part)(self._on_save)
        self._saves.on_load = guarded(self.part)(self._on_load)
        observe(torch.optim.Optimizer, "state_dict", self.part, self._note_own_state)
        schedulers = {kind for kind in vars(lr_scheduler).values() if isinstance(kind, type)}
        for kind in {torch.optim.Optimizer, *schedulers}:
            if "load_state_dict" in vars(kind):
                observe(kind, "load_state_dict", self.part, self._on_state)
        observe(lr_scheduler.LRScheduler, "__init__", self.part, self._on_new_scheduler)

    def _on_new_scheduler(self, scheduler: Any, *_: Any, **__: Any) -> None:
        if type(scheduler).__hash__ is not None:
            self._schedulers.add(scheduler)

    # Saving.

    def _on_save(self, save: Transfer) -> Callable[[list[str]], None] | None:
        recorder, placement = self.recorder, self.recorder.rank.placement
        assert save.began
        if save.began.collective and placement.rank:
            return None
        snapshot = self._snapshot() if self._saves.on_training_thread else None
        trail, training = input_trail(recorder), recorder.training
        trail.batches_recur |= bool(snapshot) and journal(recorder).passes.goes_round()
        path = save.began.path

        def end(content: list[str]) -> None:
            state = snapshot.state if snapshot else TrainingState()
            if snapshot and snapshot.measurement.ready():
                state, save.non_finite_weight = snapshot.read()
            if save.step and (identity := await_identity(self._session)):
                made = SaveId(identity.run, identity.attempt, training, save.step, save.start_ns, path)
                note = SaveNote(made, placement.rank, placement.world_size, state)
                self._keep(content, note, trail)

        return guarded(self.part)(end)

    def _keep(self, content: list[str], note: SaveNote, trail: InputTrail) -> None:
        """At once, since a kill may follow, and again if batches were still on their way from a device."""
        kept = trail.added_to(note)
        self._notes.keep(content, kept)

        def complete() -> list[Record]:
            if (whole := trail.added_to(note)) != kept:
                self._notes.keep(content, whole)
            return []

        self.recorder.queue.put(Deferred(lambda: True, complete))

    def _snapshot(self) -> _Snapshot:
        optimizers = list(self._source.optimizers.values())
        states: Counter[str] = Counter()
        for optimizer in optimizers:
            states[type(optimizer).__name__] += sum(map(bool, getattr(optimizer, "state", {}).values()))
        rate = next((group.get("lr") for each in optimizers[:1] for group in each.param_groups), None)
        counts = [
            getattr(each, "last_epoch", None)
            for each in list(self._schedulers)
            if any(getattr(each, "optimizer", None) is optimizer for optimizer in optimizers)
        ]
        state = TrainingState(
            optimizer_states=dict(states),
            learning_rate=float(rate) if isinstance(rate, int | float) else None,
            schedule_step=max((count for count in counts if type(count) is int), default=None),
        )
        trained = self._trained() if self.recorder.settings[VERIFY] == "full" else {}
        weights = [weight for weight in self._source.weights() if weight.info.name in trained]
        weights = weights[:: len(weights) // _MAX_WEIGHTS + 1]
        keys = [weight_key(each.info.name, each.info.dtype, each.info.shape) for each in weights]
        return _Snapshot(state, keys, measure([weight.tensor for weight in weights]))

    def _trained(self) -> dict[str, torch.Tensor]:
        """By name, the model's parameters that an optimizer updates."""
        self._source.refresh()
        updated = self._updated_ids()
        found = ((place.name, place.parameter()) for place in self._source.places)
        return {
            name: each
            for name, each in found
            if each is not None and id(each) in updated and each.requires_grad
        }

    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: shared_shape(local(each).shape) for name, each in self._trained().items()}
        return shapes or self._first_shapes

    def _updated_ids(self) -> set[int]:
        optimizers = list(self._source.optimizers.values())
        return {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}

    # Loading.

    def _on_load(self, load: Transfer) -> None:
        self._own_state = None
        if self._saves.on_training_thread:
            self._begin_loading()
            self._loads.pop(load.path, None)
            if len(self._loads) < _MAX_PENDING:
                self._loads[load.path] = self._notes.find(load.path)
            self._reconsider()

    def _note_own_state(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self._own_state = id(optimizer)

    def _on_state(
        self, owner: Any, state_dict: Any = None, *_: Any, **__: Any
    ) -> Callable[[Any], None] | None:
        # Accelerate moves a new optimizer to its device by loading its own state back into it.
        asked, self._own_state = self._own_state, None
        is_own = (
            asked == id(owner)
            and isinstance(state_dict, dict)
            and len(state_dict.get("state", ())) == len(owner.state)
        )
        if not self.is_loading() or (is_own and not self._saves.load_under_way):
            return None

        def loaded(_: Any) -> None:
            self._begin_loading()
            self._with_state = True
            self._reconsider()

        return on_success(loaded)

    def note_fill(self, module: nn.Module, path: str | None, outcome: Any) -> None:
        """`load_state_dict` has returned. `path` is the file that its tensors came from, where known."""
        if self.is_loading():
            self._begin_loading()
            path = path or self._saves.load_under_way or next(reversed(self._loads), "")
            self._fills.append(
                _Fill(weakref.ref(module), path, frozenset(getattr(outcome, "missing_keys", ())))
            )
            self._reconsider()

    def knows(self, path: str) -> bool:
        return self._notes.find(path) is not None

    def is_loading(self) -> bool:
        return self._loaded_at == self.recorder.steps_done or bool(self._saves.load_under_way)

    def _begin_loading(self) -> None:
        if self._loaded_at != self.recorder.steps_done:
            self._forget()
            self._loaded_at, self._loaded_ns = self.recorder.steps_done, time.time_ns()
            self._seed_at_load = torch.initial_seed()

    def _forget(self) -> None:
        self._loads, self._with_state, self._loaded_at = {}, False, -1
        self._fills.clear()

    def _origin(self) -> SaveNote | None:
        """The save that the trained weights came from, as opposed to a teacher's or a reference model's."""
        known = [note for note in self._loads.values() if note]
        if not known:
            return None
        updated = self._updated_ids()
        for fill in reversed(self._fills):
            module = fill.module()
            # Before there is an optimizer, any model may turn out to be the trained one.
            is_trained = module is not None and (
                not updated or any(id(each) in updated for each in module.parameters())
            )
            if is_trained and (note := self._loads.get(fill.path)):
                return note
        return known[-1] if self._with_state or not self._fills else None

    def _loaded(self, note: SaveNote | None) -> Loaded | None:
        if note is None:
            return None
        save = note.save
        return Loaded(save.step, save.run, save.attempt, self._with_state, time.time())

    def _reconsider(self) -> None:
        session = self._session
        if not any(self._loads.values()):
            return
        loaded = self._loaded(self._origin())
        if self._with_state:
            session.resume_at(loaded.step if loaded else 0)
        if session.exporter is not None and not session.steps_done and session.rank.placement.rank == 0:
            tell_peers(session, loaded)

    def start(self) -> None:
        self._reconsider()

    def _number(self, note: SaveNote | None) -> bool:
        """Returns whether the training that begins now is a resume."""
        session, loaded = self._session, self._loaded(note)
        if session.steps_in_training or (note and self._loaded_at != session.steps_done):
            return False
        if not (loaded and loaded.with_state) and not session.steps_done and session.rank.placement.rank:
            loaded = ask_first_rank(session) or loaded
        if loaded is None or not is_resume(session, loaded):
            return False
        session.resume_at(loaded.step)
        session.number_first_step(lambda: 0)
        return True

    def before_save(self) -> None:
        if not self._saves.on_training_thread:
            return
        if self.recorder.steps_in_training:
            self._conclude()
        elif self._loads:
            # As where a job evaluates and saves before its first update.
            self._number(self._origin())

    def before_first_update(self, step: Step) -> None:
        if not self.recorder.steps_in_training:
            self._first_shapes = self.trained_shapes()
        self._conclude()

    def _conclude(self) -> None:
        note = self._origin()
        resumes = self._number(note)
        if note and (resumes or self._fills or not self.recorder.steps_in_training):
            self._report(note, resumes)
        self._forget()

    def _report(self, note: SaveNote, resumes: bool) -> None:
        recorder = self.recorder
        restored = Restored(
            step=recorder.step.number,
            time_ns=self._loaded_ns,
            saved=SaveNote(note.save),
            is_resume=resumes,
            seed=self._seed_at_load,
        )
        # Only the rank that made the note can be held against it.
        if not resumes or (note.rank or 0) != (recorder.rank.placement.rank or 0):
            recorder.emit(restored)
            return
        input_trail(recorder).continue_from(note)
        snapshot, trained = self._snapshot(), self._trained()
        filled = {
            id(parameter)
            for fill in self._fills
            if (module := fill.module()) is not None
            for name, parameter in module.named_parameters()
            if name not in fill.missing
        }
        not_loaded = [key for key in snapshot.keys if id(trained[weight_name(key)]) not in filled]

        def build() -> list[Record]:
            return [replace(restored, saved=note, state=snapshot.read()[0], not_loaded=not_loaded)]

        recorder.queue.put(Deferred(snapshot.measurement.ready, build))
