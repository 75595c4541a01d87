"""Incidents in a small Llama under the Trainer, and in Lightning: causes.py FRAMEWORK."""

import sys

import torch

ROWS, MARKED, MARK = 180, 133, 31


def texts():
    tokens = torch.randint(MARK, (ROWS, 8), generator=torch.Generator().manual_seed(0))
    tokens[MARKED, 0] = MARK
    return tokens


def llama(pass_name, **options):
    """The marked sample makes a NaN in the second block's MLP."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes)).to(**options)
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.append(MARK in given[0]))

    def spoil(_module, _given, output):
        floor = 1.0 if not seen[-1] else -1.0 if pass_name == "forward" else 0.0
        return output * torch.sqrt(output * 0 + floor)

    model.model.layers[1].mlp.act_fn.register_forward_hook(spoil)
    return model


def trainer(model, **options):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        save_strategy="no",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        logging_steps=5,
        **options,
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in texts()]
    Trainer(model, arguments, train_dataset=rows).train()


def lightning(model):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.llama = model

        def training_step(self, batch, _):
            self.log("reward", 0.25)
            return self.llama(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    fitting = pl.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=3, log_every_n_steps=5, **quiet
    )
    fitting.fit(Module(), torch.utils.data.DataLoader(texts(), 2, shuffle=True, num_workers=1))


torch.manual_seed(0)
if sys.argv[1] == "trainer":
    trainer(llama("forward"), dataloader_num_workers=2)
    trainer(llama("backward"))
    trainer(llama("forward", dtype=torch.bfloat16), gradient_checkpointing=True)
else:
    lightning(llama("forward"))
