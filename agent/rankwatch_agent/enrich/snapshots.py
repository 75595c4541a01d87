"""Puts each rank's environment together, for its resource and for the event that exports it."""

import json
import time
from collections import defaultdict
from typing import Any

import xxhash

from rankwatch.safety.scrub import scrub_text
from rankwatch.schema import environment as names
from rankwatch.schema.environment import Environment, Sections
from rankwatch.schema.findings import strict_json
from rankwatch.schema.records import Attribute, Event, FrameworkInfo, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.telemetry import ENVIRONMENT_EVENT, ENVIRONMENT_HASH
from rankwatch_agent.detect.config.vocabulary import is_noise
from rankwatch_agent.store.snapshots import sections_in

# Loki takes 64 KiB of attributes on a line, and the resource's count too.
MAX_SNAPSHOT_BYTES = 48 << 10
_MAX_VALUE_CHARS = 512
_MAX_SNAPSHOTS = 64
# For git on a slow file system, and for a job that never ends a step.
_CODE_WAIT_S = 30.0
_STEP_WAIT_S = 600.0
# One rank of each node sends these, and the config files.
_OF_NODE = (names.SYSTEM, names.PACKAGES, names.CODE, names.SCRIPT, names.FILE)
# The attribute, and where its value is; of two places the later one wins.
_FACTS = (
    ("vcs.ref.head.revision", names.CODE, "commit"),
    ("vcs.ref.head.name", names.CODE, "branch"),
    ("rankwatch.environment.driver", names.SYSTEM, "driver"),
    ("rankwatch.environment.torch", names.PACKAGES, "torch"),
    ("rankwatch.environment.jax", names.PACKAGES, "jax"),
    ("rankwatch.environment.cuda", names.LIBRARIES, "cuda"),
    ("rankwatch.environment.rocm", names.LIBRARIES, "rocm"),
    ("rankwatch.environment.nccl", names.LIBRARIES, "nccl"),
    ("rankwatch.environment.gpu", names.SYSTEM, "gpu"),
    ("rankwatch.environment.gpu", names.LIBRARIES, "gpu"),
)


class Snapshots:
    """A rank's snapshot is whole once the rank has ended a step and its node has described the code."""

    def __init__(self) -> None:
        # By hash, until they are taken: the first rank that had it, and the event.
        self.unsent: dict[str, tuple[int | None, Event]] = {}
        self._own: dict[int | None, Sections] = defaultdict(dict)
        self._shared: dict[str, Sections] = defaultdict(dict)
        self._nodes: dict[int | None, str] = {}
        self._stepped: set[int | None] = set()
        self._changed_s: dict[int | None, float] = {}
        self._so_far: dict[int | None, dict[str, Attribute]] = {}
        self._whole: dict[int | None, dict[str, Attribute]] = {}
        self._hashes: set[str] = set()

    def observe(self, source: Source, record: Record) -> None:
        if isinstance(record, StepRecord) and source.rank not in self._stepped:
            self._stepped.add(source.rank)
            self.settle()
        elif isinstance(record, Environment | FrameworkInfo):
            self._add(source, record)

    def _add(self, source: Source, record: Environment | FrameworkInfo) -> None:
        self._nodes[source.rank] = source.node
        for name, values in sections_in(record).items():
            self._own[source.rank].setdefault(name, {}).update(values)
            if name.startswith(_OF_NODE):
                self._shared[source.node][name] = self._own[source.rank][name]
        for rank in (rank for rank, node in self._nodes.items() if node == source.node):
            self._changed_s.setdefault(rank, time.monotonic())
            self._so_far[rank] = _facts(self._sections(rank))

    def attributes(self, rank: int | None, only_whole: bool) -> dict[str, Attribute]:
        """With no rank, those of the first. `only_whole`: nothing, in place of what is known so far."""
        rank = rank if rank is not None else next(iter(self._nodes), None)
        return self._whole.get(rank) or ({} if only_whole else self._so_far.get(rank, {}))

    def settle(self, last: bool = False) -> None:
        for rank, since_s in list(self._changed_s.items()):
            sections = self._sections(rank)
            patience_s = (
                _STEP_WAIT_S if rank not in self._stepped else _CODE_WAIT_S * (names.CODE not in sections)
            )
            if last or time.monotonic() - since_s >= patience_s:
                del self._changed_s[rank]
                digest = _hash(sections)
                self._whole[rank] = {**_facts(sections), ENVIRONMENT_HASH: digest}
                if digest not in self._hashes and len(self._hashes) < _MAX_SNAPSHOTS:
                    self._hashes.add(digest)
                    self.unsent[digest] = rank, _event(sections, digest)

    def _sections(self, rank: int | None) -> Sections:
        return {**self._shared[self._nodes[rank]], **self._own[rank]}


def _facts(sections: Sections) -> dict[str, Attribute]:
    found = ((key, sections.get(section, {}).get(name)) for key, section, name in _FACTS)
    return {key: value for key, value in found if isinstance(value, str)}


def _hash(sections: Sections) -> str:
    """It leaves out what differs between ranks and launches that compute the same."""
    kept = {
        section: {name: value for name, value in values.items() if not _is_incidental(section, name)}
        for section, values in sections.items()
    }
    return xxhash.xxh3_64_hexdigest(json.dumps(kept, sort_keys=True, default=str).encode())


def _is_incidental(section: str, name: str) -> bool:
    if section in (names.SYSTEM, names.PACKAGES, names.CODE, names.LIBRARIES):
        return False
    return (section, name) == (names.FLAGS, "seed") or name.endswith("VISIBLE_DEVICES") or is_noise(name)


def _event(sections: Sections, digest: str) -> Event:
    """Small sections stay whole, and the large ones share the room that is left."""
    kept: Sections = {}
    room, omitted = MAX_SNAPSHOT_BYTES, 0
    for position, section in enumerate(sorted(sections, key=lambda section: len(sections[section]))):
        share = room // (len(sections) - position)
        size = len(json.dumps(section)) + 6
        for name, value in sections[section].items():
            shown = _shown(value)
            cost = len(json.dumps({name: shown}))
            if size + cost <= share:
                kept.setdefault(section, {})[name] = shown
                size += cost
            else:
                omitted += 1
        room -= size * (section in kept)
    attributes: dict[str, Attribute] = {
        ENVIRONMENT_HASH: digest,
        f"{ENVIRONMENT_EVENT}.snapshot": json.dumps(kept, sort_keys=True),
        f"{ENVIRONMENT_EVENT}.omitted": omitted,
    }
    return Event(name=ENVIRONMENT_EVENT, time_ns=time.time_ns(), attributes=attributes)


def _shown(value: Any) -> Any:
    if isinstance(value, str):
        return scrub_text(value)[:_MAX_VALUE_CHARS]
    text = json.dumps(strict_json(value), default=str)
    return json.loads(text) if len(text) <= _MAX_VALUE_CHARS else text[:_MAX_VALUE_CHARS]
