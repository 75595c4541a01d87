"""What detectors know about the job whose records they judge."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rankwatch.schema.hardware import RankGpu
from rankwatch.schema.liveness import RankEnd
from rankwatch.schema.records import FrameworkInfo, RankExit, RankInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorInfo, TensorNames, TensorTable
from rankwatch.settings.load import Settings
from rankwatch_agent.detect.layouts import UNKNOWN, Layout, Slots
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.wording import abridged, format_ranks


class Job:
    """One attempt of one run. Keys are ranks; None is a process whose rank is unknown."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks: dict[int | None, RankInfo] = {}
        self.training = 0
        self.gpus: dict[int | None, str] = {}
        self.frameworks: set[str] = set()
        self._whole = self
        self._world_size = 1
        self.first_step: dict[int | None, int] = {}
        self.latest: dict[int | None, StepRecord] = {}
        self.exited: set[int | None] = set()
        # Also those that failed or were killed.
        self.gone: set[int | None] = set()
        self._tensors: dict[int | None, dict[int, TensorInfo]] = defaultdict(dict)
        self.slots = Slots()
        self._layouts: dict[int | None, Recent[bytes, Layout]] = defaultdict(Recent)

    @property
    def world_size(self) -> int:
        return self._whole._world_size

    def view(self, training: int) -> "Job":
        """The same job, with only that training's steps."""
        view = copy.copy(self)
        view.training, view.first_step, view.latest = training, {}, {}
        return view

    def update(self, source: Source, record: Record) -> None:
        if isinstance(record, StepRecord):
            self.first_step.setdefault(source.rank, record.step)
            self.latest[source.rank] = record
            return
        if isinstance(record, TensorNames):
            self._tensors[source.rank].update(enumerate(record.tensors, record.first))
            self._layouts.pop(source.rank, None)
        elif isinstance(record, RankInfo):
            known = self.ranks.get(source.rank)
            if known and known.instance_id != record.instance_id:
                # A new process has taken the rank's place.
                self.exited.discard(source.rank)
                self.gone.discard(source.rank)
            self.ranks[source.rank] = record
            self._world_size = max(self._world_size, record.world_size or 1)
        elif isinstance(record, RankGpu):
            self.gpus[source.rank] = record.uuid
        elif isinstance(record, FrameworkInfo):
            self.frameworks.add(record.name)
        elif isinstance(record, RankExit):
            self.exited.add(source.rank)
        if isinstance(record, RankExit | RankEnd):
            self.gone.add(source.rank)

    def longest_interval(self) -> int:
        """The check interval that the slowest-checking rank asks for."""
        return max((record.interval for record in self.latest.values()), default=1)

    def tensor(self, rank: int | None, tensor_id: int) -> TensorInfo | None:
        """None when the record that names it was lost."""
        return self._tensors[rank].get(tensor_id)

    def layout(self, rank: int | None, table: TensorTable) -> Layout:
        layouts = self._layouts[rank]
        layout = layouts.get(table.packed_ids)
        if layout is None:
            named = self._tensors[rank]
            tensors = [named.get(tensor_id, UNKNOWN) for tensor_id in table.ids.tolist()]
            layout = layouts[table.packed_ids] = Layout(tensors, self.slots)
        return layout

    def describe(self, ranks: Sequence[int | None]) -> str:
        """How a message names its suspects: "rank 1 (node-a)", "ranks 0, 1 (node-a)"."""
        hosts = sorted({self.ranks[rank].host for rank in ranks if rank in self.ranks})
        return f"{format_ranks(ranks)} ({abridged(hosts)})" if hosts else format_ranks(ranks)


def known(*ranks: int | None) -> list[int]:
    """The ranks that a finding can list."""
    return sorted(rank for rank in ranks if rank is not None)


def in_order(ranks: Iterable[int | None]) -> list[int | None]:
    return sorted(ranks, key=lambda rank: -1 if rank is None else rank)
