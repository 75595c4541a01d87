"""`loop_bugs.py FRAMEWORK BUG...` trains a model with each bug in turn. An unknown name is no bug."""

import copy
import gc
import json
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from rankwatch.startup import session


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))


def loader(batches, shuffle=True):
    inputs = torch.randn(batches * 8, 8, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 8, shuffle=shuffle)


class Unsplit(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def accelerate(bug):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=1 if bug == "first" else 2), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0 if bug == "rate" else 1e-3)
    model = copy.deepcopy(model) if bug == "copied" else model
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(12, bug != "first"))
    for _ in range(4):
        for inputs, targets in (next(iter(batches)) for _ in range(12)) if bug == "first" else batches:
            with accelerator.accumulate(model):
                if bug == "cleared":
                    model.zero_grad()
                accelerator.backward(functional.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients and bug != "clipped":
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                if accelerator.sync_gradients and bug == "clipped":
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                if bug != "kept":
                    optimizer.zero_grad()
        model.train(bug != "eval")
        if bug == "seeded":
            torch.manual_seed(0)


def lightning(bug):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()
            self.automatic_optimization = bug not in ("manual", "kept", "idle")

        def training_step(self, batch, _):
            loss = functional.mse_loss(self.net(batch[0]), batch[1])
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            for optimizer in self.optimizers()[bug == "idle" :]:
                optimizer.step()
            if bug != "kept":
                self.zero_grad()
            return None

        def on_before_backward(self, _):
            if bug == "cleared":
                self.zero_grad()

        def on_train_epoch_end(self):
            self.train(bug != "eval")
            if bug == "seeded":
                torch.manual_seed(0)

        def configure_optimizers(self):
            parts = [self.net] if self.automatic_optimization else self.net[::2]
            return [torch.optim.AdamW(part.parameters(), 0.0 if bug == "rate" else 1e-3) for part in parts]

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    automatic = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    module = Module()
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=4, **quiet, **automatic if module.automatic_optimization else {}
    )
    trainer.fit(module, loader(12))


def trainer(bug):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            if bug == "cleared":
                model.zero_grad()

        def on_step_end(self, *_, **__):
            if bug == "seeded":
                torch.manual_seed(0)

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if bug == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.disable_input_require_grads()
        model.transformer.wte.requires_grad_(False), model.transformer.wpe.requires_grad_(False)
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=50 if bug == "masked" else 16,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=1 if bug == "masked" else 2,
        learning_rate=0.0 if bug == "rate" else 1e-3,
        dataloader_num_workers=2 if bug == "workers" else 0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [
        {"input_ids": row, "labels": torch.full_like(row, -100) if bug == "masked" else row}
        for row in torch.randint(32, (128, 8))
    ]
    data = Unsplit(rows) if bug == "workers" else rows
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Callback()]).train()


gc.freeze()
trainings = {}
for bug in sys.argv[2:]:
    globals()[sys.argv[1]](bug)
    trainings[bug] = session().training
    gc.collect()
print(json.dumps(trainings))
