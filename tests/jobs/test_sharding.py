"""Real jobs under each of torch's ways of sharding. Those on four ranks run with the large frameworks."""

import functools
import math
import sys
from pathlib import Path

import pytest
import torch

from rankwatch.schema.records import Coverage
from rankwatch.schema.steps import StepRecord
from rig import run_job
from rig import topology_checks as checks
from rig.topology_checks import (
    FAULT_STEP,
    config,
    joined_norms,
    mesh,
    named,
    replica_groups,
    saved,
    table,
)
from rig.training import Net

SHARDED = Path(__file__).with_name("train_sharded.py")
PIPELINE = Path(__file__).with_name("train_pipeline.py")
FLIPPED = "blocks.1.fc.weight"
NORM = "blocks.0.norm.weight"
slower = pytest.mark.frameworks
# The pipeline's ranks import their part of torch for themselves, after rankwatch has started.
WARM = (sys.executable, "torch.distributed.checkpoint.state_dict", "torch.distributed.optim")
run_healthy = functools.partial(checks.run_healthy, warm=WARM)
run_faulty = functools.partial(checks.run_faulty, warm=WARM)


@pytest.fixture(scope="module")
def first_norms():
    torch.manual_seed(0)
    return {name: parameter.norm().item() for name, parameter in Net().named_parameters()}


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("fsdp1", {"version": 1, "use_orig_params": False, "state_dict_type": "FULL_STATE_DICT"}),
        ("fsdp2", {"version": 2, "reshard_after_forward": True}),
        pytest.param("fsdp1_original", {"use_orig_params": True}, marks=slower),
        pytest.param(
            "fsdp2_bf16",
            {
                "cpu_offload": True,
                "mixed_precision": {
                    "param_dtype": "bfloat16",
                    "reduce_dtype": "float32",
                    "output_dtype": None,
                },
            },
            marks=slower,
        ),
    ],
)
def test_full_shards_carry_the_users_names_and_are_never_compared(tmp_path, first_norms, variant, settings):
    job = run_healthy(tmp_path, SHARDED, variant)

    assert joined_norms(job, "weight_before", 0, [0, 1]) == pytest.approx(first_norms)
    assert joined_norms(job, "gradient", 0, [0, 1]).keys() == first_norms.keys()
    assert set(replica_groups(job, 0).values()) == {None}
    assert mesh(job, 1) == {"data": (1, 2)}
    expected = {"sharding_strategy": "FULL_SHARD", "shard_count": 2, "cpu_offload": False, **settings}
    assert expected.items() <= config(job, "fsdp").items()
    assert saved(job) == [("saved", 6, "valid")]
    if variant == "fsdp1":
        assert [record.gradient_norm for record in job.records(StepRecord)] == job.result()["norms"]
        whole = math.hypot(*joined_norms(job, "gradient", 0, [0, 1]).values())
        assert whole == pytest.approx(job.result()["norms"][0])
    if variant == "fsdp2":
        # The head has one row, so the second rank's shard is empty. That is not a shard of zeros.
        info, stats = table(job, "weight_before", 0, 1)["head.weight"]
        assert (info.shard, info.shape, stats["count"], stats["zeros"]) == (True, (0, 48), 0, 0)
        assert stats["mean"] != stats["mean"]


@pytest.mark.parametrize(
    "variant", ["fsdp1", "fsdp2", "tensor", pytest.param("fsdp1_original", marks=slower)]
)
def test_a_bit_flipped_in_a_shard_is_named_by_its_place_in_the_whole_tensor(tmp_path, variant):
    _, finding = run_faulty(tmp_path, SHARDED, variant, "flip")

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, FLIPPED)
    assert (finding.evidence["element"], finding.evidence["bit"]) == (48 * 48 - 100, 3)


@pytest.mark.parametrize("variant", ["fsdp2", pytest.param("fsdp1", marks=slower)])
def test_a_nan_born_in_backward_is_traced_to_its_rank_before_the_shards_are_reduced(tmp_path, variant):
    _, finding = run_faulty(tmp_path, SHARDED, variant, "nan")

    assert (finding.kind, finding.ranks, finding.step) == ("non_finite", [1], FAULT_STEP)
    assert finding.tensor in dict(Net().named_parameters())


def test_tensor_parallelism_compares_all_but_the_tensors_that_it_splits(tmp_path):
    job = run_healthy(tmp_path, SHARDED, "tensor")

    groups = replica_groups(job, 1)
    assert groups == {name: None if ".fc." in name else "ranks 0-1" for name, _ in Net().named_parameters()}
    assert mesh(job, 1) == {"tensor": (1, 2)}
    assert saved(job) == [("saved", 6, "valid")]


def test_a_norm_weight_that_drifts_across_tensor_parallel_ranks_is_named(tmp_path):
    job, finding = run_faulty(tmp_path, SHARDED, "tensor", "clip")

    assert named(finding) == ("replica_divergence", [0, 1], FAULT_STEP, NORM)
    assert (finding.evidence["group"], finding.evidence["tensors"]) == ("ranks 0-1", [NORM])
    first, second = (table(job, "weight_before", FAULT_STEP, rank)[NORM][1] for rank in (0, 1))
    assert first["mean"] != second["mean"]


@slower
@pytest.mark.parametrize("variant", ["hsdp1", "hsdp2"])
def test_hybrid_shards_are_compared_with_the_same_shard_on_other_ranks(tmp_path, first_norms, variant):
    job = run_healthy(tmp_path, SHARDED, variant, ranks=4)

    assert set(replica_groups(job, 1).values()) == {"ranks 1-3 every 2"}
    assert joined_norms(job, "weight_before", 0, [2, 3]) == pytest.approx(first_norms)
    assert mesh(job, 2) == {"data": (2, 4)}
    assert config(job, "fsdp")["sharding_strategy"] == "HYBRID_SHARD"
    assert saved(job) == [("saved", 6, "valid")]

    _, finding = run_faulty(tmp_path, SHARDED, variant, "flip", ranks=4)
    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, FLIPPED)
    assert [symptom["kind"] for symptom in finding.evidence["symptoms"]] == ["replica_divergence"]


@slower
def test_fsdp_shards_of_a_norm_are_compared_across_the_tensor_dimension(tmp_path):
    job = run_healthy(tmp_path, SHARDED, "fsdp2_tensor", ranks=4)

    groups = replica_groups(job, 2)
    assert (groups[NORM], groups[FLIPPED]) == ("ranks 2-3", None)
    assert mesh(job, 2) == {"data": (1, 2), "tensor": (0, 2)}
    assert config(job, "dtensor") == {"meshes": [{"dp": 2, "tp": 2}]}

    _, finding = run_faulty(tmp_path, SHARDED, "fsdp2_tensor", "clip", ranks=4)
    assert named(finding) == ("replica_divergence", [0, 1], FAULT_STEP, NORM)
    # A step later the drift has reached the ranks that hold the other shard.
    assert [symptom["ranks"] for symptom in finding.evidence["symptoms"]] == [[2, 3]]


@pytest.mark.parametrize(
    "variant",
    ["zero", pytest.param("replicate", marks=slower), pytest.param("fsdp1_unsharded", marks=slower)],
)
def test_whole_weights_are_all_compared_however_they_are_updated(tmp_path, first_norms, variant):
    job = run_healthy(tmp_path, SHARDED, variant)

    assert replica_groups(job, 1) == dict.fromkeys(first_norms, "ranks 0-1")
    assert saved(job) == [("saved", 6, "valid")]
    if variant == "zero":
        assert config(job, "zero_redundancy_optimizer")["partition_count"] == 2

    _, finding = run_faulty(tmp_path, SHARDED, variant, "flip")
    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, FLIPPED)


@pytest.mark.parametrize(
    ("schedule", "stages"), [("1F1B", [1]), pytest.param("InterleavedZeroBubble", [1, 3], marks=slower)]
)
def test_pipeline_stages_report_their_own_time_and_the_last_one_the_loss(tmp_path, schedule, stages):
    job = checks.run_healthy(tmp_path, PIPELINE, schedule)

    first, last = (job.records(StepRecord, rank) for rank in (0, 1))
    assert [record.loss for record in last] == pytest.approx(job.result(1)["losses"])
    assert {record.loss for record in first} == {None}
    timed = {f"stage{stage}.{phase}" for stage in stages for phase in ("forward", "backward")}
    assert {"forward", "backward", *timed} <= last[-1].seconds.keys()
    assert mesh(job, 1) == {"pipeline": (1, 2)}
    assert config(job, "pipelining") == {
        "schedule": f"Schedule{schedule}",
        "micro_batches": 4,
        "stages": 2 * len(stages),
    }
    assert saved(job) == [("saved", 6, "valid")]

    _, finding = checks.run_faulty(tmp_path, PIPELINE, schedule, "flip")
    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "head.weight")


def test_what_cannot_be_read_or_compared_is_left_out_and_said_to_be(tmp_path):
    """A meta tensor, and a second model that each tensor-parallel rank trains for itself."""
    script = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from rig.training import *

        torch.manual_seed(0)
        plan = {"stem": ColwiseParallel(output_layouts=Replicate())}
        model = parallelize_module(Net(), init_device_mesh("cpu", (2,)), plan)
        model.unloaded = nn.Parameter(torch.empty(4, device="meta"), requires_grad=False)
        own = nn.Linear(8, 1)
        optimizer = torch.optim.SGD([*model.parameters(), *own.parameters()], lr=0.1)
        for step in range(3):
            train_step(lambda inputs: model(inputs) + own(inputs).sum() * 0, optimizer, *batch(step, 0))
            own.bias.data += RANK
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env=checks.EVERY_STEP, warm=WARM)

    groups = replica_groups(job, 1)
    assert (groups["head.bias"], groups["stem.bias"], groups["bias"]) == ("ranks 0-1", None, None)
    assert job.records(Coverage, 1)[-1].skipped["unloaded"] == "meta tensor"
    assert job.alarms() == []


@slower
def test_sharded_models_compile_scale_and_are_freed_as_without_rankwatch(tmp_path):
    script = """
        import gc, weakref
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        from rig.training import *

        dist.init_process_group("gloo")
        graphs = []

        def train(version):
            torch.manual_seed(0)
            model = called = Net()
            if version == 1:
                called = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
            else:
                mesh = init_device_mesh("cpu", (2,))
                for block in model.blocks:
                    block.compile(backend=lambda graph, _: graphs.append(1) or graph.forward)
                    fsdp.fully_shard(block, mesh=mesh)
                fsdp.fully_shard(model, mesh=mesh)
            optimizer = torch.optim.AdamW(called.parameters())
            scaler = ShardedGradScaler("cpu", enabled=version == 1)
            for step in range(3):
                inputs, targets = batch(step)
                optimizer.zero_grad()
                scaler.scale(loss := nn.functional.mse_loss(called(inputs), targets)).backward()
                scaler.step(optimizer)
                scaler.update()
                losses.append(loss.item())
            return weakref.ref(model)

        losses = []
        models = [train(1), train(2)]
        gc.collect()
        finish(graphs=len(graphs), freed=[model() is None for model in models], losses=losses)
    """
    job = run_job(tmp_path / "watched", script, ranks=2, env=checks.EVERY_STEP, warm=WARM)
    alone = run_job(tmp_path / "alone", script, ranks=2, env={"RANKWATCH": None}, warm=WARM)

    assert job.result() == alone.result()
    assert job.result()["graphs"] > 0
    assert job.result()["freed"] == [True, True]
    assert [record.loss for record in job.records(StepRecord)] == pytest.approx(job.result()["losses"])
    assert job.findings() == []
