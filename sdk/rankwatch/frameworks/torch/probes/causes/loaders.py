"""Which of a loader's batches a micro-batch trained on, though workers and frameworks fetch ahead."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

import torch

from rankwatch.frameworks.torch.patching import observe
from rankwatch.frameworks.torch.probes.causes.values import Held, alive, tensors_in
from rankwatch.session.recorder import Recorder

_MAX_AHEAD = 1024
# A loop that has fetched more than this beyond its first step has skipped batches, as after a resume.
_MAX_LOOKAHEAD = 4


class Fetched(NamedTuple):
    position: int
    # As the sampler gave them. None for a stream, or where workers may overtake each other.
    indices: Any
    tensors: list[tuple[str, Held]]
    # Of the first tensor.
    outline: tuple[torch.Size, torch.dtype] | None
    copies: Any


class _Stream:
    """One iterator's batches, from the sampler to the backward pass."""

    def __init__(self) -> None:
        self.sampled: deque[Any] = deque(maxlen=_MAX_AHEAD)
        self.fetched: deque[Fetched] = deque(maxlen=_MAX_AHEAD)
        self.thread = 0
        # How many batches wait at a step's first backward, and in which step one was last taken.
        self.depth: int | None = None
        self.steps = self.taken = 0
        self.step = -1


class Loaders:
    def __init__(self, recorder: Recorder, part: str, copy: Callable[[Any], Any] | None) -> None:
        self._recorder, self._copy = recorder, copy
        self._streams: weakref.WeakKeyDictionary[Any, _Stream] = weakref.WeakKeyDictionary()
        # The last to give a batch is last. A stream outlives its iterator, which may end a batch ahead.
        self._recent: deque[_Stream] = deque(maxlen=4)
        base = torch.utils.data.dataloader._BaseDataLoaderIter
        observe(base, "_reset", part, self._on_reset)
        observe(base, "_next_index", part, self._on_sampling)
        observe(base, "__next__", part, self._on_fetch)

    def _on_reset(self, iterator: Any, *_: Any, **__: Any) -> None:
        self._streams.pop(iterator, None)

    def _on_sampling(self, iterator: Any) -> Callable[[Any], None]:
        stream = self._streams.get(iterator) or self._streams.setdefault(iterator, _Stream())
        return stream.sampled.append

    def _on_fetch(self, iterator: Any) -> Callable[[Any], None] | None:
        def end(batch: Any) -> None:
            if (stream := self._streams.get(iterator)) is None:
                return
            indices = stream.sampled.popleft() if stream.sampled else None
            if isinstance(batch, BaseException) or not torch.is_grad_enabled():
                return
            if isinstance(indices, BaseException) or not getattr(iterator, "_in_order", True):
                indices = None
            found = tensors_in(batch, "batch")
            outline = (found[0][1].shape, found[0][1].dtype) if found and not found[0][1].is_nested else None
            held = [(name, weakref.ref(tensor)) for name, tensor in found]
            copies = self._copy and self._copy(found)
            stream.fetched.append(Fetched(iterator._num_yielded - 1, indices, held, outline, copies))
            stream.thread, recent = get_ident(), self._recent
            if not recent or recent[-1] is not stream:
                self._recent = deque(
                    [*(each for each in recent if each is not stream), stream], recent.maxlen
                )

        return end if self._recorder.is_open else None

    def take(self, given: Sequence[tuple[str, Held]]) -> Fetched | None:
        """For a backward pass whose forward pass was `given` these."""
        if not self._recent:
            return None
        if found := self._holding(given):
            stream, ahead = found
        else:
            stream = self._recent[-1]
            ahead = self._surplus(stream)
        for _ in range(ahead):
            stream.fetched.popleft()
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
