"""Other frameworks on a real GPU. Each is skipped unless it is installed beside torch."""

import sys
from importlib.util import find_spec

import pytest

from gpu.jobs import EVERY_STEP, NEEDS_GPU, OFF, VISIBLE, needs_real, run_on_gpu
from rankwatch.schema.steps import StepRecord
from rig import run_job
from rig.other_frameworks import assert_quiet, save_verdicts
from rig.simulated import summary

pytestmark = NEEDS_GPU


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


@needs("transformers")
def test_the_trainer_in_bfloat16_has_its_flip_named_and_its_save_verified(tmp_path):
    script = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

        model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=256, n_layer=2, n_head=4))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (256, 64))]

        class Flip(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == 9:
                    flip_bit(model.transformer.h[1].mlp.c_fc.weight, 1234, 3)

        arguments = TrainingArguments(
            "out", max_steps=10, save_steps=6, bf16=True, gradient_checkpointing=True, report_to=[]
        )
        Trainer(model, arguments, train_dataset=data, callbacks=[Flip()]).train()
    """
    job = run_on_gpu(tmp_path, script, env=EVERY_STEP)

    assert [summary(each) for each in job.alarms()] == [
        ("weight_corruption", "critical", 9, [0], "transformer.h.1.mlp.c_fc.weight")
    ]
    assert save_verdicts(job)["checkpoint-6"] == "valid"


@needs("lightning")
def test_lightning_in_float16_is_quiet(tmp_path):
    script = """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net(256)

            def training_step(self, inputs):
                loss = self.net(inputs).square().mean()
                self.log("train_loss", loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        trainer = lightning.Trainer(devices=1, precision="16-mixed", max_steps=16, logger=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(256, 8), 16))
    """
    job = run_on_gpu(tmp_path, script, env=EVERY_STEP)

    assert_quiet(job)
    assert len(job.records(StepRecord)) == 16
    assert list(save_verdicts(job).values()) == ["valid"]


JAX = """
    import json, sys
    import jax, jax.numpy as jnp, optax

    assert jax.default_backend() == "gpu"
    params = {"w": jax.random.normal(jax.random.key(0), (512, 512)), "b": jnp.ones(512, jnp.bfloat16)}
    optimizer = optax.adam(1e-2)
    state = optimizer.init(params)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state):
        loss, gradients = jax.value_and_grad(lambda p: jnp.mean(jnp.sin(p["w"] + p["b"])))(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    losses = []
    for step in range(10):
        if step == 7:
            words = jax.lax.bitcast_convert_type(params["w"], jnp.uint32)
            params["w"] = jax.lax.bitcast_convert_type(words.at[2, 5].set(words[2, 5] ^ 8), jnp.float32)
        params, state, loss = train_step(params, state)
        losses.append(float(loss))
    print(json.dumps(losses))
"""


@needs("optax")
@needs_real("XLA")
def test_jax_trains_as_without_us_and_has_its_flip_located(tmp_path):
    job = run_job(tmp_path / "on", JAX, python=sys.executable, env=VISIBLE | EVERY_STEP)

    assert job.result() == run_job(tmp_path / "off", JAX, python=sys.executable, env=VISIBLE | OFF).result()
    (finding,) = job.alarms()
    assert summary(finding) == ("weight_corruption", "critical", 7, [0], "w")
    assert (finding.evidence["element"], finding.evidence["bit"]) == (2 * 512 + 5, 3)
