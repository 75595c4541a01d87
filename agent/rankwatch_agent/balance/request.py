"""Turns what the user gave into a problem for the planner."""

import difflib
import math
import re
from dataclasses import replace
from pathlib import Path

from rankwatch_agent.balance.costs import MAX_LAYERS, MB, NONE, Costs, Layer
from rankwatch_agent.balance.description import described_costs
from rankwatch_agent.balance.documents import read_document
from rankwatch_agent.balance.dry_run import dry_run_costs
from rankwatch_agent.balance.plan import Problem
from rankwatch_agent.balance.schedule import MAX_TASKS, Schedule
from rankwatch_agent.balance.timeline import LayerNames, is_trace, with_traced_times
from rankwatch_agent.errors import CommandError

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])i?b?|(b))?")


def megabytes(written: str) -> float:
    """Units are powers of 1024, as the memory of accelerators is counted."""
    size = _SIZE.fullmatch(written.strip().lower())
    if not size or not float(size[1]):
        raise CommandError(f"--memory {written}: expected MB, or a size with a unit such as 80GB")
    return float(size[1]) * 1024 ** "bkmgt".index(size[2] or size[3] or "m") / MB


def file_costs(path: Path, names: LayerNames, micro_batches: int | None) -> Costs:
    if path.is_dir() or is_trace(path):
        if not names.body:
            raise CommandError(f"{path} is a trace; name its layers with --body, and --head and --tail")
        unknown = Costs(Layer(), [], Layer(), notes=["a trace gives no memory"])
        return with_traced_times(unknown, path, names, micro_batches or 1)
    if any(names):
        raise CommandError(f"--head, --body and --tail name the layers in a Chrome trace, and {path} is none")
    content = read_document(path)
    if "layers_description" in content:
        return described_costs(content, path)
    if "pipeline_config" in content:
        return dry_run_costs(content, path)
    hint = "; give a training YAML with --training-config" if "model" in content else ""
    for known in ("layers_description", "pipeline_config"):
        if slips := difflib.get_close_matches(known, content, n=1, cutoff=0.85):
            hint = f"; for {slips[0]}, did you mean {known}?"
    raise CommandError(f"{path} has neither layers_description nor pipeline_config, and is no trace{hint}")


def with_layer_count(costs: Costs, count: int) -> Costs:
    """The measured layers' mean time, for a model of another depth."""
    if not costs.body or len(costs.body) == count:
        return costs
    if count > MAX_LAYERS:
        raise CommandError(f"--layers {count} is more than the limit of {MAX_LAYERS}")
    forward = sum(layer.forward for layer in costs.body) / len(costs.body)
    backward = sum(layer.backward for layer in costs.body) / len(costs.body)
    largest = max(costs.body, key=lambda layer: layer.memory_mb(NONE, 1))
    return replace(costs, body=[replace(largest, forward=forward, backward=backward, name="")] * count)


def with_estimates(costs: Costs, estimate: Costs) -> Costs:
    """Fills in whichever of time and memory was not measured."""
    needs = {"time": not _has_time(costs), "memory": not _has_memory(costs)}
    if not any(needs.values()):
        return replace(costs, notes=[*costs.notes, "--training-config was not used: all costs were given"])

    def filled(layer: Layer, estimated: Layer) -> Layer:
        if needs["time"]:
            layer = replace(layer, forward=estimated.forward, backward=estimated.backward)
        if needs["memory"]:
            layer = replace(layer, parameter_mb=estimated.parameter_mb, activation_mb=estimated.activation_mb)
        return layer

    return replace(
        costs,
        head=filled(costs.head, estimate.head),
        body=[filled(layer, estimate.body[0]) for layer in costs.body],
        tail=filled(costs.tail, estimate.tail),
        time_unit=estimate.time_unit if needs["time"] else costs.time_unit,
        estimated=True,
        notes=[*costs.notes, *(f"{what} is estimated" for what, needed in needs.items() if needed)],
    )


def make_problem(
    costs: Costs, stages: int | None, micro_batches: int | None, chunks: int, limit_mb: float
) -> Problem:
    stages, micro_batches = stages or costs.stages, micro_batches or costs.micro_batches
    if not stages or not micro_batches:
        raise CommandError(f"give {'--micro-batches' if stages else '--stages'}: the input does not say")
    layers, slots = len(costs.body), stages * chunks
    if layers < slots:
        split = f"{stages} stages" + (f" of {chunks} chunks" if chunks > 1 else "")
        raise CommandError(f"{layers} body layers are too few for {split}; --layers sets their number")
    if layers > MAX_LAYERS:
        raise CommandError(f"{layers} body layers are more than the limit of {MAX_LAYERS}")
    if 2 * slots * micro_batches > MAX_TASKS:
        raise CommandError(
            f"stages x interleave x micro-batches is more than the limit of {MAX_TASKS // 2:,}"
        )
    if chunks > 1 and stages == 1:
        raise CommandError("--interleave needs two stages or more")
    if not _has_time(costs):
        raise CommandError(
            "the body layers have no time; give it (time_config, profiling_config) or --training-config"
        )
    if math.isfinite(limit_mb) and not _has_memory(costs):
        raise CommandError(
            "--memory needs the layers' memory, and the input has none; --training-config estimates it"
        )
    return Problem(costs, Schedule(stages, micro_batches, chunks), limit_mb)


def _has_time(costs: Costs) -> bool:
    return any(layer.forward + layer.backward for layer in costs.body)


def _has_memory(costs: Costs) -> bool:
    return any(layer.memory_mb(NONE, 1) for layer in costs.body)
