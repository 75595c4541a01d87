"""Joins the settings that differ with where the numbers part, the likeliest cause first."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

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
from rankwatch_agent.analysis.diff.history import read_history
from rankwatch_agent.analysis.snapshot import rank_environments
from rankwatch_agent.analysis.snapshot.files import is_snapshot, read_snapshot, written_sections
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


@dataclass
class Side:
    name: str
    # By rank. A snapshot has only rank 0.
    environments: dict[int, Sections]
    run: Run | None = None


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

    def to_json(self, with_noise: bool) -> dict[str, Any]:
        whole = asdict(self if with_noise else replace(self, noise=[]))
        return {**whole, "compared": self.compared and self.compared._asdict()}


def open_side(path: Path) -> Side:
    if path.is_dir():
        run = open_run(path)
        return Side(str(run.path), rank_environments(run), run)
    if not path.exists():
        raise CommandError(f"{path}: no such run or file")
    return Side(str(path), {0: read_snapshot(path) if is_snapshot(path) else written_sections([path])})


def explain(a: Side, b: Side) -> Explanation:
    settings, noise = _compare_ranks(a, b)
    settings.sort(key=_prior)
    result = Explanation(a.name, b.name, settings, noise, notes=_not_compared(a, b))
    if not (a.run and b.run):
        return result
    history_a, history_b = read_history(a.run), read_history(b.run)
    result.parting, result.compared = find_divergence(history_a, history_b), overlap(history_a, history_b)
    if not result.compared.steps:
        result.notes.append("the runs have no step in common, so their numbers were not compared")
    if result.parting:
        result.differences = _ranked(settings, result.parting, _corruption(result.parting, a.run, b.run))
        result.notes += _seed_hint(result.parting, a, b)
    return result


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
