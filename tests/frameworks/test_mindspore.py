"""MindSpore's functional loop and `Model.train`, in the real library."""

import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE
from rig.other_frameworks import (
    EVERY_STEP,
    NAN_BITS,
    OFF,
    assert_quiet,
    config_of,
    measured,
    run_in,
    save_verdicts,
)

pytestmark = pytest.mark.frameworks

WARM = ("mindspore",)
# Each takes four steps.
STYLES = ["functional", "torch_style", "model_train", "graph_mode"]


def train(folder, *args, **options):
    return run_in("mindspore", folder, "mindspore_styles.py", *args, **options)


def test_a_healthy_job_is_quiet_identical_and_its_save_is_verified(tmp_path):
    job = train(tmp_path / "on")

    assert job.result() == train(tmp_path / "off", env=OFF, imported=WARM).result()
    assert_quiet(job)
    assert job.findings() == []
    steps = job.records(StepRecord)
    assert [record.step for record in steps] == list(range(16))
    assert [record.loss is not None for record in steps] == [False] * 8 + [True] * 8
    assert save_verdicts(job) == {"net.ckpt": "unverified"}
    assert config_of(job, "mindspore")["parallel_mode"] == "stand_alone"


def test_a_flipped_bit_is_named_in_each_way_of_training(tmp_path):
    job = train(tmp_path, "^", 1 << 4, env=EVERY_STEP, imported=WARM)

    assert [
        (each.kind, each.ranks, each.step, each.tensor, each.evidence["bit"]) for each in job.findings()
    ] == [("weight_corruption", [0], 4 * at + 2, f"{style}.weight", 4) for at, style in enumerate(STYLES)]
    for at, style in enumerate(STYLES):
        tables, names = measured(job, 4 * at + 1), [f"{style}.weight", f"{style}.bias"]
        assert list(tables[WEIGHT_BEFORE]) == names
        assert list(tables[GRADIENT]) == ([] if style == "graph_mode" else names)


def test_a_nan_is_one_finding(tmp_path):
    finding = train(tmp_path, "|", NAN_BITS, env=EVERY_STEP, imported=WARM).alarms()[0]

    assert (finding.kind, finding.step, finding.tensor) == ("non_finite", 2, "functional.weight")


def test_a_jitted_step_still_compiles_and_is_watched_with_two_lines(tmp_path):
    script = """
        import mindspore as ms
        import rankwatch

        net = ms.nn.Dense(4, 4)
        optimizer = ms.nn.Adam(net.trainable_params(), 1e-2)

        def loss_of(x):
            return (net(x) ** 2).mean()

        differentiate = ms.value_and_grad(loss_of, None, optimizer.parameters)

        @ms.jit
        def train_step(x):
            loss, gradients = differentiate(x)
            optimizer(gradients)
            return loss

        rankwatch.watch(net)
        for step in range(4):
            train_step(ms.ops.ones((2, 4)) * (float("nan") if step == 2 else 1.0))
            rankwatch.step()
    """
    job = run_in("mindspore", tmp_path, script, env=EVERY_STEP)

    assert [record.step for record in job.records(StepRecord)] == [0, 1, 2, 3]
    (finding,) = job.alarms()
    assert (finding.kind, finding.step, finding.tensor) == ("non_finite", 2, "weight")
