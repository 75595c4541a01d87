"""A sweep in one process, and a fine-tune, under the Hugging Face Trainer."""

import pytest

from frameworks.torch_frameworks import PYTHON
from rankwatch.schema.history import Restored
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.goodput import goodput
from rig import cli, run_job

pytestmark = pytest.mark.frameworks

WARM = (PYTHON, "transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
PRELUDE = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    def trainer_of(folder, width, rate=1e-3, weights=None):
        set_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=width, n_layer=1, n_head=2))
        if weights:
            model.load_state_dict(__import__("safetensors.torch").torch.load_file(weights), strict=False)
        texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 8))]
        arguments = TrainingArguments(
            folder, use_cpu=True, report_to="none", disable_tqdm=True, max_steps=12, save_steps=6,
            per_device_train_batch_size=2, learning_rate=rate, optim="adamw_torch",
        )
        return Trainer(model, arguments, train_dataset=texts)
"""


def test_each_trial_has_its_own_verdict_and_saves(tmp_path):
    sweep = """
    for trial, rate in enumerate((1e-3, 3e-3, 1e30, 1e-3)):
        trainer = trainer_of(f"trial-{trial}", 8 * (trial + 1), rate)
        trainer.train()
    """
    job = run_job(tmp_path, PRELUDE + sweep, warm=WARM, env={"RANKWATCH_RUN_ID": "sweep"})

    assert {one.training for one in job.alarms()} == {2}
    lines = [line for line in cli("findings", job.runs).stdout.splitlines() if line.startswith("Training ")]
    assert lines[2].startswith("Training 2, 12 steps: critical") and "No checkpoint" in lines[2]
    for trial in (0, 1, 3):
        last = f"{tmp_path}/trial-{trial}/checkpoint-12"
        assert lines[trial] == f"Training {trial}, 12 steps: no alarm. Last good checkpoint: {last} (step 12)"
    assert cli("checkpoint", "latest", tmp_path / "trial-3", "--run", job.runs).stdout == f"{last}\n"
    assert cli("checkpoint", "latest", tmp_path / "trial-2", "--run", job.runs).returncode == 1
    assert goodput(job.run).repeated_steps == 0

    later = """
    trainer_of("tuned", 8, weights="trial-0/checkpoint-12/model.safetensors").train()
    trainer_of("resumed", 16, 3e-3).train(resume_from_checkpoint="trial-1/checkpoint-6")
    """
    job = run_job(tmp_path, PRELUDE + later, warm=WARM, env={"RANKWATCH_RUN_ID": "later"})
    steps = [(source.training, record.step) for source, record in job.run.records(StepRecord)]
    assert steps == [(0, step) for step in range(12)] + [(1, step) for step in range(6, 12)]
    assert job.alarms() == []

    pretrained = """
    for name, trained, teacher in (("heir", 2, 0), ("student", 0, 2)):
        trainer = trainer_of(name, 8)
        model = GPT2LMHeadModel.from_pretrained(f"trial-{trained}/checkpoint-6")
        other = GPT2LMHeadModel.from_pretrained(f"trial-{teacher}/checkpoint-6")
        Trainer(model, trainer.args, train_dataset=trainer.train_dataset).train()
    """
    job = run_job(tmp_path, PRELUDE + pretrained, warm=WARM, env={"RANKWATCH_RUN_ID": "pretrained"})
    loads = [(source.training, record) for source, record in job.run.records(Restored)]
    assert [(training, one.saved.save.path, one.is_resume) for training, one in loads] == [
        (0, f"{tmp_path}/trial-2/checkpoint-6", False),
        (1, f"{tmp_path}/trial-0/checkpoint-6", False),
    ]
