"""TensorFlow's custom loops, functions and strategies, in the real library."""

import pytest

from rankwatch.schema.records import Axis, RankInfo
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE
from rig import free_port
from rig.other_frameworks import (
    EVERY_STEP,
    OFF,
    assert_quiet,
    config_of,
    measured,
    run_in,
    save_verdicts,
    steps_by_style,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("tensorflow")]

WARM = ("tensorflow",)
DENSE = ["dense/kernel", "dense/bias"]
# The step numbers, the weights' names, whether the loss is known, and whether the gradients are.
STYLES = {
    "eager": ([0, 1, 2, 3], DENSE, True, True),
    "function": ([4, 5, 6, 7], DENSE, True, False),
    "gradients_returned": ([8, 9, 10, 11], DENSE, True, True),
    "mirrored": ([12, 13, 14, 15], [*DENSE, *(f"{name} (copy 1)" for name in DENSE)], False, False),
    "two_steps_per_call": ([16, 18], DENSE, True, False),
    "accumulated": ([20, 21, 22, 23], DENSE, True, False),
    "overflows": ([24, 25, 26, 27], DENSE, True, True),
    "by_hand": ([28, 29, 30, 31], ["kernel"], False, False),
}


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    return run_in("tensorflow", tmp_path_factory.mktemp("styles"), "tensorflow_styles.py", env=EVERY_STEP)


@pytest.mark.parametrize("style", STYLES)
def test_each_way_of_training_gives_steps_under_the_users_names(styles, style):
    numbers, names, has_loss, has_gradients = STYLES[style]
    steps = steps_by_style(styles)[style]

    assert [record.step for record in steps] == numbers
    tables, paths = measured(styles, numbers[-1]), {f"{style}/{name}" for name in names}
    assert set(tables[WEIGHT_BEFORE]) == paths
    assert set(tables[GRADIENT]) == (paths if has_gradients else set())
    assert (steps[-1].loss is not None) == has_loss


def test_an_update_that_the_loss_scaler_leaves_out_is_a_skipped_step(styles):
    assert steps_by_style(styles)["overflows"][0].skipped


def test_weights_traces_and_freed_models_are_the_same_without_us(styles, tmp_path):
    assert (
        styles.result()
        == run_in("tensorflow", tmp_path, "tensorflow_styles.py", env=OFF, imported=WARM).result()
    )
    assert_quiet(styles)
    assert save_verdicts(styles) == {"by_hand-1.index": "unverified"}


def test_a_flipped_bit_on_one_worker_is_named_with_its_rank_from_the_strategy(tmp_path):
    ports = free_port(), free_port()
    job = run_in(
        "tensorflow", tmp_path, "tensorflow_workers.py", *ports, ranks=2, env=EVERY_STEP, imported=WARM
    )

    (finding,) = job.findings()
    assert (finding.kind, finding.ranks, finding.step) == ("weight_corruption", [1], 5)
    assert (finding.tensor, finding.evidence["element"], finding.evidence["bit"]) == (
        "net/head/kernel",
        5,
        12,
    )
    assert [symptom["kind"] for symptom in finding.evidence["symptoms"]] == ["replica_divergence"]
    assert job.records(RankInfo, 1)[-1].mesh == {"data": Axis(1, 2)}
    config = config_of(job, "tensorflow")
    assert (config["num_replicas_in_sync"], config["cross_device_ops"]) == (2, "CollectiveAllReduce")
    assert config["jit_compile"] is False
