"""The vote on reduced gradients, on real DDP. Each case is a training of its own in one job."""

from rig import run_job

CASES = """
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook as power
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from rig.training import *

    def backward(called, step):
        inputs, targets = batch(step)
        nn.functional.mse_loss(called(inputs), targets).backward()

    def train(case):
        torch.manual_seed(0)
        model = Net()
        model.spare = nn.Linear(2, 2) if case == "unused" else None
        called = nn.parallel.DistributedDataParallel(model, find_unused_parameters=case == "unused")
        if case == "zero":
            optimizer = ZeroRedundancyOptimizer(called.parameters(), torch.optim.AdamW, lr=1e-3)
        else:
            optimizer = torch.optim.AdamW(called.parameters(), lr=1e-3)
        if case == "power":
            called.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=3), power.powerSGD_hook)
        if case == "half":
            called.register_comm_hook(None, default_hooks.fp16_compress_hook)
        for step in range(8):
            optimizer.zero_grad()
            if case == "no_sync":
                with called.no_sync():
                    backward(called, 100 + step)
            backward(called, step)
            if case == "sharpness":
                nudges = [0.05 * each.grad for each in model.parameters()]
                for each, nudge in zip(model.parameters(), nudges):
                    each.data.add_(nudge)
                optimizer.zero_grad()
                backward(called, step)
                for each, nudge in zip(model.parameters(), nudges):
                    each.data.sub_(nudge)
            if case.startswith("flip") and (step, RANK) == (5, 1):
                flip_bit(model.blocks[1].fc.weight.grad, 1234, 0 if case == "flip" else 26)
            if case == "flip and clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()

    dist.init_process_group("gloo")
    for case in ("no_sync", "power", "half", "unused", "zero", "sharpness", "flip", "flip and clip"):
        train(case)
    finish()
"""


def test_only_the_flips_are_named_among_the_ways_to_reduce_gradients(tmp_path):
    job = run_job(tmp_path, CASES, ranks=2, env={"RANKWATCH_INTERVAL": 1})

    assert [
        (one.training, one.step, one.ranks, one.tensor, one.evidence["rule"]) for one in job.alarms()
    ] == [(training, 5, [0, 1], "blocks.1.fc.weight", "gradient") for training in (6, 7)]
    assert "step 5 of training 6, the reduced gradient of blocks.1.fc.weight[1234], bit 0," in job.stderr
