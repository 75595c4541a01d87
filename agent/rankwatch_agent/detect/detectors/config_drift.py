"""Ranks of one job that differ in versions, drivers or settings that matter."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from rankwatch.schema import environment as sections
from rankwatch.schema.environment import Environment
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import FrameworkInfo, Source
from rankwatch_agent.detect.config import vocabulary as words
from rankwatch_agent.detect.config.settings import Key, is_noise, key_of, mentions, place_of, topic_of
from rankwatch_agent.detect.config.values import shown
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.vote import outvoted
from rankwatch_agent.store.snapshots import sections_in

# Ranks report within moments of each other; a verdict before the last one could blame the majority.
_QUIET_S = 10.0
_SETTINGS_SPELLED_OUT = 3
_MAX_EVIDENCE = 50
_VALUE_CHARS = 80
_NOT_WORTH_A_WARNING = (words.SEED, words.PACKAGE, words.SYSTEM)
# A stage has its own layers, and a node its own CPU and number of devices.
_OWN_SECTIONS = (sections.MODEL, sections.SCRIPT_VARIABLES)
_OWN_KEYS = {Key(sections.SYSTEM, name) for name in ("cpu", "gpus", "npus")}
# Elsewhere a name's absence may only mean that it could not be read.
_ABSENCE_COUNTS = (sections.VARIABLES, sections.ARGUMENTS, sections.PACKAGES)


class _Drift(NamedTuple):
    topic: str
    name: str
    # Each value as it is shown, with the ranks that have it; the most common first.
    values: list[tuple[str, list[int]]]


class ConfigDrift(Detector):
    wants = (Environment, FrameworkInfo)
    spans_trainings = True
    compares_ranks = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # Section -> rank -> the settings in it that must agree, packed. Ranks that agree share one copy.
        self._packed: dict[str, dict[int, bytes]] = defaultdict(dict)
        self._copies: dict[bytes, bytes] = {}
        self._reported: set[Key] = set()
        self._changed = False
        self._due_s: float | None = None

    def observe(self, source: Source, record: Any) -> Iterable[Finding]:
        if source.rank is None:
            return ()
        found = sections_in(record)
        if isinstance(record, FrameworkInfo):
            found = {**found, sections.LIBRARIES: {record.name: record.version}}
        for section, values in found.items():
            earlier = self._packed[section].get(source.rank)
            kept = msgspec.msgpack.decode(earlier) if earlier else {}
            kept |= {name: value for name, value in values.items() if _must_agree(section, name)}
            packed = msgspec.msgpack.encode(kept)
            self._packed[section][source.rank] = self._copies.setdefault(packed, packed)
        self._changed = True
        return ()

    def tick(self, now_s: float) -> Iterable[Finding]:
        if self._changed:
            self._changed, self._due_s = False, now_s + _QUIET_S
        if self._due_s is None or now_s < self._due_s:
            return ()
        self._due_s = None
        return self.finish()

    def finish(self) -> Iterable[Finding]:
        """One finding for each set of ranks that stands apart."""
        by_suspects: dict[tuple[int, ...], list[_Drift]] = defaultdict(list)
        for drift in sorted(self._new_drifts(), key=lambda each: (words.TOPICS.index(each.topic), each.name)):
            suspects, _ = outvoted([ranks for _, ranks in drift.values])
            by_suspects[tuple(sorted(suspects))].append(drift)
        return [self._finding(list(suspects), drifts) for suspects, drifts in by_suspects.items()]

    def _new_drifts(self) -> Iterator[_Drift]:
        staged = any("pipeline" in info.mesh for info in self.job.ranks.values())
        for section, by_rank in self._packed.items():
            # Each stage has its own parameter groups.
            if staged and section == sections.OPTIMIZER:
                continue
            for key, values in _values_by_setting(section, by_rank).items():
                if len(values) > 1 and key not in self._reported and not _each_has_its_own(key, values):
                    self._reported.add(key)
                    yield _Drift(topic_of(key, place_of(section)), key.name, sorted(values, key=_by_size))

    def _finding(self, suspects: list[int], drifts: list[_Drift]) -> Finding:
        def spelled(drift: _Drift) -> str:
            parts = (f"{text} on {self.job.describe(ranks)}" for text, ranks in drift.values[:3][::-1])
            return f"{drift.name} is {' but '.join(parts)}"

        more = len(drifts) - _SETTINGS_SPELLED_OUT
        return Finding(
            kind="config_drift",
            severity="warning",
            ranks=suspects,
            message=f"{'; '.join(map(spelled, drifts[:_SETTINGS_SPELLED_OUT]))}"
            f"{f'; {more} more settings differ' if more > 0 else ''}. "
            "Ranks that differ can compute different results or hang: give all the same setup.",
            evidence={
                "settings": {
                    drift.name: [
                        {"value": text, "ranks": ranks[:_MAX_EVIDENCE], "count": len(ranks)}
                        for text, ranks in drift.values[:_MAX_EVIDENCE]
                    ]
                    for drift in drifts[:_MAX_EVIDENCE]
                }
            },
        )


def _by_size(value: tuple[str, list[int]]) -> tuple[int, int]:
    return -len(value[1]), value[1][0]


def _values_by_setting(section: str, by_rank: dict[int, bytes]) -> dict[Key, list[tuple[str, list[int]]]]:
    variants: dict[bytes, list[int]] = defaultdict(list)
    for rank, packed in by_rank.items():
        variants[packed].append(rank)
    found: dict[Key, dict[Hashable, tuple[str, list[int]]]] = defaultdict(dict)
    for packed, ranks in variants.items():
        for key, (*_, mention) in mentions({section: msgspec.msgpack.decode(packed)}).items():
            found[key].setdefault(mention.meaning, (shown(mention.value)[:_VALUE_CHARS], []))[1].extend(ranks)
    for key, values in found.items() if section in _ABSENCE_COUNTS else ():
        if unset := set(by_rank).difference(*(ranks for _, ranks in values.values())):
            values.setdefault(words.DEFAULTS.get(key.name), (shown(None), []))[1].extend(unset)
    return {key: [(text, sorted(ranks)) for text, ranks in values.values()] for key, values in found.items()}


def _each_has_its_own(key: Key, values: list[tuple[str, list[int]]]) -> bool:
    """A variable that a launcher sets for each rank or node, under a name that we do not know."""
    return (
        key.space == sections.VARIABLES and len(values) > 2 and len({len(ranks) for _, ranks in values}) == 1
    )


@functools.lru_cache(maxsize=65536)
def _must_agree(section: str, written: str) -> bool:
    key, place = key_of(section, written), place_of(section)
    topic = topic_of(key, place)
    if section in _OWN_SECTIONS or key in _OWN_KEYS or topic in _NOT_WORTH_A_WARNING or is_noise(key):
        return False
    # Of a user's own settings, only the well-known ones are sure not to be meant per rank.
    if section in (sections.ARGUMENTS, sections.SCRIPT) or section.startswith(sections.FILE):
        return key.name in words.TOPIC_OF and topic != words.DATA
    return section in (sections.PACKAGES, sections.CODE) or not words.is_per_rank(key.name)
