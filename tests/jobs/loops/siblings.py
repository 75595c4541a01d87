"""Other ways to break the same rules. Without `bad`, each is its healthy twin."""

import copy

import numpy as np
import torch
from reported import DDP, RANK, STEPS, F, adam, batches, fit, held_out, mlp, nn, samples, update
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


def reseeded_each_step_later(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(m, adam(m), batches(45), lambda i: i > 30 and torch.manual_seed(0 if bad else i))


def dropout_switched_off(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(m, adam(m), batches(45), lambda i: i == 30 and (m if bad else m[3]).eval())


def cleared_before_step_later(bad):
    m = mlp()
    opt = adam(m)
    for i, (x, y) in enumerate(batches(50)):
        F.cross_entropy(m(x), y).backward()
        if bad and i > 30:
            opt.zero_grad()
        opt.step(), opt.zero_grad()


def head_beside_the_model_never_cleared(bad):
    m, head = mlp(), nn.Linear(4, 4)
    opt = torch.optim.AdamW([*m.parameters(), *head.parameters()])
    for x, y in batches(20):
        (m if bad else opt).zero_grad()
        F.cross_entropy(head(m(x)), y).backward()
        opt.step()


def layer_in_two_optimizers(bad):
    m = mlp()
    first, second = adam(m[:4]), adam(m[3 if bad else 4 :])
    for x, y in batches(20):
        F.cross_entropy(m(x), y).backward()
        first.step(), second.step(), m.zero_grad()


def backward_never_called(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches(20):
        loss = F.cross_entropy(m(x), y)
        if not bad:
            loss.backward()
        opt.step(), opt.zero_grad()


def functional_dropout_left_in_eval(bad):
    class Noise(nn.Module):
        def forward(self, h):
            return F.dropout(h, 0.2, self.training)

    m = mlp(Noise)
    fit(m, adam(m), batches(40), lambda i: i == 24 and m.train(not bad))


def parts_of_a_batch_zeroed(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches(20):
        for part, (inputs, labels) in enumerate(zip(x.chunk(2), y.chunk(2), strict=True)):
            if bad or not part:
                opt.zero_grad()
            F.cross_entropy(m(inputs), labels).backward()
        opt.step()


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


def clipping_a_used_iterator(bad):
    m = mlp()
    trainable = filter(lambda each: each.requires_grad, m.parameters())
    trainable = trainable if bad else list(trainable)
    opt = torch.optim.AdamW(trainable)
    for x, y in batches(110):
        F.cross_entropy(m(x), y).backward()
        nn.utils.clip_grad_norm_(trainable, 1.0)
        opt.step(), opt.zero_grad()


def two_optimizers_clipped_while_scaled(bad):
    m = mlp()
    optimizers, scaler = (adam(m[:3]), adam(m[3:])), torch.amp.GradScaler("cpu")
    for x, y in batches(20):
        scaler.scale(F.cross_entropy(m(x), y)).backward()
        for opt in optimizers:
            if not bad:
                scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], 1.0)
            scaler.step(opt)
        scaler.update(), m.zero_grad()


def two_optimizers_clipped_before_backward(bad):
    m = mlp()
    first, second = adam(m[:3]), adam(m[3:])
    for x, y in batches(20):
        loss = F.cross_entropy(m(x), y)
        if bad:
            nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        loss.backward()
        first.step()
        if not bad:
            nn.utils.clip_grad_norm_(m[3:].parameters(), 1.0)
        second.step(), m.zero_grad()


def fused_and_scaled_never_cleared(bad):
    m = mlp()
    opt, scaler = torch.optim.AdamW(m.parameters(), fused=True), torch.amp.GradScaler("cpu")
    for x, y in batches(20):
        scaler.scale(F.cross_entropy(m(x), y)).backward()
        scaler.step(opt), scaler.update()
        if not bad:
            opt.zero_grad()


def long_accumulation_zeroed(bad):
    m = mlp()
    opt, scaler = adam(m), torch.amp.GradScaler("cpu")
    for i, (x, y) in enumerate(batches(48)):
        if bad or not i % 8:
            opt.zero_grad()
        scaler.scale(F.cross_entropy(m(x), y) / 8).backward()
        if i % 8 == 7:
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(m.parameters(), 0.1)
            scaler.step(opt), scaler.update()


def cleared_through_data_before_clipping(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches(20):
        F.cross_entropy(m(x), y).backward()
        for each in m.parameters() if bad else ():
            each.grad.data.zero_()
        nn.utils.clip_grad_norm_(m.parameters(), 1.0)
        opt.step(), opt.zero_grad()


def optimizer_of_another_copy(bad):
    m = mlp()
    opt = adam(m)
    fit(copy.deepcopy(m) if bad else m, opt, batches(20))


def loss_made_anew(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches(20):
        loss = F.cross_entropy(m(x), y)
        (loss.detach().requires_grad_() if bad else loss).backward()
        opt.step(), opt.zero_grad()


def left_in_eval_from_the_first_step(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(m, adam(m), batches(20), lambda i: i % 10 or (held_out(m.eval()), bad or m.train()))


def inner_model_left_in_eval_late(bad):
    m = DDP(mlp(lambda: nn.Dropout(0.2)))
    fit(m, adam(m), batches(90), lambda i: i == 75 and (held_out(m.module.eval()), bad or m.train()))


def iterator_made_each_step(bad):
    m, loader = mlp(), batches(20)
    opt, made_once = adam(m), iter(loader)
    for _ in range(20):
        update(m, opt, *next(iter(loader) if bad else made_once))


def sampled_batches_reseeded_by_eval(bad):
    """As in nanoGPT: there is no loader, and the first evaluation comes before the first update."""
    m, (x, y) = mlp(), samples(4096, 1)
    opt = adam(m)
    for step in range(30):
        if not step % 10:
            held_out(m.eval()), m.train()
            np.random.seed(0 if bad else step)
        rows = np.random.randint(len(x), size=16)
        update(m, opt, x[rows], y[rows])


def reseeded_by_rare_evaluations(bad):
    m = mlp(lambda: nn.Dropout(0.2))
    fit(
        m, adam(m), batches(250), lambda i: i % 80 == 79 and (evaluate(m), torch.manual_seed(0 if bad else i))
    )


def evaluate(m):
    held_out(m.eval()), m.train()


def warm_up_never_stepped(bad):
    m = mlp()
    opt = adam(m)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(s / 10, 1))
    fit(m, opt, batches(20), lambda _: bad or schedule.step())


def short_job_with_a_weight_of_zero(bad):
    m = mlp()
    opt = adam(m)
    for x, y in batches(20):
        (F.cross_entropy(m(x), y) * (1 // 2 if bad else 1 / 2)).backward()
        opt.step(), opt.zero_grad()


def never_cleared_from_a_late_step(bad):
    m = mlp()
    opt = adam(m)
    for i, (x, y) in enumerate(batches(270)):
        F.cross_entropy(m(x), y).backward()
        opt.step()
        if not (bad and i > 100):
            opt.zero_grad()


def sharded(bug):
    from torch.distributed.fsdp import fully_shard

    m = mlp(lambda: nn.Dropout(0.1))
    fully_shard(m[0]), fully_shard(m)
    torch.manual_seed(RANK)
    careless(m, bug)


def compiled(bug):
    careless(torch.compile(DDP(mlp(lambda: nn.Dropout(0.1))), backend="aot_eager"), bug)


def careless(m, bug):
    opt = adam(m)
    for i, (x, y) in enumerate(batches(48, seed=1 if bug == "same" else None)):
        if bug == "cleared":
            opt.zero_grad()
        F.cross_entropy(m(x), y).backward()
        if i % 3 == 2:
            nn.utils.clip_grad_norm_(m.parameters(), 1.0)
            opt.step()
            if bug != "kept":
                opt.zero_grad()
        if i == 14:
            held_out(m.eval()), m.train(bug != "eval")
