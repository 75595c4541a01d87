"""A plan as settings for Megatron, torch pipelining and MindFormers."""

import bisect
from typing import Any

from rankwatch_agent.balance.costs import BOTH, COMMUNICATION, FULL, NONE, SELECTIVE
from rankwatch_agent.balance.plan import Plan

# Each of MindFormers' lists -> the kinds that it counts.
_COUNTED_IN = {
    "recompute": (FULL,),
    "select_recompute": (FULL, BOTH, SELECTIVE),
    "select_comm_recompute": (FULL, BOTH, COMMUNICATION),
}


def offsets(plan: Plan) -> list[list[int]]:
    share = len(plan.kinds) // len(plan.sizes)
    return plan.by_chunk([size - share for size in plan.sizes])


def recompute_lists(plan: Plan) -> dict[str, list[list[int]]]:
    return {name: plan.by_chunk(plan.count(*kinds)) for name, kinds in _COUNTED_IN.items()}


def mindformers_settings(plan: Plan) -> dict[str, Any]:
    schedule = plan.problem.schedule

    def per_stage(by_chunk: list[list[int]]) -> Any:
        return by_chunk if schedule.chunks > 1 else by_chunk[0]

    return {
        "model": {"model_config": {"offset": per_stage(offsets(plan)), "pp_interleave_num": schedule.chunks}},
        "parallel": {
            "pipeline_config": {"pipeline_interleave": schedule.chunks > 1, "pipeline_scheduler": "1f1b"}
        },
        "parallel_config": {"pipeline_stage": schedule.stages, "micro_batch_num": schedule.micro_batches},
        "recompute_config": {
            name: per_stage(counts) if any(map(any, counts)) else False
            for name, counts in recompute_lists(plan).items()
        },
    }


def megatron_arguments(plan: Plan) -> list[str]:
    layout = "E" + "|".join(f"t*{size}" for size in plan.sizes) + ",L"
    arguments = ["--pipeline-model-parallel-size", str(plan.problem.schedule.stages)]
    arguments += ["--pipeline-model-parallel-layout", layout]
    kind, count = _megatron_recomputation(plan)
    if kind == SELECTIVE:
        arguments += ["--recompute-granularity", "selective"]
    elif kind == FULL:
        arguments += ["--recompute-granularity", "full", "--recompute-method", "block"]
        arguments += ["--recompute-num-layers", str(count)]
    return arguments


def as_megatron_runs_it(plan: Plan) -> Plan | None:
    """Megatron has one recomputation setting for all stages. None where the costs lack that kind."""
    return _uniform(plan, *_megatron_recomputation(plan))


def _uniform(plan: Plan, kind: str, count: int) -> Plan | None:
    kinds = [kind if index - span.start < count else NONE for span in plan.spans for index in span]
    known = all(
        each in layer.activation_mb for each, layer in zip(kinds, plan.problem.costs.body, strict=True)
    )
    return Plan(plan.problem, plan.sizes, kinds) if known else None


def _megatron_recomputation(plan: Plan) -> tuple[str, int]:
    """The cheapest kind that fits, and how many of each slot's first layers get it."""
    recomputed = [
        index - span.start + 1 for span in plan.spans for index in span if plan.kinds[index] != NONE
    ]
    if not recomputed:
        return NONE, 0

    def fits(kind: str, count: int) -> bool:
        uniform = _uniform(plan, kind, count)
        return uniform is not None and uniform.fits

    if fits(SELECTIVE, max(plan.sizes)):
        return SELECTIVE, max(plan.sizes)
    # Where nothing is known to fit, every layer that the plan recomputes is recomputed in full.
    return FULL, 1 + bisect.bisect_left(range(1, max(recomputed)), True, key=lambda count: fits(FULL, count))


def lists_are_exact(plan: Plan) -> bool:
    """Counts stand for a stage's first layers. Among unlike layers, a plan may recompute later ones."""
    covered = (
        [plan.kinds[index] in kinds for index in span]
        for kinds in _COUNTED_IN.values()
        for span in plan.spans
    )
    return all(flags == sorted(flags, reverse=True) for flags in covered)


def torch_settings(plan: Plan) -> dict[str, Any]:
    schedule, name = plan.problem.schedule, plan.problem.costs.layer_name
    return {
        "schedule": "Interleaved1F1B" if schedule.chunks > 1 else "1F1B",
        "n_microbatches": schedule.micro_batches,
        "split_spec": {name(span.start): "BEGINNING" for span in plan.spans[1:]},
        "stages": [list(map(name, span)) for span in plan.spans],
        "checkpoint": {name(index): kind for index, kind in enumerate(plan.kinds) if kind != NONE},
    }
