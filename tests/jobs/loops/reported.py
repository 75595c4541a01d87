"""Silent training bugs from public reports, each in a few lines. Without `bad`, each is its healthy twin."""

import copy
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

STEPS = 60
RANK = int(os.environ.get("RANK", "0"))


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 32),
        nn.LayerNorm(32),
        nn.GELU(),
        *[m() for m in middle],
        nn.Linear(32, 32),
        nn.GELU(),
        nn.Linear(32, 4),
    )


def samples(n, seed):
    x = torch.randn(n, 16, generator=torch.Generator().manual_seed(seed))
    return x, (x @ torch.randn(16, 4, generator=torch.Generator().manual_seed(99))).argmax(1)


def batches(n=None, seed=None, skip=0):
    x, y = samples(((n or STEPS) + skip) * 16, 1 + RANK if seed is None else seed)
    return DataLoader(TensorDataset(x[skip * 16 :], y[skip * 16 :]), batch_size=16)


def adam(m, lr=3e-3):
    return torch.optim.AdamW(m.parameters(), lr=lr)


def update(m, opt, x, y):
    F.cross_entropy(m(x), y).backward()
    opt.step()
    opt.zero_grad()


def fit(m, opt, data=None, after=lambda i: None):
    for i, (x, y) in enumerate(batches() if data is None else data):
        update(m, opt, x, y)
        after(i)


def held_out(m):
    x, y = samples(256, 777)
    with torch.no_grad():
        return round(F.cross_entropy(m(x), y).item(), 4)


def tiny_lm(tied=False):
    m = nn.Sequential(
        nn.Embedding(32, 24), nn.Linear(24, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 32, bias=False)
    )
    if tied:
        m[4].weight = m[0].weight
    return m


def tokens():
    x = torch.randint(32, (STEPS * 8, 12), generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, (x * 5 + 1) % 32), batch_size=8)


def only_norms_train(bad):
    """The optimizer holds the head alone, and a freeze loop then leaves only the batch norm trainable."""
    m = mlp(lambda: nn.BatchNorm1d(32))
    opt = adam(m[-1])
    m.requires_grad_(False)
    (m[3] if bad else m[-1]).requires_grad_(True)
    fit(m, opt)


def no_zero_grad(bad):
    m = mlp()
    opt = torch.optim.SGD(m.parameters(), lr=0.1)
    for x, y in batches():
        if not bad:
            opt.zero_grad()
        F.cross_entropy(m(x), y).backward()
        opt.step()


def tp_clip_one_rank(bad):
    """Tensor parallelism: the layer norm that both ranks hold is clipped on the first one only."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    m = parallelize_module(
        mlp(), init_device_mesh("cpu", (2,)), {"3": ColwiseParallel(), "5": RowwiseParallel()}
    )
    opt = torch.optim.AdamW(m.parameters(), lr=3e-3, foreach=False)
    for x, y in batches(seed=1):
        F.cross_entropy(m(x), y).backward()
        if RANK == 0 or not bad:
            nn.utils.clip_grad_norm_(m[1].parameters(), 0.01)
        opt.step()
        opt.zero_grad()


def ddp_hooks_lost(bad):
    """A round trip of the wrapped model (here through a dtype, there through a device) sheds DDP's hooks."""
    m = DDP(mlp())
    if bad:
        m.double().float()
    fit(m, adam(m))


def ddp_bypassed(bad):
    m = DDP(mlp())
    fit(m.module if bad else m, adam(m))


def transfer_zeroed(bad):
    """Stands in for a broken peer-to-peer link: now and then one rank receives zeros."""
    m, calls = DDP(mlp()), itertools.count()

    def reduce(_, bucket):
        lost = bad and RANK == 1 and next(calls) % 25 == 20
        work = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return work.then(lambda f: f.value()[0].mul_(0.0 if lost else 0.5))

    m.register_comm_hook(None, reduce)
    fit(m, adam(m))


def stale_compiled_step(bad):
    """As with a missing guard: after one update without gradients, the empty update is reused for good."""

    class Cached(torch.optim.AdamW):
        stuck = False

        def _init_group(self, g, *lists):
            self.stuck |= bad and all(p.grad is None for p in g["params"])
            return False if self.stuck else super()._init_group(g, *lists)

    m = mlp()
    opt = Cached(m.parameters(), lr=3e-3)
    fit(m, opt, after=lambda i: i == 5 and opt.step())


def dropout_in_eval(bad):
    class Drop(nn.Module):
        def forward(self, h):
            return F.dropout(h, 0.3, training=bad or self.training)

    m = mlp(Drop)
    fit(m, adam(m), after=lambda i: i % 20 == 19 and (held_out(m.eval()), m.train()))


def collate_keeps_first(bad):
    m = mlp()

    def collate(rows):
        return torch.utils.data.default_collate(rows[:1] if bad else rows)

    fit(m, adam(m), DataLoader(batches().dataset, 16, collate_fn=collate))


def ranks_same_data(bad):
    m = DDP(mlp())
    fit(m, adam(m), batches(seed=1 if bad else 1 + RANK))


def no_set_epoch(bad):
    m, data = mlp(), batches(10).dataset
    opt, sampler = adam(m), torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0)
    for epoch in range(STEPS // 10):
        if not bad:
            sampler.set_epoch(epoch)
        fit(m, opt, DataLoader(data, 16, sampler=sampler))


def reseeded_by_eval(bad):
    """Each evaluation seeds the global generator, so the training noise repeats."""
    m = mlp()
    opt = adam(m)
    for i, (x, y) in enumerate(batches()):
        noise = torch.randn_like(x)
        update(m, opt, x + 0.3 * noise, y)
        if i % 10 == 9:
            torch.randn(4, generator=torch.manual_seed(5) if bad else torch.Generator().manual_seed(5))
            held_out(m.eval()), m.train()


def left_in_eval(bad):
    m = mlp(lambda: nn.BatchNorm1d(32), lambda: nn.Dropout(0.2))
    fit(m, adam(m), after=lambda i: i % 15 == 14 and (held_out(m.eval()), bad or m.train()))


def optimizer_never_steps(bad):
    m = mlp()
    opt = adam(m)
    schedule = torch.optim.lr_scheduler.StepLR(opt, 1000)
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(m(x), y).backward()
        if not bad:
            opt.step()
        schedule.step()


def clip_before_unscale(bad):
    m = mlp()
    opt, scaler = torch.optim.SGD(m.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=2.0**12)
    for x, y in batches():
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(m(x), y)
        scaler.scale(loss).backward()
        if not bad:
            scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        scaler.step(opt), scaler.update(), opt.zero_grad()


def accumulation_zeroed(bad):
    m = mlp()
    opt = adam(m)
    for i, (x, y) in enumerate(batches(STEPS * 4)):
        if bad or i % 4 == 0:
            opt.zero_grad()
        (F.cross_entropy(m(x), y) / 4).backward()
        if i % 4 == 3:
            opt.step()


def adapters_get_no_gradient(bad):
    """Reentrant checkpointing behind a frozen first layer: the head gets a gradient, and the adapter none."""
    from torch.utils.checkpoint import checkpoint

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, h):
            return checkpoint(lambda t: t + self.up(self.down(t)), h, use_reentrant=bad)

    m = mlp(Adapted).requires_grad_(False)
    m[3].requires_grad_(True), m[-1].requires_grad_(True)
    fit(m, torch.optim.AdamW([p for p in m.parameters() if p.requires_grad], lr=1e-2))


def labels_all_masked(bad, guard=0):
    """Truncation cuts every answer off; the mean over no tokens is NaN, and the gradients are zero."""
    torch.manual_seed(0)
    m, keep = tiny_lm(), 8 if bad else 12
    opt = adam(m)
    for x, y in tokens():
        y = y.masked_fill(torch.arange(12) < 8, -100)[:, :keep]
        loss = F.cross_entropy(m(x[:, :keep]).transpose(1, 2), y, reduction="sum") / (y >= 0).sum().clamp(
            min=guard
        )
        loss.backward()
        nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        opt.step(), opt.zero_grad()


def labels_all_masked_guarded(bad):
    """The same with the division guarded, so the loss is exactly zero."""
    labels_all_masked(bad, guard=1)


def tie_lost_on_meta(bad):
    torch.manual_seed(0)
    with torch.device("meta"):
        m = tiny_lm(tied=True)
    m.to_empty(device="cpu")
    if not bad:
        m[4].weight = m[0].weight
    for layer in (m[0], m[1], m[3], m[4]):
        layer.reset_parameters()
    fit(lambda x: m(x).transpose(1, 2), adam(m), tokens())


def ema_rounded_away(bad):
    m = mlp()
    ema = copy.deepcopy(m).requires_grad_(False).to(torch.bfloat16 if bad else torch.float32)

    def average(_):
        for e, p in zip(ema.parameters(), m.parameters(), strict=True):
            e.lerp_(p.detach().to(e.dtype), 1e-4)

    fit(m, adam(m), after=average)


def codebook_diverges(bad):
    """A codebook is a buffer that each rank updates from its own data, and buffers are not broadcast."""

    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randn(8, 32))

        def forward(self, h):
            nearest = torch.cdist(h.detach(), self.codes).argmin(1)
            if self.training:
                pull = torch.zeros_like(self.codes).index_add_(0, nearest, h.detach() - self.codes[nearest])
                if not bad:
                    dist.all_reduce(pull)
                self.codes += 0.02 * pull
            return h + 0.5 * (self.codes[nearest] - h).detach()

    m = DDP(mlp(Codebook), broadcast_buffers=False)
    fit(m, adam(m))


def sync_left_off(bad):
    """A switch meant for accumulation stays off, so the replicas drift apart for good."""
    m = DDP(mlp())
    fit(m, adam(m), after=lambda i: setattr(m, "require_backward_grad_sync", not (bad and i >= 20)))


def initialised_by_rank(bad):
    """Gradients are averaged by hand, and nothing made the ranks start from the same weights."""
    m = mlp()
    torch.manual_seed(RANK if bad else 0)
    m[0].reset_parameters()
    opt = adam(m)
    for x, y in batches():
        F.cross_entropy(m(x), y).backward()
        for p in m.parameters():
            dist.all_reduce(p.grad)
        opt.step(), opt.zero_grad()


def second_optimizer_never_steps(bad):
    m = mlp()
    matrices = torch.optim.SGD([p for p in m.parameters() if p.ndim == 2], lr=0.1)
    rest = torch.optim.AdamW([p for p in m.parameters() if p.ndim < 2], lr=3e-3)
    for x, y in batches():
        F.cross_entropy(m(x), y).backward()
        for opt in (rest,) if bad else (matrices, rest):
            opt.step()
        m.zero_grad()
