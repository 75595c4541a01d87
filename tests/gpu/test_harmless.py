"""On a real GPU, watching changes no bit, makes the host wait for nothing, and stays out of graphs."""

import pytest

from gpu.jobs import EVERY_STEP, EVERYTHING, NEEDS_GPU, OFF, needs_real, run_on_gpu
from rankwatch.schema.records import Coverage
from rankwatch.schema.steps import StepRecord
from rig.other_frameworks import assert_quiet

pytestmark = NEEDS_GPU

STEPS = 12
RECIPES = """
    import sys
    from torch.utils.checkpoint import checkpoint

    recipe = sys.argv[1]
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)

    class Recomputed(Net):
        def forward(self, x):
            hidden = nn.functional.dropout(self.stem(x))
            return self.head(checkpoint(self.blocks, hidden, use_reentrant=False))

    model = called = (Recomputed if recipe == "bfloat16, recomputed" else Net)(256).cuda()
    if recipe == "convolutions":
        layers = nn.Conv2d(2, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 1, 2)
        model = called = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *layers, nn.Flatten()).cuda()
        model.to(memory_format=torch.channels_last)
    elif recipe.startswith("compiled"):
        called = torch.compile(model, mode="reduce-overhead" if "graphs" in recipe else None)
    elif recipe == "DDP on NCCL":
        join_nccl()
        called = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif recipe == "FSDP2 on NCCL":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        join_nccl()
        for part in (*model.blocks, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in recipe or None)
    half = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(recipe.partition(",")[0])
    # So high that the first updates are skipped.
    scaler = torch.amp.GradScaler(init_scale=2.0**20, enabled=half is torch.float16)
    losses = []
    for step in range(12):
        inputs, targets = batch(step)
        optimizer.zero_grad()
        with torch.autocast("cuda", half, enabled=half is not None):
            loss = nn.functional.mse_loss(called(inputs).float(), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach().clone())
    with torch.no_grad():
        weights = nn.ParameterList(getattr(each, "to_local", each.detach)() for each in model.parameters())
    finish(
        weights=weights_hash(weights),
        losses=[each.item() for each in losses],
        random=[torch.rand(1).item(), torch.rand(1, device="cuda").item()],
    )
"""


@pytest.mark.parametrize(
    "recipe",
    [
        "float32",
        "float16",
        "float16, fused",
        "bfloat16, recomputed",
        "convolutions",
        pytest.param("compiled", marks=needs_real("Inductor")),
        pytest.param("compiled, with graphs", marks=needs_real("Inductor")),
        "DDP on NCCL",
        "FSDP2 on NCCL",
    ],
)
def test_training_is_bit_identical_and_quiet(tmp_path, recipe):
    job, plain = (
        run_on_gpu(tmp_path / name, RECIPES, recipe, env=env, frees_early="FSDP" in recipe)
        for name, env in (("on", EVERYTHING), ("off", OFF))
    )

    assert job.result() == plain.result()
    assert_quiet(job)
    steps = job.records(StepRecord)
    assert [record.loss for record in steps] == pytest.approx(job.result()["losses"])
    assert steps[0].skipped == recipe.startswith("float16")
    assert job.records(Coverage)[-1].checked["weights"] == STEPS


def test_the_host_runs_ahead_of_the_gpu_through_checked_steps(tmp_path):
    script = """
        model, called, optimizer = set_up(fused=True)
        torch.cuda.set_sync_debug_mode("error")
        # Loading a kernel for the first time can wait for the GPU, whoever's kernel it is.
        for step in range(8):
            train_step(called, optimizer, *batch(step))
        busy(10)
        behind = torch.cuda.Event()
        behind.record()
        for step in range(2):
            train_step(called, optimizer, *batch(step))
        finish(ahead=not behind.query())
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    """
    job = run_on_gpu(tmp_path, script, env=EVERY_STEP)

    assert job.result() == {"ahead": True}
    assert len(job.records(StepRecord)) == 10


@needs_real("graph capture")
def test_a_whole_step_is_captured_while_earlier_steps_are_exported(tmp_path):
    script = """
        import time

        model, called, optimizer = set_up(capturable=True)
        inputs, targets = batch(0)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for step in range(4):
                train_step(called, optimizer, inputs, targets)
                # What is queued from here on is read during the capture.
                busy(0.3)
        with torch.cuda.graph(graph, stream=stream):
            train_step(called, optimizer, inputs, targets)
            time.sleep(2.5)
        for step in range(8):
            graph.replay()
        train_step(called, optimizer, inputs, targets)
        finish(weights=weights_hash(model))
    """
    job = run_on_gpu(tmp_path / "on", script, env=EVERY_STEP)

    assert job.result() == run_on_gpu(tmp_path / "off", script, env=OFF).result()
    assert_quiet(job)
    assert "steps replayed from a CUDA graph" in job.records(Coverage)[-1].skipped


@needs_real("caching allocator")
def test_a_job_that_has_no_gpu_memory_to_spare_trains_on(tmp_path):
    script = """
        model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 1)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        import sys
        if sys.argv[1:]:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(int(sys.argv[1]) / total)
        for step in range(6):
            train_step(model, optimizer, *batch(step))
        finish(weights=weights_hash(model), reserved=torch.cuda.max_memory_reserved())
    """
    plain = run_on_gpu(tmp_path / "off", script, env=OFF).result()
    not_strict = {**EVERY_STEP, "RANKWATCH_STRICT": None}
    job = run_on_gpu(tmp_path / "on", script, plain["reserved"] + (4 << 20), env=not_strict)

    assert job.result()["weights"] == plain["weights"]
    assert job.alarms() == []
    coverage = job.records(Coverage)[-1]
    assert coverage.disabled == {}
    assert coverage.checked["weights"] == 6


@needs_real("context")
def test_a_cpu_job_makes_no_cuda_context(tmp_path):
    script = """
        from rig import training
        model, called, optimizer = training.set_up()
        for step in range(4):
            training.train_step(called, optimizer, *training.batch(step))
        torch.save(model.state_dict(), "model.pt")
        import rankwatch.startup
        rankwatch.startup.session().await_findings()
        finish(context=torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_on_gpu(tmp_path, script).result() == {"context": False}
