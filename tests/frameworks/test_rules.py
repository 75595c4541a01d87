"""The rules about a job's code, under the Hugging Face Trainer, Accelerate and Lightning, at the defaults."""

import pytest

from frameworks.test_trainers import WARM_LIGHTNING, WARM_TRAINER
from frameworks.torch_frameworks import SCRIPTS
from rig import run_job

pytestmark = pytest.mark.frameworks

KINDS = ("training_loop", "repeated_data", "no_learning")
BUGS = {
    "trainer": {
        "none": [],
        "cleared": ["gradients_discarded"],
        "seeded": ["random_stream"],
        "checkpointed": ["no_gradient"],
        "masked": ["zero_gradients"],
        "rate": ["zero_rate"],
        "workers": ["across_workers"],
    },
    "accelerate": {
        # First, since an optimizer without a model joins the training under way.
        "copied": ["optimizer_apart"],
        "none": [],
        "kept": ["gradients_not_cleared"],
        "cleared": ["gradients_discarded"],
        "clipped": ["clipping_misplaced"],
        "rate": ["zero_rate"],
        "first": ["first_batch_only"],
        "seeded": ["random_stream", "same_order"],
        "eval": ["left_in_eval"],
    },
    "lightning": {
        "none": [],
        "manual": [],
        "kept": ["gradients_not_cleared"],
        "idle": ["no_update"],
        "cleared": ["gradients_discarded"],
        "rate": ["zero_rate"],
        "eval": ["left_in_eval"],
        "seeded": ["random_stream", "same_order"],
    },
}


@pytest.mark.parametrize("framework", BUGS)
def test_each_bug_gets_its_warning_and_a_sound_loop_none(tmp_path, framework):
    warm = WARM_LIGHTNING if framework == "lightning" else WARM_TRAINER
    job = run_job(tmp_path, SCRIPTS / "loop_bugs.py", framework, *BUGS[framework], warm=warm)

    found = [one for one in job.alarms() if one.kind in KINDS]
    assert {
        bug: sorted(one.evidence["rule"] for one in found if one.training == training)
        for bug, training in job.result().items()
    } == BUGS[framework]


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_resume_may_begin_an_unshuffled_epoch_again_only_after_a_whole_one(tmp_path, framework):
    warm = WARM_LIGHTNING if framework == "lightning" else WARM_TRAINER
    for run in ("first", "resumed"):
        env = {"RANKWATCH_RUN_ID": run}
        job = run_job(tmp_path, SCRIPTS / "resumed_epochs.py", framework, run, env=env, warm=warm)
        found = [(one.step, one.evidence["rules"]) for one in job.alarms() if one.kind == "resume"]

    assert found == [(6, ["data_repeated"])]
