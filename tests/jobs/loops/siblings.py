"""Other ways to break the same rules. Without `bad`, each is its healthy twin."""

import numpy as np
import torch
from reported import DDP, RANK, STEPS, F, adam, batches, fit, held_out, mlp, nn, samples
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


def cleared_before_step(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches():
        F.cross_entropy(m(x), y).backward()
        if bad:
            opt.zero_grad(set_to_none=False)
        opt.step()
        opt.zero_grad()


def accumulation_zeroed_without_a_loader(bad):
    m = mlp()
    opt = adam(m)
    for step in range(20):
        for part in range(3):
            if bad or not part:
                opt.zero_grad()
            x, y = samples(16, 3 * step + part)
            F.cross_entropy(m(x), y).backward()
        nn.utils.clip_grad_norm_(m.parameters(), 0.1)
        opt.step()


def second_optimizer_never_cleared(bad):
    m = mlp()
    first, second = adam(m[:3]), adam(m[3:])
    for x, y in batches(20):
        F.cross_entropy(m(x), y).backward()
        nn.utils.clip_grad_norm_(m.parameters(), 0.1)
        first.step(), second.step()
        (first if bad else m).zero_grad()


def stepped_beside_the_scaler(bad):
    m = mlp()
    opt, scaler = adam(m), torch.amp.GradScaler("cpu")
    for x, y in batches(20):
        scaler.scale(F.cross_entropy(m(x), y)).backward()
        scaler.step(opt), scaler.update()
        if bad:
            opt.step()
        opt.zero_grad()


def clipped_after_the_update(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches(20):
        F.cross_entropy(m(x), y).backward()
        if bad:
            opt.step()
        nn.utils.clip_grad_value_(m.parameters(), clip_value=0.01)
        if not bad:
            opt.step()
        opt.zero_grad()


def left_in_eval_late(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(m, adam(m), batches(130), lambda i: i == 99 and (held_out(m.eval()), bad or m.train()))


def evaluated_in_train_mode(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(m, adam(m), batches(20), lambda i: i == 9 and (held_out(m.train(bad)), m.train()))


def detached_on_the_way(bad):
    class Cut(nn.Module):
        def forward(self, h):
            return h.detach() if bad else h

    m = mlp(Cut)
    fit(m, adam(m), batches(20))


def schedule_ends_early(bad):
    m = mlp()
    opt = adam(m)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: max(1 - s / (80 if bad else 120), 0))
    fit(m, opt, batches(130), lambda _: schedule.step())


def reseeded_each_step(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(m, adam(m), batches(20), lambda i: torch.manual_seed(0 if bad else i))


def reseeded_each_epoch(bad):
    m, data = mlp(), batches(30).dataset
    opt, generator = adam(m), torch.Generator()
    for epoch in range(5):
        generator.manual_seed(0 if bad else epoch)
        fit(m, opt, DataLoader(data, 16, shuffle=True, generator=generator))


def workers_not_sharded(bad):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*samples(160, 1 if bad else get_worker_info().id), strict=True)

    m = mlp()
    fit(m, adam(m), DataLoader(Stream(), 16, num_workers=2))


def workers_share_a_generator(bad):
    class Noisy(Dataset):
        x, y = samples(320, 1)
        random = np.random.RandomState(0)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index], self.y[index], (self.random if bad else np.random).randn(16).astype("f4")

    m = mlp()
    fit(m, adam(m), ((x + noise, y) for x, y, noise in DataLoader(Noisy(), 16, num_workers=2)))


def index_wraps_around(bad):
    x, y = samples(480, 1)
    m = mlp()
    fit(m, adam(m), DataLoader([(x[i % 80 if bad else i], y[i % 80 if bad else i]) for i in range(480)], 16))


def ranks_reseeded_alike(bad):
    m = DDP(mlp(lambda: nn.Dropout(0.2)))
    torch.manual_seed(RANK)
    fit(m, adam(m), batches(20), lambda i: i == 9 and torch.manual_seed(7 if bad else 7 + RANK))


def rate_differs_by_hand(bad):
    m = mlp()
    opt = adam(m)
    for step, (x, y) in enumerate(batches(STEPS // 3)):
        F.cross_entropy(m(x), y).backward()
        for each in m.parameters():
            torch.distributed.all_reduce(each.grad)
        if step == 1 and (RANK == 0 or not bad):
            opt.param_groups[0]["lr"] /= 2
        opt.step(), opt.zero_grad()
