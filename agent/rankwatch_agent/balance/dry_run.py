"""Costs from a dry-run YAML: the peak memory of each stage, with layer times or profiler timelines."""

from pathlib import Path
from typing import Any

import msgspec

from rankwatch_agent.balance.costs import NONE, Costs, Layer
from rankwatch_agent.balance.documents import Amount, Count, Size, suggestion, typed
from rankwatch_agent.balance.memory_fit import (
    CONSTANT,
    HEAD,
    PARAMETERS,
    TAIL,
    DryRun,
    MemoryModel,
    Peak,
)
from rankwatch_agent.balance.timeline import LayerNames, with_traced_times
from rankwatch_agent.errors import CommandError

_LISTS = DryRun._fields[1:]
# MindFormers has these in the same section. They change no layer count.
_OTHER_RECOMPUTE_KEYS = (
    "parallel_optimizer_comm_recompute",
    "mp_comm_recompute",
    "recompute_slice_activation",
)
_MAX_STAGES = 512
# Peaks are noisy, so a value that is truly zero can be fitted a little below it.
_NEGATIVE_TOLERANCE = 0.01


class _Pipeline(msgspec.Struct):
    pipeline_num: Count
    num_layer: Count
    offset: Any = 0
    micro_batch_num: Size | None = None


class _Times(msgspec.Struct):
    body: Amount
    head: Amount = 0.0
    tail: Amount = 0.0


class _Profiling(msgspec.Struct):
    folder_path: str
    micro_batch_num: Size = 1
    # The names of MindFormers' Llama.
    head_layers: str | list[str] = "LlamaEmbedding"
    body_layers: str | list[str] = "LLamaDecodeLayer"
    tail_layers: str | list[str] = msgspec.field(default_factory=lambda: ["lm_head-Linear", "LlamaRMSNorm"])


class _BodyMemories(msgspec.Struct):
    stage_id: list[int | list[int]] = []
    memories: list[Amount | list[Amount]] = []


class _Memory(msgspec.Struct):
    head_memory: Amount | list[Amount] = []
    tail_memory: Amount | list[Amount] = []
    body_memories: _BodyMemories = msgspec.field(default_factory=_BodyMemories)


class _File(msgspec.Struct):
    pipeline_config: _Pipeline
    time_config: _Times | None = None
    profiling_config: _Profiling | None = None
    recompute_config: dict[str, Any] = {}
    memory_usage: _Memory = msgspec.field(default_factory=_Memory)


class MoreRunsNeeded(CommandError):
    """The peaks leave the fit open. `runs` are the settings of dry runs that would close it."""

    def __init__(self, message: str, runs: list[dict[str, list[int]]]) -> None:
        super().__init__(message)
        self.runs = runs


def dry_run_costs(content: dict[str, Any], path: Path) -> Costs:
    """Where the file gives no times, they are zero."""
    file = typed(content, _File, path)
    pipeline = file.pipeline_config
    if not 2 <= pipeline.pipeline_num <= min(pipeline.num_layer, _MAX_STAGES):
        raise CommandError(f"{path}: pipeline_num must be from 2 to num_layer, and at most {_MAX_STAGES}")
    runs = _runs(file, path)
    model = MemoryModel(runs, pipeline.micro_batch_num or pipeline.pipeline_num)
    fitted, notes = _fit(model, _peaks(file.memory_usage, runs, path), pipeline, path)
    times = file.time_config or _Times(0.0)
    layer = Layer.from_total_time(
        times.body, fitted[PARAMETERS], {kind: fitted[kind] for kind in model.kinds}
    )
    costs = Costs(
        head=Layer.from_total_time(times.head, fitted[HEAD], {NONE: 0.0}),
        body=[layer] * pipeline.num_layer,
        tail=Layer.from_total_time(times.tail, fitted[TAIL], {NONE: 0.0}),
        constant_mb=fitted.get(CONSTANT, 0.0),
        notes=notes,
        stages=pipeline.pipeline_num,
        micro_batches=pipeline.micro_batch_num,
    )
    if file.time_config or not (profiling := file.profiling_config):
        return costs
    names = LayerNames(*map(_listed, (profiling.head_layers, profiling.body_layers, profiling.tail_layers)))
    folder = Path(profiling.folder_path).expanduser()
    beside = path.parent / folder
    return with_traced_times(costs, beside if beside.exists() else folder, names, profiling.micro_batch_num)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_run(value: Any) -> list[Any]:
    """`[1, 2]` is one run's; `[[1, 2], [3, 4]]` and `[false, false]` are two runs'."""
    is_several = isinstance(value, list) and any(isinstance(item, list | bool) for item in value)
    return value if is_several else [value]


def _runs(file: _File, path: Path) -> list[DryRun]:
    pipeline = file.pipeline_config
    stages, share = pipeline.pipeline_num, pipeline.num_layer // pipeline.pipeline_num
    if unknown := sorted(file.recompute_config.keys() - {*_LISTS, *_OTHER_RECOMPUTE_KEYS}):
        raise CommandError(
            f"{path}: unknown key recompute_config.{unknown[0]}; {suggestion(unknown[0], _LISTS)}"
        )
    settings = {"offset": _by_run(pipeline.offset)}
    settings |= {name: _by_run(_switch(file.recompute_config.get(name, False))) for name in _LISTS}
    count = max(map(len, settings.values()))

    def per_stage(name: str, run: int, everything: list[int]) -> list[int]:
        if len(settings[name]) not in (1, count):
            raise CommandError(
                f"{path}: {name} lists {len(settings[name])} dry runs, and another setting {count}"
            )
        value = settings[name][run % len(settings[name])]
        if value is True and everything:
            return everything
        if value in (False, "0"):
            return [0] * stages
        if not isinstance(value, list) or len(value) != stages:
            raise CommandError(
                f"{path}: {name} must have one number for each of the {stages} stages; got {value}"
            )
        return typed(value, list[int], Path(f"{path}: {name}"))

    runs = []
    for index in range(count):
        layers = [share + offset for offset in per_stage("offset", index, [])]
        if sum(layers) != pipeline.num_layer or min(layers) < 1:
            raise CommandError(
                f"{path}: offset gives the stages {layers} layers; "
                f"each needs one, and num_layer is {pipeline.num_layer}"
            )
        lists = [per_stage(name, index, layers) for name in _LISTS]
        # As in the framework, a count beyond a stage's layers means all of them.
        runs.append(
            DryRun(
                layers, *([max(0, min(pair)) for pair in zip(each, layers, strict=True)] for each in lists)
            )
        )
    return runs


def _switch(value: Any) -> Any:
    return (
        {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value
    )


def _peaks(usage: _Memory, runs: list[DryRun], path: Path) -> list[Peak]:
    last = len(runs[0].layers) - 1
    stage_ids, memories = _by_run(usage.body_memories.stage_id), _by_run(usage.body_memories.memories)
    stage_ids *= len(memories) if len(stage_ids) == 1 else 1
    ends = ((0, _listed(usage.head_memory)), (last, _listed(usage.tail_memory)))
    if max(len(memories), *(len(each) for _, each in ends)) > len(runs):
        raise CommandError(
            f"{path}: memory_usage lists more dry runs than the {len(runs)} that the settings describe"
        )
    if [len(_listed(each)) for each in stage_ids] != [len(_listed(each)) for each in memories]:
        raise CommandError(f"{path}: stage_id and memories must have the same shape")
    peaks = [
        Peak(run, stage, memory) for stage, each in ends for run, memory in zip(runs, each, strict=False)
    ]
    for run, stages, measured in zip(runs, stage_ids, memories, strict=False):
        peaks += [Peak(run, *pair) for pair in zip(_listed(stages), _listed(measured), strict=True)]
    if outside := [peak.stage for peak in peaks if not 0 <= peak.stage <= last]:
        raise CommandError(f"{path}: stage_id {outside[0]} is not one of the stages 0 to {last}")
    return peaks


def _fit(
    model: MemoryModel, peaks: list[Peak], pipeline: _Pipeline, path: Path
) -> tuple[dict[str, float], list[str]]:
    if missing := model.undetermined(peaks):
        problem = f"{path}: these peaks cannot determine the memory of: {', '.join(missing)}"
        share = pipeline.num_layer // pipeline.pipeline_num
        proposed = [
            {"offset": [count - share for count in run.layers], **dict(zip(_LISTS, run[1:], strict=True))}
            for run in model.propose(peaks)
        ]
        if not proposed:
            raise CommandError(
                f"{problem}; no dry run can, unless it has more layers than stages and 2 micro-batches"
            )
        raise MoreRunsNeeded(f"{problem}; add the peaks of every stage in the proposed dry runs", proposed)
    fitted, error_mb = model.fit(peaks)
    slack_mb = _NEGATIVE_TOLERANCE * max(peak.memory_mb for peak in peaks) / pipeline.num_layer
    for name in (PARAMETERS, *model.kinds):
        if fitted[name] < -slack_mb:
            raise CommandError(
                f"{path}: the peaks contradict each other: they give a layer {fitted[name]:.0f} MB "
                f"for '{name}'; check that each belongs to its stage_id and dry run"
            )
        fitted[name] = max(fitted[name], 0.0)
    checked = (
        f"the largest error is {error_mb:.0f} MB"
        if len(peaks) > len(fitted)
        else "no peak is left to check it"
    )
    values = ", ".join(f"{name} {value:.0f}" for name, value in fitted.items())
    notes = [f"memory fitted to {len(peaks)} peaks, in MB: {values}; {checked}"]
    if CONSTANT not in fitted:
        notes.append(
            "with two stages the constant is part of the head and the tail, so middle stages lack it"
        )
    return fitted, notes
