"""What a stored run measured: its layers' costs, and its pipeline's stage times and bubble."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean, median

import msgspec

from rankwatch.schema.layers import ChunkCosts, LayerCost, LayerProfile
from rankwatch.schema.records import FrameworkInfo, RankInfo, Source
from rankwatch.schema.steps import BACKWARD, DATA, FORWARD, OPTIMIZER, StepRecord
from rankwatch_agent.balance.costs import FULL, MB, NONE, Costs, Layer
from rankwatch_agent.store.run_folder import Run

_STEPS_KEPT = 200
# Layers of the same sizes whose times differ by at most this share count as one kind: the rest is noise.
_SAME_TIME = 0.25
_ENOUGH_STEPS = 3
_MS = 1000


@dataclass(frozen=True)
class MeasuredPipeline:
    """Medians over the latest steps, in milliseconds."""

    # Forward and backward of all micro-batches on each stage, without waiting.
    stage_times: list[float]
    # Without the update and the wait for input.
    step_time: float
    bubble: float
    micro_batches: int | None
    steps: int


def _stages(run: Run) -> dict[Source, tuple[int, int]]:
    """Each rank of the latest attempt, with its stage and the number of stages."""
    infos = {source: record for source, record in run.records(RankInfo) if isinstance(record, RankInfo)}
    attempt = max((source.attempt for source in infos), default=0)
    axes = {source: info.mesh.get("pipeline") for source, info in infos.items() if source.attempt == attempt}
    return {source: (axis.rank, axis.size) if axis else (0, 1) for source, axis in axes.items()}


def measured_pipeline(run: Run) -> MeasuredPipeline | None:
    """None unless every stage of a pipeline has reported steps after its first."""
    stage_of = _stages(run)
    count = max((size for _, size in stage_of.values()), default=1)
    if count == 1:
        return None
    steps: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_STEPS_KEPT))
    started, micro_batches = set(), None
    for source, record in run.records(StepRecord, FrameworkInfo):
        if isinstance(record, FrameworkInfo):
            micro_batches = record.config.get("micro_batches", micro_batches)
        elif isinstance(record, StepRecord) and source in started:
            busy = record.seconds.get(FORWARD, 0) + record.seconds.get(BACKWARD, 0)
            outside = record.seconds.get(OPTIMIZER, 0) + record.seconds.get(DATA, 0) * (
                not stage_of[source][0]
            )
            steps[stage_of[source][0]].append((busy, (record.end_ns - record.start_ns) / 1e9 - outside))
        elif source in stage_of:
            started.add(source)
    if len(steps) < count:
        return None
    stage_times = [median(busy for busy, _ in steps[stage]) * _MS for stage in range(count)]
    # The first stage begins the schedule and ends it.
    step_time = max(median(span for _, span in steps[0]) * _MS, *stage_times)
    bubble = 1 - fmean(stage_times) / step_time if step_time else 0.0
    return MeasuredPipeline(stage_times, step_time, bubble, micro_batches, len(steps[0]))


def profiled_costs(run: Run) -> Costs | None:
    """None unless every stage has a layer profile. A stage's first rank speaks for it."""
    stage_of = _stages(run)
    stages = max((size for _, size in stage_of.values()), default=1)
    by_source: dict[Source, list[LayerProfile]] = defaultdict(list)
    for source, record in run.records(LayerProfile):
        if isinstance(record, LayerProfile) and source in stage_of:
            by_source[source].append(record)
    ranked = sorted(by_source, key=lambda source: source.rank or 0, reverse=True)
    profiles = {stage_of[source][0]: _undisturbed(by_source[source]) for source in ranked}
    if len(profiles) < stages:
        return None
    placed = [
        ((index, stage), _median_chunk(samples))
        for stage, steps in profiles.items()
        for index, samples in enumerate(zip(*(step.chunks for step in steps), strict=False))
    ]
    chunks = _in_model_order([chunk for _, chunk in sorted(placed, key=lambda each: each[0])])
    body = [cost for chunk in chunks for cost in chunk.body]
    notes = [f"costs are medians over {len(profiles[0])} profiled steps"]
    if any(cost.recomputed for cost in body):
        notes.append(
            "the run recomputed or offloaded activations, which understates their memory; profile without"
        )
    if not any(cost.activation_bytes for cost in body):
        notes.append("activation memory was not measured: this version of torch does not show it")
    return Costs(
        head=_end(chunks[0].head),
        body=_pooled(body),
        tail=_end(chunks[-1].tail),
        time_unit="ms",
        notes=notes,
        stages=stages if stages > 1 else None,
        micro_batches=profiles[0][-1].micro_batches if stages > 1 else None,
    )


def _undisturbed(steps: list[LayerProfile]) -> list[LayerProfile]:
    unchecked = [step for step in steps if not step.checked]
    return unchecked if len(unchecked) >= _ENOUGH_STEPS else steps


def _median_chunk(samples: Sequence[ChunkCosts]) -> ChunkCosts:
    def middle(costs: Sequence[LayerCost]) -> LayerCost:
        forward, backward = (
            median(each.forward_s for each in costs),
            median(each.backward_s for each in costs),
        )
        return msgspec.structs.replace(costs[-1], forward_s=forward, backward_s=backward)

    heads, *body, tails = zip(*([each.head, *each.body, each.tail] for each in samples), strict=False)
    return ChunkCosts(middle(heads), list(map(middle, body)), middle(tails))


def _in_model_order(chunks: list[ChunkCosts]) -> list[ChunkCosts]:
    """Stages either keep the model's layer numbers, or each count from 0 and are renumbered here."""
    parts = [
        re.fullmatch(r"(?:vp\d+\.)?(.*?)(\d{1,9})", cost.name) for chunk in chunks for cost in chunk.body
    ]
    numbered = [found for found in parts if found]
    if len(chunks) == 1 or len(numbered) < len(parts):
        return chunks
    keeps_numbers = len({int(found[2]) for found in numbered}) == len(numbered)
    costs = (cost for chunk in chunks for cost in chunk.body)
    for index, (cost, found) in enumerate(zip(costs, numbered, strict=True)):
        cost.name = numbered[0][1] + (found[2] if keeps_numbers else str(index))
    return sorted(chunks, key=lambda chunk: int(chunk.body[0].name.removeprefix(numbered[0][1])))


def _end(cost: LayerCost) -> Layer:
    return Layer(
        cost.forward_s * _MS,
        cost.backward_s * _MS,
        cost.parameter_bytes / MB,
        {NONE: cost.activation_bytes / MB},
    )


def _pooled(body: list[LayerCost]) -> list[Layer]:
    groups: list[list[LayerCost]] = []
    for _, same_sizes in groupby(
        body, lambda cost: (cost.parameter_bytes, cost.activation_bytes, cost.input_bytes)
    ):
        groups.append([])
        for cost in same_sizes:
            if groups[-1] and not _takes_as_long(cost, groups[-1]):
                groups.append([])
            groups[-1].append(cost)
    return [replace(_typical(group), name=cost.name) for group in groups for cost in group]


def _takes_as_long(cost: LayerCost, group: list[LayerCost]) -> bool:
    """In each pass: a slow forward and a slow backward can have the same sum."""
    forward, backward = median(each.forward_s for each in group), median(each.backward_s for each in group)
    apart = abs(cost.forward_s - forward) + abs(cost.backward_s - backward)
    return apart <= _SAME_TIME * min(cost.forward_s + cost.backward_s, forward + backward)


def _typical(group: list[LayerCost]) -> Layer:
    forward, cost = fmean(each.forward_s for each in group) * _MS, group[0]
    activations = {NONE: cost.activation_bytes / MB}
    if cost.input_bytes < cost.activation_bytes:
        activations[FULL] = cost.input_bytes / MB
    backward = fmean(each.backward_s for each in group) * _MS
    return Layer(forward, backward, cost.parameter_bytes / MB, activations, {FULL: forward})
