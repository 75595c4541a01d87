"""Faults in jobs on a real GPU are named as they are on the CPU."""

import pytest

from gpu.jobs import EVERY_STEP, NEEDS_GPU, needs_real, run_on_gpu, start_on_gpu
from rankwatch_agent.store.run_folder import open_run
from rig import wait_until
from rig.checkpoint_jobs import checks
from rig.simulated import summary

pytestmark = NEEDS_GPU

LOOP = """
    model, called, optimizer = set_up()
    weight = model.blocks[1].fc.weight
    for step in range(12):
        inputs, targets = batch(step)
        if (step, RANK) == (7, {rank}):
            {fault}
        train_step(called, optimizer, inputs, targets)
    torch.cuda.synchronize()
    finish()
"""


@pytest.mark.parametrize(
    ("victim", "name"),
    [("weight", "blocks.1.fc.weight"), ("optimizer.state[weight]['exp_avg']", "blocks.1.fc.weight:exp_avg")],
)
def test_a_flipped_bit_is_located(tmp_path, victim, name):
    job = run_on_gpu(tmp_path, LOOP.format(rank=0, fault=f"flip_bit({victim}, 41234, 3)"), env=EVERY_STEP)

    (finding,) = job.alarms()
    assert summary(finding)[1:] == ("critical", 7, [0], name)
    assert (finding.evidence["element"], finding.evidence["bit"]) == (41234, 3)


def test_replicas_outvote_a_flip_between_checks(tmp_path):
    script = LOOP.format(rank=2, fault="flip_bit(weight, 41234, 20)")
    job = run_on_gpu(tmp_path, script, ranks=3, env={"RANKWATCH_INTERVAL": 4})

    (finding,) = job.alarms()
    assert summary(finding) == ("replica_divergence", "critical", 8, [2], "blocks.1.fc.weight")


def test_a_nan_is_traced_to_its_rank_on_an_unchecked_step(tmp_path):
    script = LOOP.format(rank=1, fault="inputs[0, 0] = float('nan')")
    job = run_on_gpu(tmp_path, script, ranks=3, env={"RANKWATCH_INTERVAL": 4})

    (finding,) = job.alarms()
    assert summary(finding)[:4] == ("non_finite", "critical", 7, [1])


def test_replay_finds_a_flip_in_forward_and_one_in_backward(tmp_path):
    script = """
        model, called, optimizer = set_up()
        faults, library = {4: "addmm", 9: "mm"}, torch.library.Library("aten", "IMPL")
        def err_in(name):
            real = torch.library.get_kernel(f"aten::{name}", "CUDA")
            def kernel(keys, *args, **kwargs):
                result = real.call_boxed(keys, *args, **kwargs)
                if faults.get(step) == name and result.numel() >= 256:
                    flip_bit(result, 3, 9)
                    del faults[step]
                return result
            library.impl(name, kernel, "CUDA", with_keyset=True)
        err_in("addmm"), err_in("mm")
        for step in range(12):
            train_step(called, optimizer, *batch(step))
    """
    job = run_on_gpu(tmp_path, script, env={**EVERY_STEP, "RANKWATCH_REPLAY_PERCENT": 100})

    (finding,) = job.alarms()
    assert summary(finding) == ("recompute_mismatch", "critical", 4, [0], "stem")
    differences = [(each["step"], each["phase"], each["bit"]) for each in finding.evidence["differences"]]
    assert differences == [(4, "forward", 9), (9, "backward", 9)]


@needs_real("memory limit or device-side assert")
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("torch.empty(2**40, device='cuda')", "ran out of memory at"),
        ("weight[torch.full((1,), 999, device='cuda')].sum().item()", "device-side assert"),
    ],
)
def test_a_cuda_error_is_the_jobs_own_and_is_named(tmp_path, fault, words):
    script = LOOP.format(rank=0, fault=fault)
    job = run_on_gpu(tmp_path, script, env={**EVERY_STEP, "RANKWATCH_STRICT": None}, check=False)

    (finding,) = job.alarms()
    assert (finding.kind, finding.step) == ("rank_failure", 7)
    assert words in finding.message
    assert job.exit_codes == [1]
    assert "switched off" not in job.stderr


@needs_real("NCCL")
def test_a_stuck_gpu_is_a_hang_with_its_collective(tmp_path):
    script = """
        join_nccl()
        model, _, optimizer = set_up()
        called = nn.parallel.DistributedDataParallel(model)
        for step in range(12):
            if step == 7:
                busy(20)
            train_step(called, optimizer, *batch(step)).item()
        finish()
    """
    with start_on_gpu(tmp_path, script, env={"RANKWATCH_HANG_SECONDS": 6}) as job:
        wait_until(lambda: " hang: " in job.stderr or None not in job.exit_codes, "the hang")
        (finding,) = wait_until(open_run(job.runs, wait=False).findings, "the finding", 10)
        job.wait()

    assert finding.kind == "hang"
    assert "all_reduce" in finding.message


def test_saves_from_gpu_memory_are_compared_with_their_files(tmp_path):
    script = """
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import save_file

        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
        save_file(model.state_dict(), "model.safetensors")
        dcp.save(model.state_dict(), checkpoint_id="sharded")
        model.load_state_dict(torch.load("state.pt")["model"])
        train_step(called, optimizer, *batch(3))
    """
    job = run_on_gpu(tmp_path, script)

    assert job.alarms() == []
    assert {key: (one.verdict, one.compared_tensors) for key, one in checks(job).items()} == {
        ("save", "state.pt"): ("valid", 48),
        ("save", "model.safetensors"): ("valid", 12),
        ("save", "sharded"): ("valid", 12),
        ("load", "state.pt"): ("valid", 48 + 12),
    }
