"""Fingerprints what a step is given besides the weights: its batch and the random generators' states."""

import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from rankwatch.export.queue import Deferred
from rankwatch.safety.user_text import plain_name
from rankwatch.schema.environment import InputTensor, StepInputs
from rankwatch.schema.history import SaveNote, StepTrace
from rankwatch.schema.records import Record
from rankwatch.session.probe import Probe
from rankwatch.session.recorder import Recorder
from rankwatch.session.step import Step
from rankwatch.settings.profile import INPUT_STEPS
from rankwatch.tensors import Measurement, capturing, measure
from rankwatch.tensors.device import cuda_in_use

_MAX_TENSORS_PER_STEP = 32
_MAX_DEPTH = 3
_STEPS_KEPT = 16
# Each 16th step up to this one is recorded too, so that a second pass meets one of the first 16 batches.
_RECURRENCE_STEPS = 256


class InputTrail:
    """What a training's first steps were given, and whether it came again: a resume is held against it."""

    def __init__(self) -> None:
        self.batches_recur = self._random_states_recur = False
        self._first_steps: list[StepTrace] = []
        self._inherited: list[StepTrace] = []

    def add(self, trace: StepTrace) -> None:
        for earlier in self._first_steps:
            self.batches_recur |= trace.batch is not None and trace.batch == earlier.batch
            self._random_states_recur |= bool(trace.random_states.items() & earlier.random_states.items())
        if len(self._first_steps) < _STEPS_KEPT:
            self._first_steps.append(trace)

    def continue_from(self, note: SaveNote) -> None:
        self._inherited = note.first_steps[:_STEPS_KEPT]
        self.batches_recur |= note.batches_recur
        self._random_states_recur |= note.random_states_recur

    def added_to(self, note: SaveNote) -> SaveNote:
        return replace(
            note,
            first_steps=[one for one in self._inherited + self._first_steps if one.step < note.save.step],
            batches_recur=self.batches_recur,
            random_states_recur=self._random_states_recur,
        )


_trails: dict[tuple[Recorder, int], InputTrail] = defaultdict(InputTrail)


def input_trail(recorder: Recorder) -> InputTrail:
    """Of the training under way."""
    return _trails[recorder, recorder.training]


class Inputs(Probe):
    name = "input"

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._first_steps = recorder.settings[INPUT_STEPS]
        # None on a step that is not recorded.
        self._states: dict[str, int] | None = None
        self._batch: list[tuple[list[tuple[str, tuple[int, ...]]], Measurement]] = []
        self._room = 0

    def step_begin(self, step: Step) -> None:
        done = self.recorder.steps_in_training
        wanted = step.plan.details or done < self._first_steps
        if done <= _RECURRENCE_STEPS and not done % _STEPS_KEPT:
            wanted |= self.recorder.schedule.automatic
        self._states = random_states() if wanted else None
        self._batch, self._room = [], _MAX_TENSORS_PER_STEP if wanted else 0
        self.recorder.want_batches(wanted)

    def batch(self, origin: str, value: Any) -> None:
        if not self._room or capturing():
            return
        stage = self.recorder.rank.mesh.get("pipeline")
        # A later stage's input is the arithmetic of the stages before it.
        if origin == "input" and stage and stage.rank:
            return
        found = list(itertools.islice(arrays_in(value, origin, 0), self._room))
        if found:
            self._room -= len(found)
            labels = [(name, tuple(map(int, array.shape))) for name, array in found]
            self._batch.append((labels, measure([array for _, array in found])))

    def step_end(self, step: Step) -> None:
        before, batch, number = self._states, self._batch, step.number
        if before is None:
            return
        drawn_from = [name for name, state in random_states().items() if before.get(name, state) != state]

        trail = input_trail(self.recorder)

        def build() -> list[Record]:
            tensors = [
                InputTensor(plain_name(name), shape, tuple(measurement.stats()["fingerprint"][row].tolist()))
                for labels, measurement in batch
                for row, (name, shape) in enumerate(labels)
                if row not in measurement.skipped
            ]
            inputs = StepInputs(step=number, random_states=before, drawn_from=drawn_from, batch=tensors)
            trail.add(StepTrace.of(inputs))
            return [inputs]

        # A save may come before the export thread next runs, and needs the trail.
        if self.recorder.steps_in_training <= _RECURRENCE_STEPS and all(each.is_whole for _, each in batch):
            self.recorder.emit(build()[0])
        else:
            self.recorder.queue.put(Deferred(lambda: all(each.ready() for _, each in batch), build))


def arrays_in(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in itertools.islice(items, _MAX_TENSORS_PER_STEP if depth < _MAX_DEPTH else 0):
            yield from arrays_in(
                item, f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", depth + 1
            )
    elif _is_data(value):
        yield name, value


def _is_data(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # One with a history is another model's output.
        return value.grad_fn is None and not value.is_nested
    return isinstance(value, np.ndarray)


def random_states() -> dict[str, int]:
    """Reading a state draws nothing. CUDA's is a seed and an offset, which the host keeps."""
    states = {"python": hash(random.getstate()[1])}
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        parts = (part.tobytes() if isinstance(part, np.ndarray) else b"%d" % part for part in state.values())
        states["numpy"] = _digest(b"".join(parts))
    return states | torch_random_states()


def torch_random_states() -> dict[str, int]:
    states = {}
    if torch := sys.modules.get("torch"):
        from rankwatch.tensors.torch_tensors import unobserved

        with unobserved():
            states["torch"] = _digest(torch.default_generator.get_state().numpy().tobytes())
            if (cuda := cuda_in_use()) and not capturing():
                states["cuda"] = _digest(cuda.get_rng_state().numpy().tobytes())
    return states


def _digest(state: bytes) -> int:
    return xxhash.xxh3_64_intdigest(state) >> 1
