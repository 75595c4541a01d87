"""Keras `fit` on each of its backends, and torch jobs that only import the other frameworks."""

import pytest

from rankwatch.schema.records import FrameworkInfo, Span
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE
from rig.other_frameworks import EVERY_STEP, OFF, assert_quiet, config_of, measured, run_in, save_verdicts

pytestmark = pytest.mark.frameworks

NAMES = ["net/hidden/kernel", "net/hidden/bias", "net/head/kernel", "net/head/bias"]
BACKENDS = ["tensorflow", "jax", "torch"]


def fit(backend, folder, *args, env=None, **options):
    environment = "tensorflow" if backend == "tensorflow" else "jax"
    return run_in(
        environment, folder, "keras_fit.py", *args, env={"KERAS_BACKEND": backend, **(env or {})}, **options
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_healthy_fit_is_quiet_identical_counted_once_and_its_save_is_verified(tmp_path, backend):
    job = fit(backend, tmp_path / "on")

    assert job.result() == fit(backend, tmp_path / "off", env=OFF, imported=[backend]).result()
    assert_quiet(job)
    assert job.findings() == []
    assert save_verdicts(job) == {"model.keras": "valid"}
    steps, history = job.records(StepRecord), job.result()["history"]
    assert [record.step for record in steps] == list(range(12))
    epochs = steps[:6], steps[6:]
    assert [sum(record.loss for record in epoch) / 6 for epoch in epochs] == pytest.approx(history["loss"])
    assert steps[-1].logged["mae"] == history["mae"][-1]
    evaluations = [span for span in job.records(Span) if span.name == "train.evaluate"]
    assert [span.attributes["loss"] for span in evaluations] == history["val_loss"]
    tables = measured(job, 0)
    assert list(tables[WEIGHT_BEFORE]) == NAMES
    assert list(tables[GRADIENT]) == (NAMES if backend == "torch" else [])
    assert (config_of(job, "keras")["backend"], config_of(job, "keras")["optimizer"]) == (backend, "Adam")


SWEEP = """
    import keras
    import numpy as np

    x = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")

    def build():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="head")], name="net")
        model.compile(keras.optimizers.SGD(0.05), "mse")
        return model

    first, broken, last = build(), build(), build()
    for model, factor in ((first, 1), (broken, np.nan), (last, 1), (first, 1)):
        model.fit(x, x[:, :1] * factor, batch_size=4, verbose=0)
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_model_of_a_sweep_is_a_training_of_its_own(tmp_path, backend):
    environment = "tensorflow" if backend == "tensorflow" else "jax"
    job = run_in(environment, tmp_path, SWEEP, env={"KERAS_BACKEND": backend}, imported=[backend])

    steps = [(source.training, record.step) for source, record in job.run.records(StepRecord)]
    fits = [(0, range(40)), (1, range(40)), (2, range(40)), (0, range(40, 80))]
    assert steps == [(training, step) for training, own in fits for step in own]
    assert [(one.kind, one.training, one.step) for one in job.alarms()] == [("non_finite", 1, 0)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_flipped_bit_is_named_by_the_weights_path(tmp_path, backend):
    (finding,) = fit(backend, tmp_path, 8, 1 << 2, env=EVERY_STEP, imported=[backend]).findings()

    assert (finding.kind, finding.ranks, finding.step) == ("weight_corruption", [0], 8)
    assert (finding.tensor, finding.evidence["element"], finding.evidence["bit"]) == ("net/head/kernel", 5, 2)


@pytest.mark.parametrize(
    ("environment", "imports", "bystanders"),
    [
        ("jax", "import jax, optax; jax.jit(abs)(1.0)", {"jax", "optax"}),
        ("tensorflow", "import tensorflow, keras; tensorflow.function(abs)(1.0)", {"tensorflow", "keras"}),
    ],
    ids=["jax", "tensorflow"],
)
def test_a_torch_job_that_imports_another_framework_stays_a_torch_job(
    tmp_path, environment, imports, bystanders
):
    script = f"""
        from rig.training import *
        {imports}

        model, called, optimizer = set_up()
        for step in range(6):
            if step == 4:
                flip_bit(model.blocks[1].fc.weight, 1234, 0)
            train_step(called, optimizer, *batch(step))
        finish()
    """
    job = run_in(environment, tmp_path, script, env=EVERY_STEP)

    assert [record.step for record in job.records(StepRecord)] == list(range(6))
    (finding,) = job.findings()
    assert (finding.kind, finding.step, finding.tensor) == ("weight_corruption", 4, "blocks.1.fc.weight")
    assert not bystanders & {info.name for info in job.records(FrameworkInfo)}
