"""The layer profile and Chrome traces of real jobs."""

import json
import statistics

import pytest

from rankwatch.schema.layers import LayerProfile
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.balance.measured import measured_pipeline, profiled_costs
from rankwatch_agent.balance.request import file_costs
from rankwatch_agent.balance.timeline import LayerNames
from rig import cli, run_job

MODEL = """
    import sys, time
    from rig.training import *
    from torch.utils.checkpoint import checkpoint

    class Slow(torch.autograd.Function):
        # Sleeping stands in for work that takes at least a known time on any machine.
        @staticmethod
        def forward(context, x, seconds):
            time.sleep(seconds[0])
            context.seconds = seconds
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            time.sleep(context.seconds[1])
            return gradient, None

    class Layer(nn.Module):
        def __init__(self, *seconds):
            super().__init__()
            self.up, self.down, self.seconds = nn.Linear(32, 64, False), nn.Linear(64, 32, False), seconds

        def forward(self, x):
            return x + self.down(self.up(Slow.apply(x, self.seconds)).relu())

    class Model(nn.Module):
        def __init__(self, kept=range(4)):
            super().__init__()
            self.embed = nn.Linear(8, 32, False) if 0 in kept else nn.Identity()
            seconds = [(0, 0), (0, 0), (0.1, 0), (0, 0.1)]
            self.blocks = nn.ModuleDict({str(index): Layer(*seconds[index]) for index in kept})
            self.output = nn.Linear(32, 1, False) if 3 in kept else nn.Identity()

        def forward(self, x):
            x = self.embed(x)
            for block in self.blocks.values():
                x = checkpoint(block, x, use_reentrant=False) if "again" in sys.argv else block(x)
            return self.output(x)

    torch.manual_seed(0)
"""
SINGLE = (
    MODEL
    + """
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    # A module that is imported under the profiler gets a garbled name, which can break the trace's JSON.
    if "trace" in sys.argv:
        with torch.profiler.profile():
            spare = Model()
            train_step(spare, torch.optim.SGD(spare.parameters(), lr=0.1), *batch(0))
    with torch.profiler.profile(with_stack="trace" in sys.argv) as profiler:
        for step in range(6):
            train_step(model, optimizer, *batch(step))
    profiler.export_chrome_trace("trace.json")
    finish(weights=weights_hash(model))
"""
)
PIPELINE = (
    MODEL
    + """
    from torch.distributed import pipelining

    dist.init_process_group("gloo")
    count = int(sys.argv[1])
    size, cpu = 4 // count, torch.device("cpu")
    chunks = {index: Model(range(4)[index * size :][:size]) for index in range(RANK, count, 2)}
    stages = [pipelining.PipelineStage(chunk, index, count, cpu) for index, chunk in chunks.items()]
    if count == 2:
        schedule = pipelining.Schedule1F1B(stages[0], 2, loss_fn=nn.functional.mse_loss)
    else:
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD([each for chunk in chunks.values() for each in chunk.parameters()], lr=0.1)
    for step in range(5):
        inputs, targets = batch(step)
        optimizer.zero_grad()
        schedule.step(target=targets) if RANK else schedule.step(inputs)
        optimizer.step()
    finish()
"""
)
PROFILED = {"RANKWATCH_PROFILE": 1}


def assert_the_slow_layers_are_found(body):
    assert len(body) == 4
    assert body[2].forward >= 100 and body[3].backward >= 100
    assert body[2].forward == max(layer.forward for layer in body)
    assert body[3].backward == max(layer.backward for layer in body)


def test_the_profile_gives_each_layers_time_and_exact_memory_and_changes_no_bit(tmp_path):
    job = run_job(tmp_path / "on", SINGLE, env=PROFILED)
    unwatched = run_job(tmp_path / "off", SINGLE, "trace", env={"RANKWATCH": None})

    (chunk,) = job.records(LayerProfile)[-1].chunks
    # Weights, gradients and momentum; the inputs of the two products, for 16 rows of float32.
    assert [
        (cost.name, cost.parameter_bytes, cost.activation_bytes, cost.input_bytes) for cost in chunk.body
    ] == [(f"blocks.{index}", 3 * 4096 * 4, 16 * (32 + 64) * 4, 16 * 32 * 4) for index in range(4)]
    assert (chunk.head.parameter_bytes, chunk.tail.parameter_bytes) == (3 * 256 * 4, 3 * 32 * 4)
    assert (chunk.head.activation_bytes, chunk.tail.activation_bytes) == (16 * 8 * 4, 16 * (32 + 1 + 1) * 4)
    assert_the_slow_layers_are_found(profiled_costs(job.run).body)
    assert job.result() == unwatched.result()

    traced = file_costs(unwatched.folder / "trace.json", LayerNames([], ["nn.Module: Layer"], []), None)
    assert_the_slow_layers_are_found(traced.body)


def test_waiting_for_another_replica_is_no_layers_time(tmp_path):
    script = """
        import time
        from rig.training import *

        _, called, optimizer = set_up()
        for step in range(6):
            loss = called(batch(step)[0]).sum()
            time.sleep(0.3 * RANK)
            loss.backward()
            optimizer.step()
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env=PROFILED)

    waited = statistics.median(step.seconds["backward"] for step in job.records(StepRecord))
    assert profiled_costs(job.run).head.backward / 1000 < waited / 2


def test_a_job_that_recomputes_is_told_so(tmp_path):
    costs = profiled_costs(run_job(tmp_path, SINGLE, "again", env=PROFILED).run)

    assert any("recomputed" in note for note in costs.notes)


def test_without_the_profile_the_command_says_how_to_get_one(tmp_path):
    job = run_job(tmp_path, SINGLE)

    done = cli("balance", job.run.path, "--stages", 2, "--micro-batches", 2)

    assert done.returncode == 2
    assert "RANKWATCH_PROFILE=1" in done.stderr


@pytest.mark.parametrize("chunks", [2, 4])
def test_a_pipeline_reports_its_stages_and_gets_a_better_split(tmp_path, chunks):
    job = run_job(tmp_path, PIPELINE, chunks, ranks=2, env=PROFILED)

    costs, measured = profiled_costs(job.run), measured_pipeline(job.run)

    assert job.alarms() == []
    assert [layer.name for layer in costs.body] == [f"blocks.{index}" for index in range(4)]
    assert_the_slow_layers_are_found(costs.body)
    assert measured.stage_times[1] >= (400 if chunks == 2 else 200)
    assert 0 < measured.bubble < 1
    if chunks == 2:
        plan = json.loads(cli("balance", job.run.path, "--micro-batches", 8, "--json").stdout)
        assert (plan["layers"], plan["torch"]["split_spec"]) == ([[3, 1]], {"blocks.3": "BEGINNING"})
        assert plan["measured"]["bubble"] == measured.bubble
