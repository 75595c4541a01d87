"""What a loader's iterator promises about its batches."""

import contextlib
import itertools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils import data

from rankwatch.frameworks.torch.loop.lines import users_frame
from rankwatch.session.recorder import Recorder

# Under these names, a batch sampler or a framework's wrapper keeps the sampler inside it.
_INNER = ("batch_sampler", "sampler")
_MAX_NESTING, _MOST_DATA_SETS = 4, 16
_ONCE_THROUGH = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


class Pass(NamedTuple):
    number: int
    batch_size: int | None
    workers: int
    is_once_through: bool
    shuffles: bool
    order: int | None
    is_by_next: bool


@dataclass
class _Course:
    """The latest pass over a data set that is not shuffled."""

    data: "weakref.ref[Any]"
    iterator: "weakref.ref[Any]"
    began_at: int
    # The training that made steps during the pass. An evaluation's has none.
    training: int | None = None
    has_ended: bool = False

    def is_through(self) -> bool:
        if (iterator := self.iterator()) is not None:
            # A stream has no length.
            with contextlib.suppress(TypeError, NotImplementedError):
                return self.has_ended or iterator._num_yielded >= len(iterator)
        return self.has_ended


class Passes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._count = itertools.count()
        self._under_way: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._samplers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # By the id of the data set.
        self._courses: dict[int, _Course] = {}
        self._gone_round: set[int] = set()

    def of(self, iterator: Any) -> Pass:
        """After it has given a batch. With persistent workers, one iterator makes all passes."""
        if iterator._num_yielded == 1 or (found := self._under_way.get(iterator)) is None:
            found = self._under_way[iterator] = self._describe(iterator)
            if not found.shuffles:
                self._begin_course(iterator)
        else:
            self.note_progress(iterator, has_ended=False)
        return found

    def note_progress(self, iterator: Any, has_ended: bool) -> None:
        course = self._courses.get(id(iterator._dataset))
        if course and course.iterator() is iterator:
            course.has_ended = has_ended
            if course.began_at != self._recorder.steps_done:
                course.training = self._recorder.training

    def goes_round(self) -> bool:
        """Whether the training's first batches are due again, as in epochs that are not shuffled.

        After one pass, a data set that the job still holds is an epoch, and one that it has dropped was a
        stretch of something longer.
        """
        training = self._recorder.training
        return training in self._gone_round or any(
            course.training == training and course.data() is not None and course.is_through()
            for course in self._courses.values()
        )

    def _begin_course(self, iterator: Any) -> None:
        dataset = iterator._dataset
        earlier = self._courses.pop(id(dataset), None)
        if earlier and earlier.training is not None and earlier.data() is not None:
            self._gone_round.add(earlier.training)
        if len(self._courses) >= _MOST_DATA_SETS:
            del self._courses[next(iter(self._courses))]
        # A list has no weak references. Its sampler lives as long as its loader.
        held = dataset if type(dataset).__weakrefoffset__ else iterator._index_sampler
        if type(held).__weakrefoffset__:
            now = self._recorder.steps_done
            self._courses[id(dataset)] = _Course(weakref.ref(held), weakref.ref(iterator), now)

    def _describe(self, iterator: Any) -> Pass:
        sampler, batch_size = iterator._index_sampler, None
        for _ in range(_MAX_NESTING):
            own = getattr(sampler, "__dict__", {})
            if type(sampler) is data.BatchSampler:
                batch_size = sampler.batch_size
            # Accelerate can give each rank a part of every batch.
            if own.get("split_batches") or not (inner := [own[name] for name in _INNER if name in own]):
                break
            sampler = inner[0]
        method = getattr(type(sampler), "__iter__", None)
        # Others, such as one that repeats prompts for reinforcement learning, promise nothing.
        kind = next((each for each in _ONCE_THROUGH if method is each.__iter__), None)
        shuffles, is_once_through, order = kind is data.RandomSampler, kind is not None, None
        if kind is data.RandomSampler:
            is_once_through = not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        elif kind is data.DistributedSampler and sampler.shuffle:
            number = self._samplers.setdefault(sampler, next(self._count))
            shuffles, order = True, hash((number, sampler.seed + sampler.epoch, id(sampler.dataset)))
        names = frame.f_code.co_names if (frame := users_frame()) else ()
        is_by_next = ("next" in names and "iter" in names) and (
            len(iterator) > 2 if kind else isinstance(iterator._dataset, data.IterableDataset)
        )
        workers = iterator._num_workers
        return Pass(next(self._count), batch_size, workers, is_once_through, shuffles, order, is_by_next)
