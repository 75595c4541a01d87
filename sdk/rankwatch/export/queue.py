"""The bounded queue between the training thread and the export thread."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol

from rankwatch.schema.records import Event, Record, Span
from rankwatch.schema.tensors import TensorTable

MAX_QUEUED_BYTES = 16 << 20
# Roughly what a step or an event holds in Python objects while it waits.
_SMALL_ITEM_BYTES = 2048
_PORTION_BYTES = 1 << 19


class Late(Protocol):
    """Records that are built on the export thread, once a device has finished with them."""

    @property
    def size_bytes(self) -> int: ...

    def ready(self) -> bool: ...

    def build(self) -> list[Record]: ...


class Deferred(NamedTuple):
    """A `Late` made of two functions."""

    ready: Callable[[], bool]
    build: Callable[[], list[Record]]
    size_bytes: int = 0


class RecordQueue:
    """Takes no lock, so a finalizer or a signal handler may put. When full, it drops and counts."""

    def __init__(self) -> None:
        self.dropped = self.taken = 0
        # The latest record under each key: those that an agent needs to make sense of the others.
        self.sticky: dict[Hashable, Record] = {}
        # Set when the queue is filling faster than the export thread's period allows for.
        self.wake = threading.Event()
        self._items: deque[Record | Late] = deque()
        # Each counter has its own writing side; a lost update only shifts the bound by one item.
        self._put_bytes = self._taken_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self._put_bytes - self._taken_bytes

    def put(self, item: Record | Late, sticky_key: Hashable | None = None) -> None:
        held_bytes = self._put_bytes - self._taken_bytes
        if sticky_key is not None and isinstance(item, Record):
            self.sticky[sticky_key] = item
        elif held_bytes > MAX_QUEUED_BYTES:
            self.dropped += 1
            return
        self._put_bytes += _size(item)
        self._items.append(item)
        if held_bytes > MAX_QUEUED_BYTES // 4 and not self.wake.is_set():
            self.wake.set()

    def put_small(self, item: Late) -> None:
        """The short way, for what comes on every step."""
        if self._put_bytes - self._taken_bytes > MAX_QUEUED_BYTES // 4:
            self.put(item)
        else:
            self._put_bytes += _SMALL_ITEM_BYTES
            self._items.append(item)

    def take_ready(self) -> Iterator[list[Record | Late]]:
        """In order, up to the first that is not ready. In portions, so that encoding a full queue does
        not hold several copies of it."""
        portion: list[Record | Late] = []
        portion_end = self._taken_bytes + _PORTION_BYTES
        for _ in range(len(self._items)):
            item = self._items[0]
            if not isinstance(item, Record) and not item.ready():
                break
            portion.append(self._items.popleft())
            self.taken += 1
            self._taken_bytes += _size(item)
            if self._taken_bytes >= portion_end:
                yield portion
                portion, portion_end = [], self._taken_bytes + _PORTION_BYTES
        if portion:
            yield portion

    def __len__(self) -> int:
        return len(self._items)


def _size(item: Record | Late) -> int:
    if not isinstance(item, Record):
        return _SMALL_ITEM_BYTES + item.size_bytes
    if isinstance(item, TensorTable):
        return len(item.packed_stats) * 9 // 8
    if isinstance(item, Event | Span):
        return _SMALL_ITEM_BYTES + sum(
            len(value) for value in item.attributes.values() if isinstance(value, str)
        )
    return _SMALL_ITEM_BYTES
