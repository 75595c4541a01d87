"""Compares two environments setting by setting, wherever and however each one is written."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankwatch.environment.config_files import UNREAD
from rankwatch.safety.scrub import HIDDEN
from rankwatch.schema import environment as sections
from rankwatch.schema.environment import Sections
from rankwatch_agent.detect.config import vocabulary as words
from rankwatch_agent.detect.config.values import meaning, shown

_FILE, _FRAMEWORK = sections.FILE.strip(), sections.FRAMEWORK.strip()
# Where a hyperparameter can stand. Earlier places overrule later ones.
_LIVE = (sections.OPTIMIZER, _FRAMEWORK, sections.FLAGS, sections.LAYOUT, sections.MODEL)
_WRITTEN = (sections.ARGUMENTS, sections.SCRIPT_VARIABLES, _FILE, sections.SCRIPT)
# Their names are not hyperparameters, and their values are compared as they are written.
_FACTS = (sections.PACKAGES, sections.SYSTEM, sections.LIBRARIES, sections.CODE)
_HARDWARE = ("gpu", "gpus", "npus", "driver", "cann", "architecture", "cpu")
_PLACE_TOPICS = {
    sections.OPTIMIZER: words.HYPERPARAMETER,
    sections.FLAGS: words.NUMERICS,
    sections.MODEL: words.MODEL,
    sections.LAYOUT: words.PARALLELISM,
}


class Mention(NamedTuple):
    """One setting in one section."""

    section: str
    written: str
    value: Any
    meaning: Hashable

    @property
    def place(self) -> str:
        return place_of(self.section)


class Key(NamedTuple):
    # "" for hyperparameters, which are one setting in whichever section they stand.
    space: str
    name: str


@dataclass
class Difference:
    name: str
    topic: str
    a: Any
    b: Any
    # The sections that show it.
    where: list[str]
    # Only where some ranks do not show it.
    ranks: list[int] = field(default_factory=list)
    # For what was measured and not set: what was seen, in place of two values.
    detail: str = ""


class Comparison(NamedTuple):
    differences: list[Difference]
    noise: list[Difference]


def place_of(section: str) -> str:
    return section.partition(" ")[0] if section.startswith((sections.FILE, sections.FRAMEWORK)) else section


def mentions(environment: Sections) -> dict[Key, list[Mention]]:
    found: dict[Key, list[Mention]] = defaultdict(list)
    for section, values in environment.items():
        for written, value in values.items():
            if value != HIDDEN:
                key = key_of(section, written)
                found[key].append(Mention(section, written, value, _meaning(key, written, value)))
    return found


def key_of(section: str, written: str) -> Key:
    if section == sections.VARIABLES:
        return Key(section, words.TWINS.get(written, written))
    if section in _FACTS:
        return Key(section, written)
    name = words.setting_name(written)
    # Two frameworks may each have a `version` or a `stage`.
    if section.startswith(sections.FRAMEWORK) and name not in words.TOPIC_OF:
        name = f"{section.removeprefix(sections.FRAMEWORK)}.{name}"
    return Key("", name)


def _meaning(key: Key, written: str, value: Any) -> Hashable:
    if key.space in _FACTS:
        return None if value is None else shown(value)
    meant = meaning(value, times_count=words.names_an_input(key.name))
    # HCCL counts megabytes where NCCL counts bytes.
    if written == "HCCL_BUFFSIZE" and isinstance(meant, int):
        return meant << 20
    return words.DEFAULTS.get(key.name) if meant is None else meant


def topic_of(key: Key, place: str) -> str:
    if key.space == sections.VARIABLES:
        return words.variable_topic(key.name)
    if key.space == sections.PACKAGES:
        return words.package_topic(key.name)
    if key.space == sections.SYSTEM and key.name != "python":
        return words.HARDWARE if key.name in _HARDWARE else words.SYSTEM
    if key.space:
        return words.CODE if key.space == sections.CODE else words.LIBRARY
    return words.setting_topic(key.name, _PLACE_TOPICS.get(place, words.OTHER))


def is_noise(key: Key) -> bool:
    if key.space in _FACTS:
        return key in ((sections.CODE, "branch"), (sections.CODE, "remote"))
    return words.is_noise(key.name)


def compare_settings(a: Sections, b: Sections) -> Comparison:
    in_a, in_b = mentions(a), mentions(b)
    places_a, places_b = comparable_places(a), comparable_places(b)
    result = Comparison([], [])
    for key in {**in_a, **in_b}:
        ours = in_a.get(key) or _unset(key, in_b[key], places_a)
        theirs = in_b.get(key) or _unset(key, in_a[key], places_b)
        differing = [pair for pair in _pairs(ours, theirs) if pair[0].meaning != pair[1].meaning]
        if not differing:
            continue
        first, second = differing[0]
        where = list(dict.fromkeys(each.section for pair in differing for each in pair))
        name = key.name
        if key.space == sections.VARIABLES:
            name = " / ".join(dict.fromkeys([first.written, second.written]))
        difference = Difference(name, topic_of(key, first.place), first.value, second.value, where)
        (result.noise if is_noise(key) else result.differences).append(difference)
    return result


def comparable_places(environment: Sections) -> set[str]:
    """Where a setting's absence means that it is not set, and not merely that nobody looked."""
    places = {place_of(section) for section in environment}
    return places | {sections.ARGUMENTS, _FILE} if places & set(_WRITTEN) else places


def _unset(key: Key, others: list[Mention], places: set[str]) -> list[Mention]:
    # A snapshot that was given no script has no digest of it.
    if key in ((sections.CODE, "script"), (sections.CODE, UNREAD)):
        return []
    default = words.DEFAULTS.get(key.name)
    unset = [
        Mention(other.section, other.written, None, default) for other in others if other.place in places
    ]
    # A switch that is off is as good as absent.
    return [
        each._replace(meaning=0) if default is None and others[0].value is False else each for each in unset
    ]


def _pairs(ours: list[Mention], theirs: list[Mention]) -> Iterator[tuple[Mention, Mention]]:
    """The mentions of one setting that must agree, the most telling pair first."""
    if not ours or not theirs:
        return
    a, b = _by_place(ours), _by_place(theirs)
    written_a, written_b = ([side[place] for place in _WRITTEN if place in side] for side in (a, b))
    alike = [(a[place], b[place]) for place in a if place in b]
    yield from (pair for pair in alike if pair[0].place not in _WRITTEN)
    first_a, first_b = next(iter(a.values())), next(iter(b.values()))
    if written_a and written_b:
        yield written_a[0], written_b[0]
    # Only one side writes it down: that is no difference if the other has it in effect all the same.
    elif written_a and not _in_effect(written_a[0], b):
        yield written_a[0], first_b
    elif written_b and not _in_effect(written_b[0], a):
        yield first_a, written_b[0]
    elif not (written_a or written_b or alike):
        yield first_a, first_b
    # A value can differ though a later one overrules it, and whether it does is only our guess.
    spelled = {(where, each.written): each for each in theirs for where in (each.place, each.section)}
    for each in ours:
        if other := spelled.get((each.section, each.written)) or spelled.get((each.place, each.written)):
            yield each, other
    yield from alike


def _in_effect(written: Mention, live: dict[str, Mention]) -> bool:
    """An optimizer lists the value of each of its groups."""
    return any(
        written.meaning == each.meaning
        or (isinstance(each.meaning, tuple) and written.meaning in each.meaning)
        for each in live.values()
    )


def _by_place(found: list[Mention]) -> dict[str, Mention]:
    """In the order of their authority. The last mention in a place overrules those before it."""
    order = (*_LIVE, *_WRITTEN)
    ranked = sorted(found, key=lambda each: order.index(each.place) if each.place in order else 0)
    return {each.place: each for each in ranked}
