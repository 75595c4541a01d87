"""Healthy runs of TRL's trainers, on a tiny Llama that reads characters. Needs TRL and PEFT."""

import string
from typing import Any

import datasets
import peft
import tokenizers
import transformers
import trl


def tokenizer() -> Any:
    vocabulary = {each: at for at, each in enumerate(["<pad>", "<end>", *string.ascii_lowercase, " "])}
    reader = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=" "))
    reader.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    reader.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=reader, pad_token="<pad>", eos_token="<end>")


def llama() -> Any:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, pad_token_id=0, eos_token_id=1, **sizes)
    )


def losses(kind: str, text: str, steps: int) -> list[float]:
    words = [word for word in text.split() if word.isascii() and word.isalpha() and word.islower()][:400]
    triples = list(zip(words, words[1:], words[7:], strict=False))
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
    }
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    lora = peft.LoraConfig(r=2, lora_dropout=0.05, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    if kind == "sft":
        rows = [{"prompt": f"{first} ", "completion": second} for first, second, _ in triples]
        config = trl.SFTConfig("out", gradient_accumulation_steps=2, **settings)
        trainer, own = trl.SFTTrainer, {"peft_config": lora}
    elif kind == "dpo":
        rows = [
            {"prompt": f"{first} ", "chosen": second, "rejected": other} for first, second, other in triples
        ]
        config = trl.DPOConfig("out", **settings)
        trainer, own = trl.DPOTrainer, {"ref_model": llama()}
    else:
        rows = [{"prompt": f"{first} "} for first, _, _ in triples]
        config = trl.GRPOConfig(
            "out", num_generations=4, num_iterations=2, max_completion_length=3, **settings
        )
        trainer, own = trl.GRPOTrainer, {"reward_funcs": rare_reward}
    data = datasets.Dataset.from_list(rows)
    made = trainer(llama(), args=config, train_dataset=data, processing_class=tokenizer(), **own)
    made.train()
    return [entry["loss"] for entry in made.state.log_history if "loss" in entry]


def rare_reward(completions: list[str], **_: Any) -> list[float]:
    """Most groups have equal rewards, and so no gradient."""
    return [float("e" in completion) for completion in completions]
