"""What a loader's iterator promises about its batches."""

import itertools
import weakref
from typing import Any, NamedTuple

from torch.utils import data

# Under these names, a batch sampler or a framework's wrapper keeps the sampler inside it.
_INNER = ("batch_sampler", "sampler")
_MAX_NESTING = 4
_ONCE_THROUGH = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


class Pass(NamedTuple):
    number: int
    batch_size: int | None
    workers: int
    is_once_through: bool
    shuffles: bool
    order: int | None


class Passes:
    def __init__(self) -> None:
        self._count = itertools.count()
        self._under_way: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._samplers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def of(self, iterator: Any) -> Pass:
        """After it has given a batch. With persistent workers, one iterator makes all passes."""
        if iterator._num_yielded == 1 or iterator not in self._under_way:
            self._under_way[iterator] = self._describe(iterator)
        return self._under_way[iterator]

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
        return Pass(next(self._count), batch_size, iterator._num_workers, is_once_through, shuffles, order)
