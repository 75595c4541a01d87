"""Loops that look like one of the bugs, and are meant."""

import contextlib
import copy

import torch
import torch.distributed as dist
from reported import DDP, RANK, F, adam, batches, fit, held_out, mlp, nn, samples, update
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 30


def gan():
    """The critic makes two updates for each of the generator's, and neither is shielded from the other."""
    generator, critic = (
        mlp(lambda: nn.Dropout(0.1)),
        nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)),
    )
    for_generator, for_critic = adam(generator), adam(critic)
    for step, (x, _) in enumerate(batches(2 * STEPS)):
        for_critic.zero_grad()
        F.softplus(-critic(x[:, :4])).mean().backward()
        F.softplus(critic(generator(torch.randn(16, 16)))).mean().backward()
        for_critic.step()
        if step % 2:
            for_generator.zero_grad()
            F.softplus(-critic(generator(torch.randn(16, 16)))).mean().backward()
            for_generator.step()


def sharpness_aware():
    m = mlp()
    opt = adam(m)
    for x, y in batches(STEPS):
        F.cross_entropy(m(x[:8]), y[:8]).backward()
        nudges = [0.05 * each.grad for each in m.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(m.parameters()), nudges)
        opt.zero_grad()
        F.cross_entropy(m(x), y).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(m.parameters()), nudges)
        opt.step(), opt.zero_grad()


def adversarial():
    m = mlp(lambda: nn.BatchNorm1d(32))
    opt = adam(m)
    for x, y in batches(STEPS):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            F.cross_entropy(m.eval()(x + delta), y).backward()
            delta.data += 0.01 * delta.grad.sign()
        opt.zero_grad()
        update(m.train(), opt, x + delta.detach(), y)


def own_accumulator():
    m = mlp()
    opt, sums = adam(m), [torch.zeros_like(each) for each in m.parameters()]
    for step, (x, y) in enumerate(batches(2 * STEPS)):
        F.cross_entropy(m(x), y).backward()
        for each, total in zip(m.parameters(), sums, strict=True):
            total += each.grad
            each.grad = total.clone() if step % 2 else None
        if step % 2:
            opt.step(), opt.zero_grad(), torch._foreach_zero_(sums)


def cleared_through_data():
    m = mlp()
    opt = adam(m)
    for x, y in batches(STEPS):
        F.cross_entropy(m(x), y).backward()
        opt.step()
        nn.utils.clip_grad_norm_(m.parameters(), float("inf"))
        for each in m.parameters():
            each.grad.data.zero_()


def limit_times_scale():
    m = mlp()
    opt, scaler = adam(m), torch.amp.GradScaler("cpu")
    for x, y in batches(STEPS):
        scaler.scale(F.cross_entropy(m(x), y)).backward()
        nn.utils.clip_grad_norm_(m.parameters(), scaler.get_scale())
        scaler.step(opt), scaler.update(), opt.zero_grad()


def reused_rollouts():
    m = mlp()
    opt = adam(m)
    for rollout in range(3):
        x, _ = samples(64, rollout)
        with torch.no_grad():
            actions = torch.distributions.Categorical(logits=m(x)).sample()
        for _ in range(4):
            fit(m, opt, DataLoader(TensorDataset(x, actions), 16))


def mostly_equal_rewards():
    """As in GRPO: the loss is zero on every step, and the gradients are on most."""
    m = mlp()
    opt = adam(m)
    for step, (x, _) in enumerate(batches(120)):
        chosen = m(x[:2]).log_softmax(1)[:, 0]
        advantages = torch.tensor([1.0, -1.0]) * (step in (30, 33, 100))
        (-(chosen - chosen.detach()).exp() * advantages).mean().backward()
        nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        opt.step(), opt.zero_grad()


def full_batch():
    m = mlp()
    opt, loader = adam(m), DataLoader(batches(4).dataset, 256)
    for _ in range(STEPS):
        fit(m, opt, loader)


def unshuffled_epochs():
    m, data = mlp(lambda: nn.Dropout(0.1)), batches(6).dataset
    opt, loader = adam(m), DataLoader(data, 16, sampler=DistributedSampler(data, 1, 0, shuffle=False))
    validation = DataLoader(data, 16, sampler=DistributedSampler(data, 1, 0))
    for _ in range(5):
        fit(m.train(), opt, loader)
        for _ in validation:
            held_out(m.eval())


def seeded_by_index():
    class Made(torch.utils.data.Dataset):
        def __len__(self):
            return 96

        def __getitem__(self, index):
            torch.manual_seed(index)
            return torch.randn(16), index % 4

    m = mlp()
    opt = adam(m)
    for _ in range(5):
        fit(m, opt, DataLoader(Made(), 16))


def unused_parts():
    """A head that runs and is not in the loss, an expert that gets no tokens, and a trunk under no_grad."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head, self.pooler = nn.Linear(16, 16), nn.Linear(16, 4), nn.Linear(16, 4)
            self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

        def forward(self, x):
            with torch.no_grad():
                x = self.trunk(x)
            return checkpoint(self.heads, self.experts[0](x), use_reentrant=True)[0]

        def heads(self, h):
            return self.head(h), self.pooler(h).detach()

    m = Model()
    fit(m, adam(m), batches(STEPS))


def frozen_on_the_way():
    m = mlp(lambda: nn.BatchNorm1d(32))
    opt = torch.optim.AdamW([{"params": m[:2].parameters(), "lr": 0.0}, {"params": m[2:].parameters()}])
    fit(m, opt, batches(), lambda i: i == 5 and m[3:5].requires_grad_(False).eval())


def a_new_stage():
    """Both optimizers are made at the start, and the first stage runs in eval mode throughout."""
    m = mlp(lambda: nn.Dropout(0.1))
    first, second = adam(m), torch.optim.SGD(m.parameters(), 0.01)
    fit(m.eval(), first, batches(STEPS))
    fit(m.train(), second, batches(STEPS))


def fisher_information_first():
    m = mlp()
    opt = adam(m)
    for x, y in batches(40):
        F.cross_entropy(m(x), y).backward()
        m.zero_grad()
    fit(m, opt, batches(STEPS))


def frozen_reference_copy():
    m = mlp()
    reference = copy.deepcopy(m).requires_grad_(False).half()
    fit(m, adam(m), batches(40), lambda _: reference[0].weight.sum())


def one_synthetic_batch():
    m = mlp(lambda: nn.Dropout(0.1))
    m = DDP(m) if dist.is_initialized() else m
    x, y = samples(16, 0)
    loader = DataLoader(TensorDataset(x.repeat(STEPS, 1), y.repeat(STEPS)), 16)
    fit(m, adam(m), loader, lambda _: torch.manual_seed(0))


def local_sgd_by_hand():
    m = DDP(mlp())
    opt = adam(m)
    for step, (x, y) in enumerate(batches(50)):
        with m.no_sync():
            update(m, opt, x, y)
        for each in m.parameters() if step == 24 else ():
            with torch.no_grad():
                dist.all_reduce(each.div_(2))


def local_sgd_with_an_averager():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    m = DDP(mlp())
    opt, averager = adam(m), PeriodicModelAverager(period=100)
    with m.no_sync():
        for x, y in batches(STEPS):
            F.cross_entropy(m(x), y).backward()
            opt.step(), averager.average_parameters(m.parameters()), opt.zero_grad()


def accumulation_with_own_statistics():
    m = DDP(mlp(lambda: nn.BatchNorm1d(32)), broadcast_buffers=False)
    opt = adam(m)
    for step, (x, y) in enumerate(batches()):
        with contextlib.nullcontext() if step % 2 else m.no_sync():
            F.cross_entropy(m(x), y).backward()
        if step % 2:
            opt.step(), opt.zero_grad()


def an_ensemble():
    """Each rank trains its own model on the same data."""
    m = mlp()
    torch.manual_seed(RANK)
    m[0].reset_parameters()
    fit(m, adam(m), batches(STEPS, seed=1))


def encoder_shared_by_two_losses():
    m = mlp()
    first, second = adam(m[:4]), adam(m)
    for x, y in batches(STEPS):
        m[:4](x).square().mean().backward()
        first.step(), first.zero_grad(set_to_none=False)
        update(m, second, x, y)


def attack_through_a_hidden_layer():
    m, hidden = mlp(), []
    opt = adam(m)
    m[0].register_forward_hook(lambda _, __, output: output.retain_grad() or hidden.insert(0, output))
    for x, y in batches(STEPS):
        F.cross_entropy(m(x), y).backward()
        opt.zero_grad()
        update(m, opt, x + 0.01 * (hidden[0].grad @ m[0].weight.detach()).sign(), y)


def trials_of_one_model():
    """Each begins from the same weights and the same seed."""
    m, data = mlp(lambda: nn.Dropout(0.1)), batches(6).dataset
    start = copy.deepcopy(m.state_dict())
    for rate in (1e-2, 3e-3, 1e-3, 3e-4):
        m.load_state_dict(start)
        torch.manual_seed(0)
        fit(m, adam(m, rate), DataLoader(data, 16, shuffle=True))


def workers_with_labels_in_turn():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            x, _ = samples(160, torch.utils.data.get_worker_info().id)
            return ((row, at // 3 % 4) for at, row in enumerate(x))

    m = mlp()
    fit(m, adam(m), DataLoader(Stream(), 16, num_workers=2))


def policy_with_late_rewards():
    """Rollouts on each step, no reward for the first 55, and a loss that is zero throughout."""
    m = mlp()
    opt = adam(m)
    for step, (x, _) in enumerate(batches(110)):
        with torch.no_grad():
            old = m(x[:2]).log_softmax(1)[:, 0]
        advantages = torch.tensor([1.0, -1.0]) * (step == 55)
        (-(m(x[:2]).log_softmax(1)[:, 0] - old).exp() * advantages).mean().backward()
        opt.step(), opt.zero_grad()


def end_of_a_decay():
    m = mlp()
    opt = adam(m)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: max(1 - step / 45, 0))
    fit(m, opt, batches(), lambda _: schedule.step())


def fine_tune_of_the_head():
    """A new head and a new optimizer, on a trunk that is frozen and in eval mode."""
    m = mlp(lambda: nn.Dropout(0.1))
    fit(m, adam(m), batches(12))
    m.requires_grad_(False).eval()
    m[-1] = nn.Linear(32, 4)
    fit(m, adam(m[-1]), batches(STEPS))


def fixed_batch_beside_the_loader():
    m, clean = mlp(), batches(4, seed=7)
    opt = adam(m)
    for x, y in zip(*(each.split(16) for each in samples(16 * STEPS, 1)), strict=True):
        other, labels = next(iter(clean))
        update(m, opt, torch.cat([x, other]), torch.cat([y, labels]))


def full_batch_by_next():
    m, loader = mlp(), DataLoader(batches(4).dataset, 256)
    opt = adam(m)
    for _ in range(STEPS):
        update(m, opt, *next(iter(loader)))


def master_weights():
    m = mlp()
    masters = [each.detach().double().requires_grad_() for each in m.parameters()]
    opt = torch.optim.AdamW(masters)
    for x, y in batches(STEPS):
        F.cross_entropy(m(x), y).backward()
        for master, each in zip(masters, m.parameters(), strict=True):
            master.grad, each.grad = each.grad.double(), None
        opt.step(), opt.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(list(m.parameters()), masters)


def seeded_alike_each_epoch():
    """One rank's samples put the streams apart by chance, and each epoch's seed joins them again."""
    m = DDP(mlp(lambda: nn.Dropout(0.1)))
    opt = adam(m)
    for epoch in range(3):
        torch.manual_seed(epoch)
        if RANK == 0 and not epoch:
            torch.randn(4)
        fit(m, opt, batches(8, skip=8 * epoch))
