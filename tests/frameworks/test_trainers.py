"""Real jobs in the Hugging Face Trainer, Accelerate and Lightning."""

import pytest

from frameworks.torch_frameworks import PYTHON, SCRIPTS
from rankwatch.schema.records import Event, RankInfo, Span
from rankwatch.schema.steps import StepRecord
from rig import run_job
from rig.topology_checks import EVERY_STEP, FAULT_STEP, STEPS, config, named, run_faulty, run_healthy, saved

pytestmark = pytest.mark.frameworks

TRAINER = SCRIPTS / "trainer_gpt2.py"
ACCELERATE = SCRIPTS / "accelerate_loop.py"
LIGHTNING = SCRIPTS / "lightning_fit.py"
WARM_TRAINER = (PYTHON, "transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
WARM_LIGHTNING = (PYTHON, "lightning.pytorch")


def evaluations(job):
    return [span for span in job.records(Span) if span.name == "train.evaluate"]


def logged(job, name):
    return {record.step: record.logged[name] for record in job.records(StepRecord) if name in record.logged}


def test_the_trainer_gives_its_logs_evaluations_and_checkpoints(tmp_path):
    job = run_healthy(tmp_path, TRAINER, "last", warm=WARM_TRAINER, python=PYTHON)

    losses = job.result()["logged"]
    assert logged(job, "loss") == {2: losses["2"], 4: losses["4"]}
    assert [event.attributes["loss"] for event in job.records(Event) if "loss" in event.attributes] == [
        losses["6"]
    ]
    assert [(span.step, span.attributes["eval_loss"]) for span in evaluations(job)] == list(
        zip([3, 6], job.result()["evaluated"], strict=True)
    )
    assert saved(job) == [("out/checkpoint-3", 3, "valid"), ("out/checkpoint-6", 6, "valid")]
    expected = {"gradient_accumulation_steps": 2, "learning_rate": 1e-3, "model_type": "gpt2"}
    assert expected.items() <= config(job, "transformers").items()

    env = {"RESUME": job.folder / "out/checkpoint-3", **EVERY_STEP}
    resumed = run_job(tmp_path / "resumed", TRAINER, "best", ranks=2, env=env, warm=WARM_TRAINER)
    assert [record.step for record in resumed.records(StepRecord, 1)] == [3, 4, 5]
    assert resumed.findings() == []


def test_a_flip_under_the_trainer_has_the_trainers_step_and_the_models_name(tmp_path):
    _, finding = run_faulty(tmp_path, TRAINER, "last", "flip", warm=WARM_TRAINER)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "transformer.h.1.mlp.c_fc.weight")


@pytest.mark.parametrize("variant", ["last", "fsdp2"])
def test_the_gradient_norm_is_the_trainers_own_from_before_clipping(tmp_path, variant):
    job = run_job(tmp_path, TRAINER, variant, ranks=2, env=EVERY_STEP, warm=WARM_TRAINER)

    norms = [record.gradient_norm for record in job.records(StepRecord)[1::2]]
    assert norms == pytest.approx(job.result()["norms"])
    assert min(norms) > 0.5
    assert job.findings() == []


def test_the_trainer_on_fsdp2_names_a_flip_in_a_shard(tmp_path):
    job, finding = run_faulty(tmp_path, TRAINER, "fsdp2", "flip", warm=WARM_TRAINER)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "transformer.h.1.mlp.c_fc.weight")
    assert finding.evidence["element"] == 16 * 64 - 100
    assert config(job, "fsdp")["reshard_after_forward"] is True


def test_accelerate_counts_accumulated_batches_as_one_step(tmp_path):
    job = run_healthy(tmp_path, ACCELERATE, "ddp", warm=WARM_TRAINER, python=PYTHON)

    assert logged(job, "tokens") == {step: 32 * step for step in range(STEPS)}
    assert saved(job) == [("project/checkpoints/checkpoint_0", STEPS, "valid")]
    expected = {"distributed_type": "MULTI_CPU", "mixed_precision": "bf16", "gradient_accumulation_steps": 2}
    assert expected.items() <= config(job, "accelerate").items()

    _, finding = run_faulty(tmp_path, ACCELERATE, "ddp", "flip", warm=WARM_TRAINER)
    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "blocks.1.fc.weight")


def test_lightning_gives_its_logs_evaluations_and_checkpoints(tmp_path):
    job = run_healthy(tmp_path, LIGHTNING, "ddp", env={"TORCHELASTIC_RUN_ID": "fit"}, warm=WARM_LIGHTNING)

    assert len(logged(job, "train_loss")) >= STEPS - 1
    assert {"data", "forward", "backward", "optimizer"} <= job.records(StepRecord)[-2].seconds.keys()
    spans = evaluations(job)
    assert [(span.step, span.attributes["kind"]) for span in spans] == [
        (0, "sanity_check"),
        (3, "validate"),
        (6, "validate"),
    ]
    assert spans[-1].attributes["val_loss"] == pytest.approx(job.result()["val_loss"])
    assert saved(job) == [("out/epoch=0-step=3.ckpt", 3, "valid"), ("out/epoch=1-step=6.ckpt", 6, "valid")]
    expected = {"strategy": "DDPStrategy", "precision": "32-true", "hyperparameters": {"learning_rate": 1e-3}}
    assert expected.items() <= config(job, "lightning").items()

    env = {"RESUME": job.folder / "out/epoch=0-step=3.ckpt", "TORCHELASTIC_RUN_ID": "fit"}
    resumed = run_job(tmp_path / "resumed", LIGHTNING, "ddp", ranks=2, env=env, warm=WARM_LIGHTNING)
    assert [record.step for record in resumed.records(StepRecord, 1)] == [3, 4, 5]


def test_a_flip_is_named_when_lightning_launches_the_ranks_itself(tmp_path):
    job, finding = run_faulty(tmp_path, LIGHTNING, "ddp", "flip", ranks=1, python=PYTHON)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "net.blocks.1.fc.weight")
    assert job.records(RankInfo, 1)[-1].local_rank == 1


def test_two_optimizers_make_one_step_under_lightnings_older_name(tmp_path):
    job = run_job(tmp_path, LIGHTNING, "manual", env=EVERY_STEP, warm=WARM_LIGHTNING)

    steps = job.records(StepRecord)
    assert [record.step for record in steps] == list(range(STEPS))
    assert None not in [record.loss for record in steps]
    assert config(job, "lightning")["strategy"] == "SingleDeviceStrategy"
    assert job.findings() == []


def test_the_trainer_on_zero_3_names_a_flip_in_a_partition(tmp_path):
    job, finding = run_faulty(tmp_path, TRAINER, "zero3", "flip", warm=WARM_TRAINER)

    assert named(finding) == ("weight_corruption", [1], FAULT_STEP, "transformer.h.1.mlp.c_fc.weight")
    assert finding.evidence["element"] == 16 * 64 - 100
    assert [record.step for record in job.records(StepRecord)] == list(range(STEPS))
    assert config(job, "deepspeed")["zero_stage"] == 3
    assert saved(job) == [("out/checkpoint-3", 3, "valid"), ("out/checkpoint-6", 6, "valid")]
