"""Estimates a GPT-style transformer's layer costs from the sizes in a MindFormers training YAML."""

from pathlib import Path

import msgspec

from rankwatch_agent.balance.costs import (
    BOTH,
    COMMUNICATION,
    FULL,
    MB,
    NONE,
    SELECTIVE,
    Costs,
    Layer,
)
from rankwatch_agent.balance.documents import Count, Size, read_document, typed

# For each parameter: a 16-bit weight and gradient, and a 32-bit copy with Adam's two moments.
_WEIGHT_BYTES, _OPTIMIZER_BYTES = 4, 12
_TERA = 1e12


class _ModelSizes(msgspec.Struct):
    num_heads: Size
    hidden_size: Size
    seq_length: Size
    vocab_size: Size
    num_layers: Count | None = None
    use_flash_attention: bool = False


class _Model(msgspec.Struct):
    model_config: _ModelSizes


class _Runner(msgspec.Struct):
    batch_size: Size = 1


class _Parallel(msgspec.Struct):
    data_parallel: Size = 1
    model_parallel: Size = 1
    context_parallel: Size = 1
    pipeline_stage: Size | None = None
    micro_batch_num: Size | None = None


class _TrainingConfig(msgspec.Struct):
    model: _Model
    runner_config: _Runner = msgspec.field(default_factory=_Runner)
    parallel_config: _Parallel = msgspec.field(default_factory=_Parallel)


def estimated_costs(path: Path) -> Costs:
    """Work in TFLOP stands in for time. Without `num_layers` the body has one layer."""
    config = typed(read_document(path), _TrainingConfig, path, is_excerpt=True)
    sizes, parallel = config.model.model_config, config.parallel_config
    hidden, length, split = sizes.hidden_size, sizes.seq_length, parallel.model_parallel
    tokens = config.runner_config.batch_size * length / parallel.context_parallel

    def parameter_mb(count: float) -> float:
        return count / split * (_WEIGHT_BYTES + _OPTIMIZER_BYTES / parallel.data_parallel) / MB

    def work(multiplications_per_token: float) -> float:
        return 6 * tokens * multiplications_per_token / split / _TERA

    # Bytes for each token: the layer's own tensors, attention's scores, and two gathered copies of its input.
    own = 34 * hidden / split
    scores = 0 if sizes.use_flash_attention else 5 * sizes.num_heads * length / split
    gathered = 4 * hidden * (1 - 1 / split)
    per_token = {NONE: own + scores + gathered, FULL: 2 * hidden / split}
    if scores:
        per_token[SELECTIVE] = own + gathered
    if gathered:
        per_token[COMMUNICATION] = own + scores
    if scores and gathered:
        per_token[BOTH] = own
    weights, table = 12 * hidden**2, hidden * sizes.vocab_size
    activations = {kind: size * tokens / MB for kind, size in per_token.items()}
    layer = Layer.from_total_time(work(weights + 2 * hidden * length), parameter_mb(weights), activations)
    logits_mb = 4 * tokens * sizes.vocab_size / split / MB
    return Costs(
        head=Layer(parameter_mb=parameter_mb(table)),
        body=[layer] * (sizes.num_layers or 1),
        tail=Layer.from_total_time(work(table), parameter_mb(table), {NONE: logits_mb}),
        time_unit="TFLOP",
        estimated=True,
        stages=parallel.pipeline_stage,
        micro_batches=parallel.micro_batch_num,
    )
