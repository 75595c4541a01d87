"""Trains a tiny GPT-2 with the Hugging Face Trainer: trainer_gpt2.py VARIANT [FAULT]."""

import os

import torch
from accelerate import DistributedType, PartialState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from rig.injection import STEPS, VARIANT, report, strikes
from rig.training import RANK, WORLD_SIZE, flip_bit

ZERO_3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
}
if VARIANT == "zero3":
    import deepspeed_on_cpu

    deepspeed_on_cpu.start()

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (32, 8))]


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if strikes("flip", state.global_step):
            weight = model.transformer.h[1].mlp.c_fc.weight
            flip_bit(getattr(weight, "ds_tensor", getattr(weight, "_local_tensor", weight)), -100, 3)


arguments = TrainingArguments(
    "out",
    # Accelerate takes `use_cpu` to rule out DeepSpeed.
    use_cpu=VARIANT != "zero3",
    deepspeed=ZERO_3 if VARIANT == "zero3" else None,
    fsdp=VARIANT == "fsdp2",
    optim="adamw_torch",
    ddp_backend="gloo" if WORLD_SIZE > 1 else None,
    report_to="none",
    disable_tqdm=True,
    max_steps=STEPS,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    max_grad_norm=0.5,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    load_best_model_at_end=VARIANT == "best",
)
if VARIANT == "zero3":
    # Without a GPU, it does not look for the other ranks.
    PartialState._shared_state.update(num_processes=WORLD_SIZE, process_index=RANK, local_process_index=RANK)
if VARIANT == "fsdp2":
    # Accelerate shards only where it has found accelerators.
    PartialState._shared_state.update(distributed_type=DistributedType.MULTI_GPU)
trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:8], callbacks=[Fault()])
trainer.train(resume_from_checkpoint=os.environ.get("RESUME"))
report(
    model.parameters(),
    logged={entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry},
    norms=[entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry],
    evaluated=[entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry],
    callbacks=trainer.callback_handler.callback_list,
)
