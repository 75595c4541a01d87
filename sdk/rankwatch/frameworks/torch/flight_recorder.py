"""Where this rank stands in its collectives, from torch's flight recorder. Torch is never imported here."""

import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec

from rankwatch.safety import guard
from rankwatch.schema.liveness import Collective

# Both are private: the first holds gloo's collectives, the second NCCL's. Older builds have neither.
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_PART = "reading the flight recorder"
_SECOND_LOOK_S = 0.05
_MAX_GROUPS = 32


class _Entry(msgspec.Struct):
    process_group: list[str]
    profiling_name: str
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: Any = None
    retired: bool = False
    state: str = ""

    @property
    def operation(self) -> tuple[str, int, int]:
        """The same for all entries of a batch."""
        return self.process_group[0], self.collective_seq_id, self.p2p_seq_id

    @property
    def is_done(self) -> bool:
        return self.retired or self.state == "completed"


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []


class FlightRecorder:
    def __init__(self) -> None:
        self._counts: list[bytes] = []
        self._places: list[Collective] = []

    def places(self) -> list[Collective] | None:
        """None while collectives advance. Guarded apart: a progress page that stops reads as a hang."""
        places = self._read()
        return [] if _PART in guard.disabled else places

    @guard.guarded(_PART)
    def _read(self) -> list[Collective] | None:
        """A full dump holds the GIL for long, so each is used again."""
        c10d = sys.modules.get("torch._C._distributed_c10d")
        dumps: list[Callable[[bool, bool], bytes]] = [
            getattr(c10d, name) for name in _DUMPS if hasattr(c10d, name)
        ]
        counts = [dump(False, False) for dump in dumps]
        if counts != self._counts:
            time.sleep(_SECOND_LOOK_S)
            if counts != [dump(False, False) for dump in dumps]:
                return None
            self._counts = counts
            self._places = [place for dump in dumps for place in places_in(dump(True, False))]
        return self._places


def places_in(dump: bytes) -> list[Collective]:
    entries = msgspec.json.decode(dump, type=_Dump).entries
    # The members of a batch, as from `batch_isend_irecv`, stay "scheduled": only its closing entry finishes.
    done_batches = {
        entry.operation for entry in entries if entry.is_done and entry.profiling_name.endswith(":coalesced")
    }
    places: dict[str, Collective] = {}
    for entry in entries:
        # Sends and receives are counted apart, and differ between ranks by nature.
        group = entry.process_group[0] + (" p2p" if entry.is_p2p else "")
        if group not in places or places[group].finished:
            places[group] = Collective(
                group=group,
                number=entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id,
                name=entry.profiling_name.rpartition(":")[2],
                sizes=str(entry.input_sizes)[:80],
                finished=entry.is_done or entry.operation in done_batches,
            )
    return sorted(places.values(), key=lambda place: place.finished)[:_MAX_GROUPS]
