"""Real DeepSpeed jobs on two ranks."""

import shutil

import pytest

from frameworks.torch_frameworks import PYTHON, SCRIPTS
from rankwatch.schema.records import Coverage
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
from rig.training import Net

pytestmark = pytest.mark.frameworks

SCRIPT = SCRIPTS / "deepspeed_zero.py"
# DeepSpeed imports this one, and torch's compiler with it, as each engine is made.
WARM = (PYTHON, "deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer")
NAMES = [name for name, _ in Net().named_parameters()]
FLIPPED = "blocks.1.fc.weight"


@pytest.mark.parametrize("variant", ["0", "1", "2_bf16", "3"])
def test_a_healthy_job_is_quiet_and_described_from_the_live_engine(tmp_path, variant):
    stage = int(variant[0])
    job = run_healthy(tmp_path, SCRIPT, variant, warm=WARM, python=PYTHON if stage == 3 else None)

    steps = job.records(StepRecord, 1)
    assert [record.loss for record in steps] == pytest.approx(job.result(1)["losses"])
    assert {"forward", "backward", "optimizer"} <= steps[-1].seconds.keys()
    if stage:
        assert steps[-1].gradient_norm == pytest.approx(job.result(1)["gradient_norm"])
    assert replica_groups(job, 0) == dict.fromkeys(NAMES, "ranks 0-1" if stage < 3 else None)
    assert mesh(job, 1) == {"data": (1, 2)}
    expected = {
        "zero_stage": stage,
        "offload_optimizer": "none",
        "offload_parameters": "none",
        "communication_dtype": "bfloat16" if "bf16" in variant else "float32",
        "overlap_comm": False,
        "reduce_scatter": True,
        "partition_count": 2 if stage else 1,
    }
    assert expected.items() <= config(job, "deepspeed").items()
    assert saved(job) == [("saved/global_step6", STEPS, "valid")]


@pytest.mark.parametrize("variant", ["1", "1_bf16_wide", "2", "3_bf16"])
def test_flat_partitions_map_back_to_what_deepspeed_gathers_for_each_name(tmp_path, variant):
    job = run_job(tmp_path, SCRIPT, variant, "gather", ranks=2, env=EVERY_STEP, warm=WARM)

    truth, state = job.result(0), joined_norms(job, "state_before", STEPS - 1, [0, 1])
    assert joined_norms(job, "gradient", STEPS - 1, [0, 1]) == pytest.approx(truth["gradient"], rel=1e-4)
    for key in ("master", "exp_avg"):
        assert {name: state[f"{name}:{key}"] for name in truth[key]} == pytest.approx(truth[key], rel=1e-4)
    assert job.findings() == []


def test_parameters_that_deepspeed_lays_out_in_another_order_keep_their_names(tmp_path):
    ordered, shuffled = (
        run_job(tmp_path / variant, SCRIPT, variant, "none", ranks=2, warm=WARM)
        for variant in ("2", "2_shuffled")
    )

    assert joined_norms(shuffled, "gradient", 0, [0, 1]) == pytest.approx(
        joined_norms(ordered, "gradient", 0, [0, 1])
    )


@pytest.mark.parametrize(
    ("variant", "fault", "tensor"),
    [
        ("1", "flip", FLIPPED),
        ("2_bf16", "flip", FLIPPED),
        ("3", "flip", FLIPPED),
        ("3_bf16", "flip_master", f"{FLIPPED}:master"),
    ],
)
def test_a_flipped_bit_is_named_by_its_place_in_the_users_tensor(tmp_path, variant, fault, tensor):
    _, finding = run_faulty(tmp_path, SCRIPT, variant, fault, warm=WARM)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, tensor)
    assert (finding.evidence["element"], finding.evidence["bit"]) == (48 * 48 - 100, 3)


@pytest.mark.parametrize("stage", ["2", "3"])
def test_a_nan_in_an_early_micro_batch_is_traced_to_its_rank(tmp_path, stage):
    _, finding = run_faulty(tmp_path, SCRIPT, stage, "nan", warm=WARM)

    assert (finding.kind, finding.severity, finding.ranks, finding.step) == (
        "non_finite",
        "critical",
        [1],
        FAULT_STEP,
    )
    assert finding.tensor in NAMES


def test_fp16_without_zero_gives_the_users_loss_and_the_copy_of_each_weight(tmp_path):
    job = run_job(tmp_path, SCRIPT, "0_fp16", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    assert [record.loss for record in job.records(StepRecord)] == pytest.approx(job.result()["losses"])
    state, weights = (joined_norms(job, scope, STEPS - 1, [0]) for scope in ("state_before", "weight_before"))
    assert {name: state[f"{name}:master"] for name in NAMES} == pytest.approx(weights, rel=1e-2, abs=1e-6)
    assert job.alarms() == []


def test_updates_that_the_loss_scaler_skips_are_no_fault(tmp_path):
    job = run_job(tmp_path, SCRIPT, "2_fp16", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    steps = job.records(StepRecord)
    assert 0 < sum(record.skipped for record in steps) == job.result()["skipped"] < STEPS
    assert steps[0].loss_scale == 2**18
    assert [record.loss for record in steps] == pytest.approx(job.result()["losses"])
    norms = joined_norms(job, "gradient", STEPS - 1, [0, 1])
    assert sum(norm**2 for norm in norms.values()) ** 0.5 == pytest.approx(
        job.result()["gradient_norm"], rel=1e-2
    )
    assert job.alarms() == []


def test_an_offloaded_optimizer_is_quiet_and_says_what_is_left_out(tmp_path):
    job = run_job(tmp_path, SCRIPT, "2_offload", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    assert job.findings() == []
    assert config(job, "deepspeed")["offload_optimizer"] == "cpu"
    assert "reduced gradients" in job.records(Coverage)[-1].skipped


def test_a_resumed_engine_goes_on_with_its_own_count(tmp_path):
    run_job(tmp_path / "first", SCRIPT, "2", ranks=2, env={"RANKWATCH": None}, warm=WARM)
    shutil.copytree(tmp_path / "first/saved", tmp_path / "second/resume")
    job = run_job(tmp_path / "second", SCRIPT, "2", "none", ranks=2, warm=WARM)

    assert [record.step for record in job.records(StepRecord)] == list(range(STEPS, 2 * STEPS))
    assert job.findings() == []


def test_the_stages_of_a_pipeline_engine_are_not_replicas_of_each_other(tmp_path):
    script = SCRIPTS / "deepspeed_pipeline.py"
    job, finding = run_faulty(tmp_path, script, "pipeline", "flip", warm=WARM)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "3.weight")
    assert mesh(job, 1) == {"data": (0, 1), "pipeline": (1, 2)}
    assert [record.loss for record in job.records(StepRecord, 1)] == pytest.approx(job.result(1)["losses"])


@pytest.mark.parametrize("variant", ["2", "3"])
def test_a_dropped_engine_is_freed_as_it_is_without_rankwatch(tmp_path, variant):
    watched, alone = (
        run_job(
            tmp_path / str(switch), SCRIPT, variant, "drop", ranks=2, env={"RANKWATCH": switch}, warm=WARM
        )
        for switch in (1, 0)
    )

    assert watched.result()["freed"] == alone.result()["freed"]
    assert watched.result()["freed"]["engine"]


def test_a_version_whose_insides_differ_gives_one_warning_and_trains_on(tmp_path):
    env = {"RANKWATCH_STRICT": None, **EVERY_STEP}
    job = run_job(
        tmp_path, SCRIPT, "2", "renamed", ranks=2, env=env, rank_env={1: {"RANKWATCH": None}}, warm=WARM
    )

    (warning,) = [line for line in job.stderr.splitlines() if line.startswith("rankwatch:")]
    assert warning.startswith("rankwatch: the deepspeed adapter is switched off")
    assert job.result(0)["weights"] == job.result(1)["weights"]
    assert "the deepspeed adapter" in job.records(Coverage)[-1].disabled
    assert job.findings() == []


def test_experts_are_not_compared_outside_their_group(tmp_path):
    job = run_job(tmp_path, SCRIPT, "2_experts", "none", ranks=2, env=EVERY_STEP, warm=WARM)

    groups = replica_groups(job, 1)
    assert groups == {name: None if "deepspeed_experts" in name else "ranks 0-1" for name in groups}
    assert None in groups.values()
    assert mesh(job, 1) == {"data": (1, 2), "expert": (1, 2)}
    assert job.findings() == []
