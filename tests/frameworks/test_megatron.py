"""Real Megatron-Core jobs, with its calls to CUDA sent to the CPU."""

import pytest

from frameworks.torch_frameworks import PYTHON, SCRIPTS
from rankwatch.schema.steps import StepRecord
from rig import run_job
from rig.topology_checks import (
    EVERY_STEP,
    FAULT_STEP,
    STEPS,
    config,
    joined_norms,
    mesh,
    named,
    replica_groups,
    run_faulty,
    run_healthy,
    saved,
)

pytestmark = pytest.mark.frameworks

SCRIPT = SCRIPTS / "megatron_gpt.py"
WARM = (PYTHON, "megatron.core.models.gpt", "megatron.core.optimizer")
SPLIT = "decoder.layers.0.self_attention.linear_qkv.weight"
NORM = "decoder.layers.0.input_layernorm.weight"


def test_tensor_parallel_ranks_are_compared_on_their_norms_alone(tmp_path):
    job = run_healthy(tmp_path, SCRIPT, "tensor", warm=WARM, python=PYTHON)

    groups = replica_groups(job, 1)
    assert (groups[NORM], groups[SPLIT]) == ("ranks 0-1", None)
    assert groups["embedding.position_embeddings.weight"] == "ranks 0-1"
    assert mesh(job, 1) == {"data": (0, 1), "tensor": (1, 2)}
    steps = job.records(StepRecord)
    assert [record.loss for record in steps] == pytest.approx(job.result()["losses"])
    assert steps[-1].gradient_norm == pytest.approx(job.result()["gradient_norm"])
    assert saved(job) == [("saved", STEPS, "valid")]


def test_a_norm_weight_that_drifts_across_tensor_parallel_ranks_is_named(tmp_path):
    _, finding = run_faulty(tmp_path, SCRIPT, "tensor", "clip", warm=WARM)

    assert named(finding) == ("replica_divergence", [0, 1], FAULT_STEP, NORM)
    assert finding.evidence["tensors"] == [NORM]


def test_attention_sinks_are_shards_though_megatron_does_not_mark_them(tmp_path):
    job = run_job(tmp_path, SCRIPT, "tensor_sinks", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    assert replica_groups(job, 1)["decoder.layers.0.self_attention.core_attention.softmax_offset"] is None
    assert job.findings() == []


def test_with_data_parallelism_too_the_vote_names_the_one_rank(tmp_path):
    job, finding = run_faulty(tmp_path, SCRIPT, "tensor", "clip", ranks=4, warm=WARM)

    groups = replica_groups(job, 1)
    assert (groups[NORM], groups[SPLIT]) == ("ranks 0-3", "ranks 1-3 every 2")
    assert named(finding) == ("replica_divergence", [1], FAULT_STEP, NORM)


def test_the_distributed_optimizers_ranges_join_to_the_whole_gradient(tmp_path):
    job = run_healthy(tmp_path, SCRIPT, "partitioned_bf16_async", env=EVERY_STEP, warm=WARM)

    gradients, weights = (
        joined_norms(job, "gradient", STEPS - 1, [0, 1]),
        joined_norms(job, "weight_before", 5, [0]),
    )
    assert gradients.keys() == weights.keys()
    whole = sum(norm**2 for norm in gradients.values()) ** 0.5
    assert whole == pytest.approx(job.result()["gradient_norm"], rel=1e-3)
    state = joined_norms(job, "state_before", STEPS - 1, [0, 1])
    assert {name: state[f"{name}:master"] for name in weights} == pytest.approx(weights, rel=1e-2)
    assert config(job, "megatron")["use_distributed_optimizer"] is True
    assert saved(job) == [("saved", STEPS, "valid")]


def test_weights_that_are_gathered_during_the_next_forward_pass_raise_no_alarm(tmp_path):
    job = run_job(tmp_path, SCRIPT, "partitioned_overlap", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    assert job.findings() == []
    assert set(replica_groups(job, 0).values()) == {"ranks 0-1"}


def test_virtual_pipeline_chunks_get_names_of_their_own(tmp_path):
    job, finding = run_faulty(tmp_path, SCRIPT, "pipeline_virtual_bf16", "flip", warm=WARM)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, f"vp1.{SPLIT}")
    assert (finding.evidence["element"], finding.evidence["bit"]) == (100, 3)
    assert mesh(job, 1) == {"data": (0, 1), "pipeline": (1, 2)}
    assert [record.loss for record in job.records(StepRecord, 1)] == pytest.approx(job.result(1)["losses"])
    first = job.records(StepRecord, 0)[-1]
    assert first.loss is None
    assert {"forward", "backward"} <= first.seconds.keys()
    expected = {
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 2,
        "virtual_pipeline_parallel_size": 2,
        "context_parallel_size": 1,
        "expert_parallel_size": 1,
        "sequence_parallel": False,
    }
    assert expected.items() <= config(job, "megatron").items()


def test_experts_are_not_compared_outside_their_group(tmp_path):
    job = run_job(tmp_path, SCRIPT, "experts", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    groups = replica_groups(job, 1)
    assert groups["decoder.layers.0.mlp.experts.local_experts.0.linear_fc1.weight"] is None
    assert groups["decoder.layers.0.mlp.router.weight"] == "ranks 0-1"
    assert mesh(job, 1) == {"data": (1, 2), "expert": (1, 2)}
    assert job.findings() == []


def test_updates_that_the_loss_scaler_skips_are_no_fault(tmp_path):
    job = run_job(tmp_path, SCRIPT, "fp16", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    steps = job.records(StepRecord)
    assert [record.skipped for record in steps] == job.result()["skipped"]
    assert any(job.result()["skipped"])
    assert [record.loss for record in steps] == pytest.approx(job.result()["losses"])
    whole = sum(norm**2 for norm in joined_norms(job, "gradient", STEPS - 1, [0]).values()) ** 0.5
    assert whole == pytest.approx(job.result()["gradient_norm"], rel=1e-3)
    assert job.alarms() == []
