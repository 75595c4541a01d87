"""Saves a tiny GPT-2 through Trainer, and the result again in shards."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2))
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
for folder, only_model in (("weights_only", True), ("full", False)):
    arguments = TrainingArguments(
        folder, max_steps=2, save_steps=1, save_only_model=only_model, use_cpu=True, report_to="none"
    )
    Trainer(model, arguments, train_dataset=data).train()
model.save_pretrained("sharded", max_shard_size="10KB")
