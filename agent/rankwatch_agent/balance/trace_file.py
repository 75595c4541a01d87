"""Streams the events of a Chrome trace, which may be larger than memory."""

import codecs
import gzip
import zlib
from collections import defaultdict
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import msgspec

from rankwatch_agent.errors import CommandError

_MAX_TRACE_BYTES = 2 << 30
_BLOCK_BYTES = 1 << 16
# The parser's memory grows with the square of the depth.
_MAX_OPENED_IN_A_BLOCK = 1000


class Links(msgspec.Struct, gc=False):
    # Joins an operator to its backward, and to the kernels that it launched.
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    external: int | None = msgspec.field(default=None, name="External id")


class Event(msgspec.Struct, gc=False):
    name: str = ""
    ph: str = ""
    cat: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Links | None = None


def read_spans(path: Path) -> Iterator[Event]:
    """Complete events, and pairs of a beginning and an end made into such."""
    begun: dict[tuple[int | str, int | str], list[Event]] = defaultdict(list)
    for event in _events(path):
        if event.ph == "X":
            yield event
        elif event.ph == "B":
            begun[event.pid, event.tid].append(event)
        elif event.ph == "E" and (stack := begun[event.pid, event.tid]):
            stack[-1].dur = event.ts - stack[-1].ts
            yield stack.pop()


def _events(path: Path) -> Iterator[Event]:
    import ijson

    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from _parsed(file, path)
    except (
        ijson.JSONError,
        ValueError,
        msgspec.ValidationError,
        EOFError,
        gzip.BadGzipFile,
        zlib.error,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise CommandError(f"{path} is not a Chrome trace: {cause}") from error


def _parsed(file: BufferedIOBase, path: Path) -> Iterator[Event]:
    import ijson

    block = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    items = ijson.sendable_list()
    parser = ijson.items_coro(items, "item" if block.lstrip().startswith(b"[") else "traceEvents.item")
    while block:
        if file.tell() > _MAX_TRACE_BYTES:
            raise CommandError(f"{path}: larger than the limit of 2 GiB; profile fewer steps")
        if sum(map(block.count, b"[{")) - sum(map(block.count, b"]}")) > _MAX_OPENED_IN_A_BLOCK:
            raise ValueError("nested too deeply")
        parser.send(block)
        # Not strict: MindSpore writes its times as text.
        yield from msgspec.convert(items, list[Event], strict=False)
        items.clear()
        block = file.read(_BLOCK_BYTES)
    parser.close()
