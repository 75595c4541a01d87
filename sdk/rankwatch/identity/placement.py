"""Who this process is: its run, its attempt and its place among the ranks."""

from dataclasses import dataclass, field
from typing import Protocol

from rankwatch.schema.records import Attribute, Source


@dataclass(frozen=True)
class Placement:
    """What a launcher or a process group says about this process. Unknown is None, never 0."""

    source: str
    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    # The launcher's name for the job, and how often it has restarted it.
    job: str | None = None
    restarts: int = 0
    attributes: dict[str, Attribute] = field(default_factory=dict)

    @property
    def spans_nodes(self) -> bool:
        """Also where that is not known."""
        return (self.world_size or 1) > (self.local_world_size or 1)


class Rendezvous(Protocol):
    """The job's own key-value store. No call waits for another rank; use it off the training thread."""

    def read(self, key: str) -> str | None: ...

    def propose(self, key: str, value: str) -> str:
        """Set `key` unless it is set, and return what it holds."""

    def write(self, key: str, value: str) -> None: ...


@dataclass(frozen=True)
class Identity:
    run: str
    attempt: int
    # The host's name, followed by the node rank where two nodes might share a host. Safe in a file name.
    node: str
    placement: Placement

    @property
    def source(self) -> Source:
        return Source(self.run, self.attempt, self.placement.rank, self.node)
