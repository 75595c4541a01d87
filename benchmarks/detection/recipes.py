"""Healthy training, in the ways that people train: `python recipes.py NAME STEPS`.

Nothing here imports rankwatch. With RANK and WORLD_SIZE set, a recipe runs under DistributedDataParallel.
"""

import contextlib
import copy
import functools
import itertools
import json
import os
import pydoc_data.topics
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from cores import share_one_core
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

RANK = int(os.environ.get("RANK", "0"))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", "1"))
# Real English that every Python carries: the text behind help().
TEXT = "".join(text for _, text in sorted(pydoc_data.topics.topics.items()))

Batch = tuple[torch.Tensor, torch.Tensor]
RECIPES: dict[str, Callable[[int], Iterable[torch.Tensor]]] = {}


def recipe(train: Callable[[int], Iterable[torch.Tensor]]) -> Callable[[int], Iterable[torch.Tensor]]:
    """It takes a number of steps, and yields the loss of each."""
    RECIPES[train.__name__] = train
    return train


def points(size: int = 32) -> Iterator[Batch]:
    """Ten noisy classes, in epochs whose last batch is short."""
    random = torch.Generator().manual_seed(1 + RANK)
    centres = torch.randn(10, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(10, (40 * size + 3,), generator=random)
    inputs = centres[labels] + 2 * torch.randn(len(labels), 16, generator=random)
    while True:
        for rows in torch.randperm(len(labels), generator=random).split(size):
            yield inputs[rows], labels[rows]


def windows(tokens: torch.Tensor, size: int, length: int) -> Iterator[Batch]:
    random = torch.Generator().manual_seed(1 + RANK)
    while True:
        starts = torch.randint(len(tokens) - length - 1, (size, 1), generator=random)
        rows = tokens[starts + torch.arange(length + 1)]
        yield rows[:, :-1], rows[:, 1:]


def characters() -> Iterator[Batch]:
    return windows(torch.tensor(list(TEXT.encode("ascii", "ignore"))), size=4, length=16)


def mlp() -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 10)
    )


class Transformer(nn.Module):
    def __init__(
        self, run_layer: Callable[..., torch.Tensor] = lambda layer, *inputs: layer(*inputs)
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, 32)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(32, 128)
        self.run_layer = run_layer

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden, mask = self.embedding(tokens), nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            hidden = self.run_layer(layer, hidden, mask)
        return self.head(hidden)


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base(inputs) + self.up(self.down(inputs))


class Experts(nn.Module):
    """Each token goes to one expert. A bias that all ranks update together evens out the load."""

    def __init__(self, width: int = 32, count: int = 8) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(count))
        self.bias = nn.Buffer(torch.zeros(count))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        scores = self.router(hidden).softmax(-1)
        chosen, output = (scores + self.bias).argmax(-1), hidden.clone()
        for number, expert in enumerate(self.experts):
            if (rows := chosen == number).any():
                output[rows] += scores[rows][:, number, None] * functional.gelu(expert(hidden[rows]))
        load = chosen.flatten().bincount(minlength=len(self.experts)).float()
        if WORLD_SIZE > 1:
            dist.all_reduce(load)
        self.bias += 1e-3 * (load.mean() - load).sign()
        return output


def spread(model: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model


def loss_of(model: Callable[..., torch.Tensor], batch: Batch) -> torch.Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, -2).float(), batch[1].flatten())


def fit(
    model: Callable[..., torch.Tensor],
    optimizers: list[torch.optim.Optimizer],
    batches: Iterator[Batch],
    steps: int,
    before_update: Callable[[], object] = lambda: None,
    after_update: Callable[[], object] = lambda: None,
) -> Iterator[torch.Tensor]:
    for batch in itertools.islice(batches, steps):
        loss = loss_of(model, batch)
        loss.backward()
        before_update()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after_update()
        yield loss


def adamw(model: nn.Module, rate: float = 1e-3) -> torch.optim.Optimizer:
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate)


@recipe
def convolutions_with_batch_norm(steps: int) -> Iterator[torch.Tensor]:
    layers = [
        (nn.Conv2d(given, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for given in (1, 8)
    ]
    model = nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)), *itertools.chain(*layers), nn.Flatten(), nn.Linear(128, 10)
    )
    return fit(spread(model), [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)], points(), steps)


@recipe
def transformer_with_dropout(steps: int) -> Iterator[torch.Tensor]:
    model = Transformer()
    return fit(spread(model), [adamw(model)], characters(), steps)


@recipe
def activation_checkpointing(steps: int) -> Iterator[torch.Tensor]:
    """Both kinds in turn, with dropout, and with spectral norm, whose recomputation differs by design."""
    reentrant = itertools.cycle([True, False])
    model = Transformer(lambda *call: checkpoint(*call, use_reentrant=next(reentrant)))
    nn.utils.parametrizations.spectral_norm(model.layers[0].linear1)
    return fit(spread(model), [adamw(model)], characters(), steps)


@recipe
def loss_scaling(steps: int) -> Iterator[torch.Tensor]:
    """In fp16, from a scale that is far too high, and growing into overflows again and again."""
    model = mlp()
    called, optimizer = spread(model), adamw(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, growth_interval=20)
    for batch in itertools.islice(points(), steps):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(called, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss


@recipe
def accumulation_in_bf16(steps: int) -> Iterator[torch.Tensor]:
    model = mlp()
    called, optimizer, batches = spread(model), adamw(model), points(8)
    for _ in range(steps):
        for index in range(3):
            unsynchronised = called.no_sync() if WORLD_SIZE > 1 and index < 2 else contextlib.nullcontext()
            with unsynchronised:
                with torch.autocast("cpu"):
                    loss = loss_of(called, next(batches))
                (loss / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


@recipe
def clipping(steps: int) -> Iterator[torch.Tensor]:
    """Of the gradients, and of the weights behind autograd's back."""
    model = mlp()
    return fit(
        spread(model),
        [torch.optim.RMSprop(model.parameters(), 1e-3)],
        points(),
        steps,
        before_update=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        after_update=lambda: [each.data.clamp_(-0.25, 0.25) for each in model.parameters()],
    )


@recipe
def one_cycle(steps: int) -> Iterator[torch.Tensor]:
    """It also cycles Adam's first beta."""
    model = mlp()
    optimizer = adamw(model)
    schedule = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps + 1)
    return fit(spread(model), [optimizer], points(), steps, after_update=schedule.step)


@recipe
def warm_up_and_cosine(steps: int) -> Iterator[torch.Tensor]:
    model = Transformer()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, betas=(0.9, 0.95), fused=True)
    parts = [
        lr_scheduler.LinearLR(optimizer, 1e-6, 1, steps // 3),
        lr_scheduler.CosineAnnealingLR(optimizer, steps - steps // 3),
    ]
    schedule = lr_scheduler.SequentialLR(optimizer, parts, [steps // 3])
    return fit(spread(model), [optimizer], characters(), steps, after_update=schedule.step)


@recipe
def frozen_layers(steps: int) -> Iterator[torch.Tensor]:
    """One is frozen, and one has a learning rate of zero."""
    model = mlp()
    model[0].requires_grad_(False)
    groups = [{"params": model[3:].parameters()}, {"params": model[2].parameters(), "lr": 0.0}]
    return fit(spread(model), [torch.optim.AdamW(groups, 1e-3)], points(), steps)


@recipe
def lora(steps: int) -> Iterator[torch.Tensor]:
    model = Transformer().requires_grad_(False)
    for layer in model.layers:
        layer.linear1, layer.linear2 = LowRank(layer.linear1), LowRank(layer.linear2)
    return fit(spread(model), [adamw(model, 1e-2)], characters(), steps)


@recipe
def two_optimizers(steps: int) -> Iterator[torch.Tensor]:
    """A generative adversarial network, whose discriminator also gets the generator's gradients."""
    generator, critic = mlp(), nn.Sequential(nn.Linear(10, 32), nn.LeakyReLU(), nn.Linear(32, 1))
    optimizers = [
        torch.optim.Adam(model.parameters(), 2e-4, betas=(0.5, 0.999)) for model in (critic, generator)
    ]
    for real, _ in itertools.islice(points(), steps):
        fake = generator(torch.randn(len(real), 16))
        optimizers[0].zero_grad()
        loss = (
            functional.softplus(-critic(real[:, :10])).mean()
            + functional.softplus(critic(fake.detach())).mean()
        )
        loss.backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        optimizers[1].step()
        yield loss


@recipe
def experts_with_an_average(steps: int) -> Iterator[torch.Tensor]:
    """One optimizer for the experts and one for the rest, and a moving average of the weights."""
    model = nn.Sequential(nn.Embedding(128, 32), Experts(), nn.LayerNorm(32), nn.Linear(32, 128))
    average, experts = copy.deepcopy(model).requires_grad_(False), list(model[1].experts.parameters())
    rest = [each for name, each in model.named_parameters() if "experts" not in name]
    options = {"find_unused_parameters": True, "broadcast_buffers": False}
    called = nn.parallel.DistributedDataParallel(model, **options) if WORLD_SIZE > 1 else model

    def follow() -> None:
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.01)

    optimizers = [torch.optim.SGD(experts, 0.02, momentum=0.95), torch.optim.AdamW(rest, 3e-3)]
    return fit(called, optimizers, characters(), steps, after_update=follow)


@recipe
def sparse_embeddings(steps: int) -> Iterator[torch.Tensor]:
    model = nn.Sequential(nn.Embedding(128, 16, sparse=True), nn.Linear(16, 128))
    optimizers = [
        torch.optim.SparseAdam(model[0].parameters(), 1e-2),
        torch.optim.Adagrad(model[1].parameters(), 0.05),
    ]
    return fit(spread(model), optimizers, characters(), steps)


@recipe
def lbfgs(steps: int) -> Iterator[torch.Tensor]:
    """On one batch, until long after it has converged."""
    model, batch = mlp(), next(points(128))
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=2, history_size=5, line_search_fn="strong_wolfe"
    )

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, batch) + 1e-3 * sum(each.square().sum() for each in model.parameters())
        loss.backward()
        return loss

    return (optimizer.step(closure) for _ in range(steps))


@recipe
def compiled(steps: int) -> Iterator[torch.Tensor]:
    model = mlp()
    return fit(torch.compile(spread(model), backend="aot_eager"), [adamw(model)], points(), steps)


@recipe
def resume(steps: int) -> Iterator[torch.Tensor]:
    """It saves, trains on, goes back to the save, and at last resumes in new objects as a new job would."""
    model, batches, path = mlp(), points(), Path(f"resume-{RANK}.pt")
    called, optimizer = spread(model), adamw(model)
    for stage in range(4):
        yield from fit(called, [optimizer], batches, steps // 4)
        if stage == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
            continue
        if stage == 2:
            model = mlp()
            called, optimizer = spread(model), adamw(model)
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])


@recipe
def distilgpt2(steps: int) -> Iterator[torch.Tensor]:
    """Fine-tunes all 82 million pretrained parameters, with activation checkpointing. Needs transformers."""
    import transformers

    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT[:50_000]).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    model.gradient_checkpointing_enable()
    return fit(
        lambda inputs: model(inputs, use_cache=False).logits,
        [torch.optim.AdamW(model.parameters(), 5e-5, fused=True)],
        windows(tokens, size=1, length=48),
        steps,
        before_update=functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 1.0),
    )


def _post_training(kind: str, steps: int) -> list[torch.Tensor]:
    import post_training

    return list(torch.tensor(post_training.losses(kind, TEXT, steps)))


RECIPES |= {f"trl_{kind}": functools.partial(_post_training, kind) for kind in ("sft", "dpo", "grpo")}


def main() -> None:
    torch.manual_seed(0)
    if WORLD_SIZE > 1:
        share_one_core()
        dist.init_process_group("gloo")
    losses = [loss.item() for loss in RECIPES[sys.argv[1]](int(sys.argv[2]))]
    print(json.dumps(losses), flush=True)
    if WORLD_SIZE > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
