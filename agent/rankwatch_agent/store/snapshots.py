"""Puts a run's environment together from the records of its ranks."""

from collections import defaultdict

from rankwatch.environment.values import flattened
from rankwatch.schema.environment import FRAMEWORK, LAYOUT, Environment, Sections
from rankwatch.schema.records import FrameworkInfo, RankInfo, Source
from rankwatch_agent.store.run_folder import Run


def sections_in(record: Environment | FrameworkInfo) -> Sections:
    if isinstance(record, Environment):
        return record.sections
    return {FRAMEWORK + record.name: dict(flattened(record.config))} if record.config else {}


def rank_environments(run: Run) -> dict[int, Sections]:
    """Of the latest attempt that has any, by rank. Each rank also has the sections that its node shares."""
    own: dict[Source, Sections] = defaultdict(dict)
    layouts: dict[Source, dict[str, int]] = {}
    for source, record in run.records(Environment, FrameworkInfo, RankInfo):
        if isinstance(record, RankInfo):
            sizes = {f"{name}_parallel_size": axis.size for name, axis in record.mesh.items()}
            layouts[source] = {"world_size": record.world_size or 1, **sizes}
        elif isinstance(record, Environment | FrameworkInfo):
            for name, values in sections_in(record).items():
                own[source].setdefault(name, {}).update(values)
    attempt = max((source.attempt for source in own), default=0)
    sources = sorted((source for source in own if source.attempt == attempt), key=lambda each: each.rank or 0)
    shared: dict[str, Sections] = {}
    for source in sources:
        shared[source.node] = own[source] | shared.get(source.node, {})
    return {
        source.rank or 0: {**shared[source.node], **own[source], LAYOUT: layouts.get(source, {})}
        for source in sources
    }


def run_environment(run: Run) -> Sections:
    """That of the lowest rank; empty if the run recorded none."""
    return next(iter(rank_environments(run).values()), {})
