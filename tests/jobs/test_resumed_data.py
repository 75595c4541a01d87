"""Real resumes at the default settings: which repeated batches and random streams are a loss."""

from rig import run_job

JOBS = """
    import os, sys, torch
    from torch import nn
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset

    IS_RESUMED, RANK = sys.argv[1] == "resumed", int(os.environ.get("RANK", 0))
    X = torch.randn(80, 8, generator=torch.Generator().manual_seed(1 + RANK))

    def begin(name, dropout=0.0, seed=0, wrap=lambda model: model):
        torch.manual_seed(seed)
        model = wrap(nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Linear(8, 1)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 + 1e-6 * sum(name.encode()))
        saved = torch.load(name) if IS_RESUMED else None
        if saved:
            model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])

        def update(x):
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

        def save():
            if not IS_RESUMED:
                states = [torch.get_rng_state()] * int(os.environ.get("WORLD_SIZE", 1))
                if len(states) > 1:
                    torch.distributed.all_gather_object(states, states[0])
                if RANK == 0:
                    torch.save([model.state_dict(), optimizer.state_dict(), states], name)

        return model, update, save, saved and saved[2]
"""


def rules_after_a_resume(folder, body, **options):
    assert run_job(folder, JOBS + body, "first", env={"RANKWATCH_RUN_ID": "a"}, **options).alarms() == []
    job = run_job(folder, JOBS + body, "resumed", env={"RANKWATCH_RUN_ID": "b"}, **options)
    return {one.training: one.evidence.get("rules") or [one.evidence["rule"]] for one in job.alarms()}


def test_a_whole_unshuffled_epoch_may_come_again_and_sampled_or_unfinished_ones_may_not(tmp_path):
    body = """
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X)

    def epoch(name, loader, saves_at=None):
        _, update, save, _ = begin(name)
        for step, (x,) in enumerate(loader, 1):
            update(x)
            if step == saves_at:
                return save()
        save()

    def sampled(name, restores):
        model, update, save, states = begin(name)
        if states and restores:
            torch.set_rng_state(states[0])
        get_batch = lambda: X[torch.randint(len(X), (4,))]
        for step in range(20):
            if not step % 10:
                with torch.no_grad():
                    model(get_batch())
            update(get_batch())
        save()

    epoch("whole", DataLoader(TensorDataset(X), 4))
    epoch("saved-on-the-last-step", DataLoader(list(zip(X)), 4), saves_at=20)
    epoch("stream", DataLoader(Stream(), 4))
    sampled("sampled-and-restored", restores=True)
    epoch("half", DataLoader(TensorDataset(X), 4), saves_at=10)
    epoch("shuffled", DataLoader(TensorDataset(X), 4, shuffle=True))
    sampled("sampled", restores=False)
    """
    assert rules_after_a_resume(tmp_path, body) == {
        4: ["data_repeated"],
        5: ["data_repeated"],
        6: ["data_repeated", "random_stream_repeated"],
    }


def test_ranks_that_all_load_one_ranks_random_state_come_to_share_a_stream(tmp_path):
    body = """
    torch.distributed.init_process_group("gloo")
    for name, seed, whose in [("own", RANK, RANK), ("alike", 0, 0), ("first", RANK, 0)]:
        _, update, save, states = begin(name, 0.5, seed, nn.parallel.DistributedDataParallel)
        if states:
            torch.set_rng_state(states[whose])
        for x in X.split(4)[10 * IS_RESUMED :][:10]:
            update(x)
        save()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    """
    assert rules_after_a_resume(tmp_path, body, ranks=2) == {2: ["shared_random_stream"]}
