"""Real jobs at the default settings, whose one console line leads from the alarm to the cause."""

import json

import pytest
from safetensors.numpy import load_file

from rankwatch.schema.integrity import StepFlops
from rankwatch.schema.steps import StepRecord
from rig import cli, run_job
from rig.mock_agent import MockAgent

NAN = """
    from rig.small_gpt import *
    from rig.training import *

    def train(gain, prepare=lambda model: model, **options):
        torch.manual_seed(0)
        model = Gpt(**options)
        mlp = model.h[1].mlp
        called = prepare(model)
        torch.manual_seed(RANK)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(22):
            for micro_batch in range(3):
                mlp.gain.fill_(gain if (step, micro_batch, RANK) == (20, 1, WORLD_SIZE - 1) else 1)
                called(*text()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
"""


def nans_of(job):
    found = sorted(job.alarms(), key=lambda finding: finding.training)
    print(*(each.message for each in found), sep="\n")
    assert {(each.kind, each.step) for each in found} == {("non_finite", 20)}
    assert all(
        each.evidence["micro_batch"] == 1 and "Look at that rank's" not in each.message for each in found
    )
    return found


def place(finding):
    return finding.evidence["arose_in"], finding.evidence.get("block"), finding.evidence.get("module")


def test_a_nan_is_traced_to_its_module_in_both_passes_also_under_checkpointing(tmp_path):
    trainings = "for on in (False, True): train(-1, checkpoints=on); train(0, checkpoints=on)"
    found = nans_of(run_job(tmp_path, f"{NAN}\n    {trainings}"))

    assert list(map(place, found)) == [("forward", "h.1", "h.1.mlp"), ("backward", "h.1", "h.1.mlp")] * 2
    assert "in h.1.mlp of block h.1 (after its c_fc and before its c_proj)" in found[0].message
    assert "its inputs and weights were finite" in found[0].message
    assert found[0].evidence["samples"] == [{"rank": 0, "micro_batch": 1, "position": 61}]
    assert found[1].evidence["samples"] == found[0].evidence["samples"]


def test_a_nan_is_traced_on_its_own_rank(tmp_path):
    script = f"""{NAN}
    dist.init_process_group("gloo")
    train(0, lambda model: nn.parallel.DistributedDataParallel(model, broadcast_buffers=False))
    finish()
    """
    (found,) = nans_of(run_job(tmp_path, script, ranks=2))

    assert (found.ranks, place(found)) == ([1], ("backward", "h.1", "h.1.mlp"))


def test_compiled_blocks_are_named_and_a_model_compiled_whole_says_its_limit(tmp_path):
    script = f"""{NAN}
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def by_block(model):
        model.h = nn.ModuleList(torch.compile(block, backend=backend) for block in model.h)
        return model

    def in_place(model):
        for block in model.h:
            block.compile(backend=backend)
        return model

    whole = lambda model: torch.compile(model, backend=backend)
    for gain, prepare in ((-1, by_block), (-1, in_place), (-1, whole), (0, whole)):
        train(gain, prepare, layers=2)
    finish(graphs=len(graphs))
    """
    job = run_job(tmp_path, script)
    by_block, in_place, forward, backward = nans_of(job)

    assert place(by_block) == place(in_place) == ("forward", "h.1", None)
    assert place(forward) == ("forward", None, None) and "compiled whole" in forward.message
    assert place(backward) == ("backward", "h.1", "h.1.mlp") and "compiled whole" in backward.message
    assert job.result() == {"graphs": 2}


def test_a_nan_in_the_loss_between_modules_or_among_frozen_weights_is_placed(tmp_path):
    script = """
        from rig.small_gpt import *
        from rig.training import *

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(text, None)

        def train(fault, is_frozen=lambda name: False):
            model = Gpt()
            model.lm_head.weight = model.wte.weight
            for name, weight in model.named_parameters():
                weight.requires_grad_(not is_frozen(name))
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for step, batch in zip(range(22), torch.utils.data.DataLoader(Stream(), None)):
                if step == 20:
                    fault(model, batch)
                with torch.autocast("cpu"):
                    loss = model(*batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        def mask(model, batch):
            batch[1] = torch.full_like(batch[1], -100)

        def spoil(model, batch):
            model.h[1].mlp.register_forward_hook(lambda *call: call[2] * torch.nan)

        def spoil_backward(model, batch):
            model.h[1].mlp.register_full_backward_hook(lambda _, grads, __: (grads[0] * torch.nan,))

        train(mask)
        train(spoil)
        train(spoil_backward)
        train(spoil, lambda name: not name.startswith("h.2"))
        train(spoil, lambda name: ".attn." not in name)
    """
    found = sorted(run_job(tmp_path, script).alarms(), key=lambda finding: finding.training)

    print(*(each.message for each in found), sep="\n")
    assert [place(each)[:2] for each in found] == [
        ("loss", None),
        ("forward", "h.1"),
        ("backward", "h.1"),
        ("forward", "h.1"),
        ("forward", "h.1"),
    ]
    assert "after lm_head" in found[0].message and "the targets" in found[0].message
    assert all("was at position 20 of this pass over the loader" in each.message for each in found)


def test_the_samples_behind_an_outlier_are_the_suspects_own(tmp_path):
    script = """
        from rig.training import *

        _, called, optimizer = set_up()
        inputs = torch.randn(400, 8)
        targets = inputs.sum(1, keepdim=True).sin()
        targets[203] = 1e4
        rows = torch.utils.data.TensorDataset(inputs, targets)
        sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
        for batch in torch.utils.data.DataLoader(rows, 4, sampler=sampler, num_workers=1, prefetch_factor=4):
            train_step(called, optimizer, *batch)
        finish()
    """
    (found,) = run_job(tmp_path, script, ranks=2).alarms()

    print(found.message)
    assert (found.kind, found.step) == ("gradient_outlier", 25)
    assert found.evidence["samples"] == [
        {"rank": 1, "micro_batch": 0, "position": 25, "indices": [201, 203, 205, 207]}
    ]


SAMPLES = """
    from rig.training import *

    def train(spoil, workers, copies):
        model, _, optimizer = set_up()
        inputs = torch.randn(480, 8)
        targets = torch.randn(480, 1)
        order = torch.randperm(480).tolist()
        spoil(inputs, targets, order[405])
        print(json.dumps(order[404:408]))
        rows = torch.utils.data.TensorDataset(inputs, targets)
        batches = iter(torch.utils.data.DataLoader(rows, 4, sampler=order, num_workers=workers))
        ahead = next(batches)
        for _ in range(59):
            for _ in range(2):
                # As Accelerate does on a GPU: one batch ahead, and the model is given a copy.
                (x, y), ahead = [each.clone() if copies else each for each in ahead], next(batches)
                nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    train(lambda inputs, targets, at: targets[at].fill_(3000), workers=2, copies=True)
    train(lambda inputs, targets, at: inputs[at].fill_(torch.nan), workers=0, copies=False)
"""


def test_the_samples_behind_a_spike_and_a_nan_are_named_and_kept(tmp_path):
    job = run_job(tmp_path, SAMPLES, env={"RANKWATCH_KEEP_BATCHES": "1"})
    spike, nan = found = sorted(job.alarms(), key=lambda finding: finding.training)

    assert [(each.kind, each.step) for each in found] == [("spike", 50), ("non_finite", 50)]
    for finding, indices in zip(found, map(json.loads, job.stdout().splitlines()), strict=True):
        print(finding.message)
        assert finding.evidence["samples"] == [
            {"rank": 0, "micro_batch": 1, "position": 101, "indices": indices}
        ]
        assert ", ".join(map(str, indices)) in finding.message
    assert "micro-batch 1 came with a NaN or an infinity in batch.0" in nan.message
    assert load_file(job.run.path / spike.evidence["batch_files"][0])["1.batch.1"][1] == 3000


NANO_GPT = """
    import resource, time
    import rankwatch
    from torch.utils.flop_counter import FlopCounterMode
    from rig.small_gpt import *
    from rig.training import *

    def get_batch(step):
        time.sleep(0.03 * (step >= 120))
        return text()

    model = Gpt(layers=2)
    with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model(*text()).backward()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    optimizer.zero_grad()
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30), resource.RLIM_INFINITY))
    batch, leak = text(), []
    for step in range(200):
        loss = model(*batch)
        batch = get_batch(step)
        loss.backward()
        leak.append(torch.ones(250_000))
        rankwatch.log(reward=0.25)
        optimizer.step()
        optimizer.zero_grad()
    finish(flops=counter.get_total_flops())
"""


@pytest.mark.alone
def test_a_slow_fetch_and_a_leak_are_explained_and_status_shows_the_vital_signs(tmp_path):
    job = run_job(tmp_path, NANO_GPT, env={"RANKWATCH_PEAK_TFLOPS": "0.001"})
    leak, slow = sorted(job.alarms(), key=lambda finding: finding.kind)

    print(leak.message, slow.message, cli("status", job.runs).stdout, sep="\n")
    assert (slow.kind, slow.step) == ("slowdown", pytest.approx(120, abs=4))
    assert "the extra time is in train.py:9 get_batch, between the timed phases" in slow.message
    assert leak.evidence["bytes_per_step"] == pytest.approx(1e6, rel=0.2)
    assert 1000 < leak.evidence["runs_out_near_step"] < 2300
    assert job.records(StepFlops)[-1].flops == pytest.approx(job.result()["flops"], rel=0.05)
    assert {(each.samples, each.tokens) for each in job.records(StepRecord)} == {(4, 32)}
    status = json.loads(cli("status", job.runs, "--json").stdout)
    signs = status["vitals"]
    assert signs["tokens_per_second"] == pytest.approx(8 * signs["samples_per_second"])
    assert signs["utilization"] == pytest.approx(signs["flops_per_second"] / 1e9)
    assert (signs["logged"], signs["learning_rate"]) == ({"reward": 0.25}, 1e-4)
    assert signs["unattributed_line"] == "train.py:9 get_batch"
    assert status["goodput"]["seconds"]["unattributed"] > 80 * 0.03


def test_running_out_of_memory_says_that_it_had_been_growing(tmp_path):
    script = """
        import resource, time
        from rig.training import *

        model, _, optimizer = set_up()
        leak = []
        for step in range(1000):
            if step == 4:
                mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (mapped + 600_000_000, resource.RLIM_INFINITY))
            began_s = time.monotonic()
            train_step(model, optimizer, *batch(step))
            leak.append(torch.ones(2_500_000))
            # Fresh pages can get dearer on a virtual machine, which would be a real slowdown.
            time.sleep(max(began_s + 0.25 - time.monotonic(), 0))
    """
    growth, failure = found = run_job(tmp_path, script, check=False).alarms()

    print(*(each.message for each in found), sep="\n")
    assert (growth.kind, failure.kind) == ("memory_growth", "rank_failure")
    assert growth.evidence["runs_out_near_step"] == pytest.approx(failure.step, abs=15)
    assert "Its host memory had grown by 10 MB a step" in failure.message


@pytest.mark.frameworks
def test_evaluation_saves_compilation_and_a_growing_batch_are_no_slowdown(tmp_path):
    script = """
        from rig.small_gpt import *
        from rig.training import *

        model = Gpt(width=64, layers=2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for step in range(260):
            if step == 160:
                model.h[0].compile(backend="aot_eager", dynamic=False)
            rows, length = (4, 8) if step < 180 else (32, 8) if step < 220 else (32, 32)
            model(*text(rows, length)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if 60 <= step < 110:
                with torch.no_grad():
                    sum(model(*text(32)) for _ in range(8))
            elif 110 <= step < 160:
                torch.save([model.state_dict(), torch.zeros(4_000_000)], "latest.pt")
    """
    job = run_job(tmp_path, script)

    assert job.alarms() == []
    assert {each.evidence["rule"] for each in job.findings() if each.kind == "slowdown"} <= {"crowded_cpu"}


def test_the_metrics_count_the_work_in_few_calls_and_no_loader_is_kept_alive(tmp_path):
    script = """
        from torch.utils.flop_counter import FlopCounterMode
        import collections, weakref
        from rig.small_gpt import *
        from rig.training import *

        def count(frame, event, _):
            if event == "call" and "/causes/" in frame.f_code.co_filename:
                calls[-1][frame.f_code.co_name] += 1

        model, calls = Gpt(layers=4), []
        plainly = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
        with FlopCounterMode(display=False) as counter, plainly:
            Gpt(layers=4)(*text()).backward()
        optimizer = torch.optim.AdamW(model.parameters())
        rows = torch.utils.data.TensorDataset(*torch.randint(VOCABULARY, (2, 160, 8)))
        batches = iter(torch.utils.data.DataLoader(rows, 4))
        for step in range(40):
            calls.append(collections.Counter())
            sys.setprofile(count)
            model(*next(batches)).backward()
            optimizer.step()
            sys.setprofile(None)
            optimizer.zero_grad()
        assert next(batches, None) is None
        batches = weakref.ref(batches)
        usual = sorted(calls, key=collections.Counter.total)[20]
        finish(calls=usual, is_freed=batches() is None, flops=counter.get_total_flops())
    """
    with MockAgent() as agent:
        env = {"RANKWATCH_AGENT": agent.address, "RANKWATCH_PEAK_TFLOPS": 1}
        result = run_job(tmp_path, script, env=env).result()
    metrics = {
        each.name.removeprefix("rankwatch.train."): point.as_double or point.as_int
        for each in agent.metrics()
        for point in (*each.sum.data_points, *each.gauge.data_points)
    }

    assert (metrics["samples"], metrics["tokens"]) == (160, 1280)
    assert metrics["flops"] == pytest.approx(40 * result["flops"], rel=0.05)
    assert metrics["memory"] > 1e8 and 0 < metrics["utilization"] < 1
    assert result["calls"].pop("_on_return") == 4
    assert sum(result["calls"].values()) <= 10, result
    assert result["is_freed"]


SHARDED = """
    import time
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel
    from rig.small_gpt import *
    from rig.training import *

    def slow_layer(*_):
        time.sleep(0.3 * RANK)

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    (kind, where), model, mesh = sys.argv[1:], Gpt(layers=2), init_device_mesh("cpu", (2,))
    called = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
    for module in (*model.h, model) if kind == "fsdp" else ():
        fully_shard(module, mesh=mesh)
    for block in model.h if kind == "tensor" else ():
        plan = {"c_fc": parallel.ColwiseParallel(), "c_proj": parallel.RowwiseParallel()}
        parallel.parallelize_module(block.mlp, mesh, plan)
    torch.manual_seed(RANK * (kind != "tensor"))
    optimizer = torch.optim.AdamW(model.parameters())
    if where == "optimizer":
        optimizer.register_step_pre_hook(slow_layer)
    elif where == "backward":
        model.h[1].attn.register_full_backward_hook(slow_layer)
    else:
        model.h[1].attn.register_forward_hook(slow_layer)
    for step in range(26):
        called(*text()).backward()
        optimizer.step()
        optimizer.zero_grad()
    finish()
"""
SLOW = pytest.mark.frameworks


@pytest.mark.parametrize(
    ("kind", "where", "words"),
    [
        ("fsdp", "forward", "train.py:10 slow_layer, in the forward pass"),
        # The peer waits in its next forward pass, where DDP broadcasts the buffers.
        pytest.param("ddp", "optimizer", "more than peers in the optimizer", marks=SLOW),
        pytest.param("ddp", "backward", "more than peers in the backward pass", marks=SLOW),
        pytest.param("fsdp", "backward", "train.py:10 slow_layer, in the backward pass", marks=SLOW),
        pytest.param("fsdp", "optimizer", "in the optimizer", marks=SLOW),
        pytest.param("tensor", "forward", "train.py:10 slow_layer, in the forward pass", marks=SLOW),
    ],
)
@pytest.mark.alone
def test_a_slow_rank_is_told_from_those_that_wait_for_it(tmp_path, kind, where, words):
    (found,) = run_job(tmp_path, SHARDED, kind, where, ranks=2).alarms()

    print(found.message)
    assert (found.kind, found.ranks) == ("straggler", [1])
    assert words in found.message
