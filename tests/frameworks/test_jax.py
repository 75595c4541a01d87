"""JAX with optax, Flax, Equinox and Orbax, in the real libraries."""

import pytest

from rankwatch.schema.records import Axis, RankInfo, Span
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, WEIGHT_AFTER, WEIGHT_BEFORE
from rig.other_frameworks import (
    EVERY_STEP,
    NAN_BITS,
    OFF,
    assert_quiet,
    config_of,
    measured,
    run_in,
    save_verdicts,
    steps_by_style,
    tensor_infos,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("jax")]

WARM = ("jax", "optax", "flax.linen", "orbax.checkpoint")
DENSE = ["dense/b", "dense/w"]
# The weights' names, whether the loss is known, and whether the gradients are.
STYLES = {
    "donated": (DENSE, True, False),
    "eager": (DENSE, True, True),
    "ahead_of_time": (DENSE, True, False),
    "gradients_passed_in": (DENSE, True, True),
    "gradients_returned": (DENSE, False, True),
    "evaluates_too": (DENSE, True, False),
    "scanned": (DENSE, False, False),
    "accumulated": (DENSE, True, False),
    "tolerates_overflow": (DENSE, False, False),
    "mapped": (DENSE, False, False),
    "under_a_mesh": (["dense/b", "dense/b (copy 1)", "dense/w"], True, False),
    "flax_linen": (["layers_0/bias", "layers_0/kernel"], True, False),
    "flax_nnx": (["head/bias", "head/kernel", "norm/bias", "norm/scale"], True, False),
    "equinox": (["layers/0/weight", "layers/0/bias"], True, False),
    "two_models": (["critic/b", "critic/w", "actor/b", "actor/w"], True, False),
}


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    return run_in("jax", tmp_path_factory.mktemp("styles"), "jax_styles.py", env=EVERY_STEP)


@pytest.mark.parametrize("style", STYLES)
def test_each_way_of_training_gives_steps_under_the_users_names(styles, style):
    names, has_loss, has_gradients = STYLES[style]
    steps = steps_by_style(styles)[style]

    assert len(steps) == 4
    tables = measured(styles, steps[2].step)
    assert list(tables[WEIGHT_BEFORE]) == list(tables[WEIGHT_AFTER]) == names
    assert list(tables[GRADIENT]) == (names if has_gradients else [])
    assert (steps[2].loss is not None) == has_loss


def test_the_figures_are_those_of_the_weights_and_not_of_their_moments(styles):
    """The weight starts as the 4 x 4 identity, and Adam's first update moves each element by 0.01."""
    steps = steps_by_style(styles)
    tables = measured(styles, steps["donated"][0].step)

    assert tables[WEIGHT_BEFORE]["dense/w"]["norm"] == 2
    assert tables[WEIGHT_AFTER]["dense/b"]["norm"] == pytest.approx(0.02, rel=1e-3)
    norms = [
        steps[style][0].gradient_norm for style in ("eager", "gradients_passed_in", "gradients_returned")
    ]
    assert norms == pytest.approx([norms[0]] * 3)
    assert steps["donated"][0].seconds["compile"] > 0


def test_weights_traces_and_compiled_programs_are_the_same_without_us(styles, tmp_path):
    assert styles.result() == run_in("jax", tmp_path, "jax_styles.py", env=OFF, imported=WARM).result()
    assert_quiet(styles)


def test_a_healthy_sharded_job_is_quiet_identical_and_its_save_is_verified(tmp_path):
    job = run_in("jax", tmp_path / "on", "jax_sharded.py", ranks=2)
    plain = run_in("jax", tmp_path / "off", "jax_sharded.py", ranks=2, env=OFF, imported=WARM)

    assert [job.result(rank) for rank in (0, 1)] == [plain.result(rank) for rank in (0, 1)]
    assert_quiet(job)
    assert job.findings() == []
    assert [record.loss for record in job.records(StepRecord, 1)] == job.result(1)["losses"]
    # Orbax keeps no checksum that we read, so whole and committed is the most that can be said.
    assert save_verdicts(job) == {"10": "unverified"}
    assert "checkpoint.save" in [span.name for span in job.records(Span, 1)]

    infos = {info.name: info for info in tensor_infos(job, 1).values()}
    shard, replicated = infos["layers_0/kernel"], infos["layers_2/kernel"]
    assert (shard.shape, shard.offset, shard.replicas) == ((6, 12), 72, None)
    assert (replicated.shape, replicated.replicas.size) == ((12, 12), 2)
    info = job.records(RankInfo, 1)[-1]
    assert (info.world_size, info.rank_source, info.mesh) == (2, "process_group", {"data": Axis(1, 2)})
    assert config_of(job, "jax")["mesh"] == {"data": 2}


def test_a_flipped_bit_in_a_shard_is_located_in_the_whole_tensor(tmp_path):
    job = run_in(
        "jax",
        tmp_path,
        "jax_sharded.py",
        "layers_0/kernel",
        6,
        "^",
        1 << 3,
        ranks=2,
        env=EVERY_STEP,
        imported=WARM,
    )

    (finding,) = job.findings()
    assert (finding.kind, finding.ranks, finding.step) == ("weight_corruption", [1], 6)
    assert (finding.tensor, finding.evidence["element"], finding.evidence["bit"]) == (
        "layers_0/kernel",
        77,
        3,
    )


def test_a_nan_in_one_ranks_weight_names_it_though_every_loss_has_it(tmp_path):
    job = run_in("jax", tmp_path, "jax_sharded.py", "layers_2/bias", 0, "|", NAN_BITS, ranks=2, imported=WARM)

    (finding,) = job.alarms()
    assert (finding.kind, finding.ranks, finding.step, finding.tensor) == (
        "non_finite",
        [1],
        0,
        "layers_2/bias",
    )


def test_a_copy_that_drifts_on_one_device_of_a_resumed_process_is_named(tmp_path):
    job = run_in("jax", tmp_path, "jax_devices.py", env={"RANKWATCH_INTERVAL": 4}, imported=WARM)

    (finding,) = job.alarms()
    assert (finding.kind, finding.step, finding.tensor) == ("replica_divergence", 104, "norm/scale")
    assert finding.evidence["copies"] == [2]
    assert save_verdicts(job) == {"classic": "unverified", "v1": "unverified"}


def test_the_kernel_agrees_with_the_reference(tmp_path):
    assert run_in("jax", tmp_path, "jax_kernel.py", env=OFF).result() is True


def test_a_loop_without_an_optimizer_library_is_watched_with_two_lines(tmp_path):
    script = """
        import jax
        import rankwatch

        params = {"embedding": jax.numpy.ones(4)}
        descend = jax.jit(lambda params, rate: jax.tree.map(lambda each: each - rate * each, params))
        for step in range(4):
            params = descend(params, float("nan") if step == 2 else 0.1)
            rankwatch.watch(params)
            rankwatch.step()
    """
    job = run_in("jax", tmp_path, script, env=EVERY_STEP)

    assert [record.step for record in job.records(StepRecord)] == [0, 1, 2, 3]
    (finding,) = job.alarms()
    assert (finding.kind, finding.step, finding.tensor) == ("non_finite", 2, "embedding")
