"""Which save a training went on from, and what that save should have brought back."""

import msgspec
import xxhash

from rankwatch.schema.environment import StepInputs
from rankwatch.schema.records import Record


class SaveId(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where in a run's history a save was made."""

    run: str
    attempt: int
    training: int
    step: int
    start_ns: int
    path: str


class StepTrace(msgspec.Struct, frozen=True, array_like=True):
    """What one step was given, in digests."""

    step: int
    batch: int | None
    # Of the generators that the step drew from: the state in which it found each.
    random_states: dict[str, int]

    @classmethod
    def of(cls, inputs: StepInputs) -> "StepTrace":
        # A model's own input is seen only once the model has been found.
        tensors = [each for each in inputs.batch if each.name.startswith("batch")] or inputs.batch
        batch = repr([tuple(tensor.fingerprint) for tensor in tensors]).encode()
        states = {
            name: inputs.random_states[name] for name in inputs.drawn_from if name in inputs.random_states
        }
        return cls(inputs.step, xxhash.xxh3_64_intdigest(batch) if inputs.batch else None, states)


class TrainingState(msgspec.Struct, frozen=True, omit_defaults=True):
    """A rank's live objects, at a save or at the first update after a load."""

    # A digest of each trained tensor, under its name, dtype and shape. Of a very large model, a sample.
    weights: dict[str, int] = {}
    # Optimizer class -> the number of parameters that it has state for.
    optimizer_states: dict[str, int] = {}
    learning_rate: float | None = None
    # The steps that the furthest scheduler has counted.
    schedule_step: int | None = None


class SaveNote(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the saving rank leaves under RANKWATCH_DIR for whoever loads the save."""

    save: SaveId
    rank: int | None = None
    world_size: int | None = None
    state: TrainingState = TrainingState()
    first_steps: list[StepTrace] = []
    # The training goes over its data in the same order more than once.
    batches_recur: bool = False
    # It has put a generator back to an earlier state.
    random_states_recur: bool = False


class Restored(Record):
    """The training took its weights from a known save, just before this step's update."""

    step: int
    time_ns: int
    saved: SaveNote
    # It began with that save and goes on with its count. Otherwise it is a fine-tune or a rollback.
    is_resume: bool
    state: TrainingState = TrainingState()
    # The keys of `state.weights` that no `load_state_dict` was seen to fill.
    not_loaded: list[str] = []
    # That torch's generator had been given when the load began.
    seed: int | None = None


def weight_key(name: str, dtype: str, shape: tuple[int, ...]) -> str:
    return f"{name} {dtype}{list(shape)}".replace(", ", ",")


def weight_name(key: str) -> str:
    return key.rpartition(" ")[0]
