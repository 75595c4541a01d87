"""Which of a loader's batches a micro-batch trained on, though workers and frameworks fetch ahead."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import msgspec
import torch

from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.probes.causes.values import PART, Held, Outline, alive, held_in
from rankwatch.safety import guard
from rankwatch.session.recorder import Recorder

_MAX_AHEAD = 1024
# A loop that has fetched more than this beyond its first step has skipped batches, as after a resume.
_MAX_LOOKAHEAD = 4


class Fetched(msgspec.Struct):
    position: int
    # As the sampler gave them. None for a stream, or where workers may overtake each other.
    indices: Any
    tensors: list[tuple[str, Held]]
    # Of the first tensor.
    outline: Outline | None
    copies: Any


class _Stream:
    """One iterator's batches, from the sampler to the backward pass."""

    def __init__(self) -> None:
        self.sampled: deque[Any] = deque(maxlen=_MAX_AHEAD)
        self.fetched: deque[Fetched] = deque(maxlen=_MAX_AHEAD)
        # Of all that the sampler has given.
        self.count = 0
        self.thread = 0
        # How many batches wait at a step's first backward, and in which step one was last taken.
        self.depth: int | None = None
        self.steps = self.taken = 0
        self.step = -1


class Loaders:
    def __init__(self, recorder: Recorder, copy: Callable[[Any], Any] | None) -> None:
        self._recorder, self._copy = recorder, copy
        # By the iterator's id.
        self._streams: dict[int, _Stream] = {}
        # The last to give a batch is last. A stream outlives its iterator, which may end a batch ahead.
        self._recent: deque[_Stream] = deque(maxlen=4)
        self._taken_from: _Stream | None = None

    def follow_samplers(self) -> None:
        base, streams = torch.utils.data.dataloader._BaseDataLoaderIter, self._streams
        original = base._next_index

        @functools.wraps(original)
        def next_index(iterator: Any) -> Any:
            indices = original(iterator)
            if not torch.compiler.is_dynamo_compiling() and (stream := streams.get(id(iterator))):
                stream.count += 1
                stream.sampled.append(indices)
            return indices

        base._next_index = next_index
        for name in ("__init__", "_reset"):
            observe(base, name, PART, self._on_new_pass)

    def _on_new_pass(self, iterator: Any, *_: Any, **__: Any) -> None:
        if id(iterator) not in self._streams:
            weakref.finalize(iterator, self._streams.pop, id(iterator), None).atexit = False
        self._streams[id(iterator)] = _Stream()

    def note_fetch(self, iterator: Any, batch: Any) -> None:
        """On any thread."""
        stream = self._streams.get(id(iterator))
        if stream is None or isinstance(batch, BaseException) or PART in guard.disabled:
            return
        try:
            position, sampled, indices = iterator._num_yielded - 1, stream.sampled, None
            # Some batches go by unseen, such as those from before there was an optimizer.
            while sampled and (oldest := stream.count - len(sampled)) <= position:
                given = sampled.popleft()
                if oldest == position and getattr(iterator, "_in_order", True):
                    indices = given
            found = held_in(batch, "batch")
            first = found[0][1]() if found else None
            outline = None if first is None or first.is_nested else (first.shape, first.dtype)
            stream.fetched.append(
                Fetched(position, indices, found, outline, self._copy and self._copy(found))
            )
            stream.thread, recent = get_ident(), self._recent
            if not recent or recent[-1] is not stream:
                others = (each for each in recent if each is not stream)
                self._recent = deque([*others, stream], recent.maxlen)
        except Exception as error:
            guard.fail(PART, error)

    def take(self, given: Sequence[tuple[str, Held]]) -> Fetched | None:
        """For a backward pass whose forward pass was `given` these."""
        if not self._recent:
            return None
        stream = self._recent[-1]
        # Most loops fetch one batch and train on it, and then there is nothing to look for.
        if stream is not self._taken_from or len(stream.fetched) != 1:
            ahead = self._surplus(stream)
            stream, ahead = self._holding(given) or (stream, ahead)
            for _ in range(ahead):
                stream.fetched.popleft()
        self._taken_from = stream
        stream.taken += 1
        return stream.fetched.popleft() if stream.fetched else None

    def _holding(self, given: Sequence[tuple[str, Held]]) -> tuple[_Stream, int] | None:
        """The batch of which the model was given a tensor, or a view of one."""
        tensors = [tensor for _, held in given if (tensor := alive(held)) is not None]
        wanted = {id(each) for tensor in tensors for each in (tensor, tensor._base) if each is not None}
        for stream in reversed(self._recent):
            for ahead, fetched in enumerate(list(stream.fetched)):
                if any(id(held()) in wanted for _, held in fetched.tensors):
                    return stream, ahead
        return None

    def _surplus(self, stream: _Stream) -> int:
        """A batch that was copied, as to a GPU, is known only by its turn. A loop stays as far ahead as in
        its first step, so what it has fetched beyond that, it has skipped."""
        done, waiting = self._recorder.steps_done, len(stream.fetched)
        if stream.step == done or stream.thread != get_ident():
            return 0
        stream.step, stream.steps = done, stream.steps + 1
        if stream.depth is None:
            stream.depth, stream.taken = waiting, 0
        elif stream.steps == 2 and stream.depth > stream.taken + _MAX_LOOKAHEAD:
            stream.depth = 1
        return max(waiting - stream.depth, 0)
