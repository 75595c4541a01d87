"""Joins the settings that differ with where the numbers part, the likeliest cause first."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from rankwatch.environment.config_files import UNREAD
from rankwatch.safety.scrub import scrub_text
from rankwatch.schema import environment as sections
from rankwatch.schema.environment import Sections
from rankwatch.schema.findings import Finding
from rankwatch_agent.analysis.diff.divergence import (
    ARITHMETIC,
    DATA,
    INITIAL_WEIGHTS,
    RANDOM_STATE,
    Divergence,
    Overlap,
    find_divergence,
    overlap,
)
from rankwatch_agent.analysis.diff.history import History, first_step, rates_differ, read_histories
from rankwatch_agent.analysis.snapshot import rank_environments
from rankwatch_agent.analysis.snapshot.files import is_snapshot, read_snapshot, read_written
from rankwatch_agent.analysis.snapshot.shell import SHELL_SUFFIXES
from rankwatch_agent.detect.config import vocabulary as words
from rankwatch_agent.detect.config.settings import Comparison, Difference, comparable_places, compare_settings
from rankwatch_agent.errors import CommandError
from rankwatch_agent.store.run_folder import Run, open_run

FLIPPED_BIT = "flipped_bit"
MEASURED = "measured"

_ANYTHING = (words.OTHER, words.CODE)
# What went first -> the topics of the settings that can bring that about, the likeliest first.
_EXPLAINED_BY = {
    INITIAL_WEIGHTS: (words.SEED, words.MODEL, words.PRECISION, words.PARALLELISM, *_ANYTHING, words.LIBRARY),
    RANDOM_STATE: (words.SEED, words.MODEL, words.DATA, *_ANYTHING),
    DATA: (words.DATA, words.SEED, words.PARALLELISM, *_ANYTHING),
    ARITHMETIC: tuple(
        topic for topic in words.TOPICS[: words.TOPICS.index(words.PACKAGE)] if topic != words.SEED
    ),
}
_WORDING = {
    INITIAL_WEIGHTS: "other initial weights",
    RANDOM_STATE: "another random state",
    DATA: "other input data, or another order of it",
    ARITHMETIC: "arithmetic, such as a kernel that is not deterministic or faulty hardware",
}
_CORRUPTION = ("weight_corruption", "replica_divergence", "recompute_mismatch", "optimizer_state", "canary")
_ALSO_UNREAD = "the files also differ in text that was not understood"
# What a schedule changes from step to step.
_SCHEDULED = ("lr", "momentum", "betas")


@dataclass
class Side:
    name: str
    # By rank. A snapshot has only rank 0.
    environments: dict[int, Sections]
    run: Run | None = None
    # Of a config file or script: the lines that gave no setting, and its language.
    unread: list[str] = field(default_factory=list)
    language: str = ""


@dataclass
class Explanation:
    a: str
    b: str
    # The likeliest cause first. For two runs that part, one of them is the divergence itself.
    differences: list[Difference]
    noise: list[Difference]
    parting: Divergence | None = None  # Named as its key in the JSON output.
    compared: Overlap | None = None
    notes: list[str] = field(default_factory=list)
    # False where a file has text that gave no setting, and the other side has none to hold it against.
    all_read: bool = True

    def to_json(self, with_noise: bool) -> dict[str, Any]:
        whole = asdict(self if with_noise else replace(self, noise=[]))
        return {**whole, "compared": self.compared and self.compared._asdict()}


def open_side(path: Path) -> Side:
    if path.is_dir():
        run = open_run(path)
        return Side(str(run.path), rank_environments(run), run)
    if not path.exists():
        raise CommandError(f"{path}: no such run or file")
    if is_snapshot(path):
        return Side(str(path), {0: read_snapshot(path)})
    written, unread = read_written([path])
    suffix = path.suffix.lower().replace(".yml", ".yaml")
    language = ".sh" if suffix in SHELL_SUFFIXES else suffix
    return Side(str(path), {0: written}, unread=unread, language=language)


def explain(a: Side, b: Side) -> Explanation:
    histories_a, histories_b = (
        read_histories(side.run) if a.run and b.run and side.run else {} for side in (a, b)
    )
    pairs = {
        number: (histories_a[number], histories_b[number])
        for number in sorted(histories_a.keys() & histories_b.keys())
    }
    notes = _not_compared(a, b)
    if pairs and _is_later_in_one_schedule(*pairs[min(pairs)]):
        a, b = _without_schedule(a), _without_schedule(b)
        notes.append(
            "the runs began at different steps, so their optimizers' current rates were not compared"
        )
    settings, noise = _compare_ranks(a, b)
    settings.sort(key=_prior)
    result = Explanation(a.name, b.name, settings, noise, notes=notes)
    _add_unread(result, a, b)
    if not (a.run and b.run):
        return result
    counts = [overlap(*pair) for pair in pairs.values()]
    result.compared = Overlap(*map(sum, zip(Overlap(0, 0, 0), *counts, strict=True)))
    if not result.compared.steps:
        notes.append("the runs have no step in common, so their numbers were not compared")
    if max(len(histories_a), len(histories_b)) > 1:
        notes.append(
            f"trainings: {len(histories_a)} in A and {len(histories_b)} in B; "
            "each was compared with the one of the same number"
        )
    for training, pair in pairs.items():
        if parting := find_divergence(*pair):
            result.parting = parting = replace(parting, training=training)
            result.differences = _ranked(settings, parting, _corruption(parting, a.run, b.run))
            notes += _seed_hint(parting, a, b)
            break
    return result


def _is_later_in_one_schedule(a: History, b: History) -> bool:
    return first_step(a) != first_step(b) and not rates_differ(a, b)


def _without_schedule(side: Side) -> Side:
    def fixed(environment: Sections) -> Sections:
        optimizer = environment.get(sections.OPTIMIZER, {})
        return environment | {
            sections.OPTIMIZER: {name: value for name, value in optimizer.items() if name not in _SCHEDULED}
        }

    return replace(side, environments={rank: fixed(each) for rank, each in side.environments.items()})


def _add_unread(result: Explanation, a: Side, b: Side) -> None:
    """Text that differs and gave no setting is the difference where there is no other, and else a note."""
    understood = [each for each in result.differences if each.name != UNREAD]
    if 0 < len(understood) < len(result.differences):
        # Of runs and snapshots, which hold a digest of such text.
        result.differences[:] = understood
        result.notes.append(_ALSO_UNREAD)
    if a.unread == b.unread:
        return
    if a.language != b.language:
        result.all_read = False
        result.notes += [
            f"{len(side.unread)} of {label}'s lines gave no setting and were not compared"
            for label, side in (("A", a), ("B", b))
            if side.unread
        ]
        return
    lines = zip_longest(*(map(scrub_text, side.unread) for side in (a, b)))
    if not (differing := next((pair for pair in lines if pair[0] != pair[1]), None)):
        return
    if result.differences:
        result.notes.append(_ALSO_UNREAD)
    else:
        result.differences.append(Difference(UNREAD, words.CODE, differing[0], differing[1], [sections.CODE]))


def _compare_ranks(a: Side, b: Side) -> Comparison:
    """Each rank against the same rank of the other run."""
    ranks = sorted(a.environments.keys() & b.environments.keys())
    pairs = {rank: (a.environments[rank], b.environments[rank]) for rank in ranks}
    if not pairs:
        pairs = {0: (next(iter(a.environments.values()), {}), next(iter(b.environments.values()), {}))}
    # Thousands of ranks differ from their counterparts in the same few ways.
    alike: dict[bytes, list[int]] = defaultdict(list)
    for rank, (ours, theirs) in pairs.items():
        unequal = [
            (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)
        ]
        alike[msgspec.msgpack.encode(unequal)].append(rank)
    merged: tuple[dict[tuple[str, str], Difference], ...] = ({}, {})
    for group in alike.values():
        for seen, found in zip(merged, compare_settings(*pairs[group[0]]), strict=True):
            for each in found:
                seen.setdefault((each.topic, each.name), each).ranks.extend(group)
    return Comparison(
        *(
            [
                replace(each, ranks=sorted(each.ranks) if len(each.ranks) < len(pairs) else [])
                for each in seen.values()
            ]
            for seen in merged
        )
    )


def _prior(difference: Difference) -> tuple[int, bool, bool, str]:
    # A flag may only follow from a variable, and a setting that one side lacks from one that changed.
    follows = difference.where[0] in (sections.FLAGS, sections.MODEL) and len(difference.where) == 1
    return (
        words.TOPICS.index(difference.topic),
        None in (difference.a, difference.b),
        follows,
        difference.name,
    )


def _ranked(
    settings: list[Difference], divergence: Divergence, corruption: tuple[str, Finding] | None
) -> list[Difference]:
    name, detail = divergence.first, _WORDING[divergence.first]
    topics = _EXPLAINED_BY[divergence.first]
    # No setting changes one bit of one weight and nothing else.
    if len(divergence.bits) == 1:
        name, topics = FLIPPED_BIT, ()
        detail = f"one flipped bit, in {divergence.tensor}"
    elif corruption:
        side, finding = corruption
        name, topics = finding.kind, ()
        detail = f"the {finding.kind} finding in {side}: {finding.message}"

    def fit(each: Difference) -> int:
        topic = words.DATA if divergence.first == DATA and "batch_size" in each.name else each.topic
        return topics.index(topic) if topic in topics else len(topics)

    causes = sorted((each for each in settings if fit(each) < len(topics)), key=fit)
    measured = Difference(name, MEASURED, None, None, [], divergence.ranks, detail)
    return [*causes, measured, *(each for each in settings if fit(each) == len(topics))]


def _corruption(divergence: Divergence, a: Run, b: Run) -> tuple[str, Finding] | None:
    """A finding that dates from when the runs parted."""
    if divergence.first != ARITHMETIC:
        return None
    found = (
        (side, finding)
        for side, run in (("A", a), ("B", b))
        for finding in run.findings()
        if finding.kind in _CORRUPTION and finding.severity == "critical" and finding.step is not None
        if (finding.training or 0) == divergence.training
        if finding.step >= (divergence.last_equal_step or 0)
        if (finding.evidence.get("last_agreed_step", finding.step) or 0) <= divergence.step
        if not finding.evidence.get("from_start")
    )
    return next(found, None)


def _seed_hint(divergence: Divergence, a: Side, b: Side) -> list[str]:
    seeds = [
        each.get(sections.FLAGS, {}).get("seed") for side in (a, b) for each in side.environments.values()
    ]
    if divergence.first != ARITHMETIC and sections.UNSEEDED in seeds:
        return ["torch's generator was not seeded; call torch.manual_seed to make runs repeat"]
    return []


def _not_compared(a: Side, b: Side) -> list[str]:
    ours, theirs = (comparable_places(next(iter(side.environments.values()), {})) for side in (a, b))
    return [
        f"not compared, since only {label} has them: {', '.join(sorted(alone))}"
        for label, alone in (("A", ours - theirs), ("B", theirs - ours))
        if alone
    ]
