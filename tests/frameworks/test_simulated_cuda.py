"""Jobs on the simulated CUDA device: what watching costs there, and what is left when the device fails."""

import textwrap

import pytest

from rankwatch.schema.hardware import DeviceError
from rankwatch.schema.integrity import LOCAL_GRADIENT
from rankwatch.schema.liveness import RankPause
from rankwatch.schema.records import Coverage
from rankwatch.schema.steps import GRADIENTS, STATE, WEIGHTS, StepRecord
from rankwatch_agent.store.run_folder import open_run
from rig import Job, run_job, wait_until
from rig.other_frameworks import EVERY_STEP, assert_quiet, measured
from rig.simulated import summary
from rig.simulated_cuda import ON_THE_DEVICE

pytestmark = pytest.mark.frameworks

HEAD = "from rig.simulated_cuda import device\nfrom gpu.training import *\n"


def run(folder, body, *args, **options):
    return run_job(folder, HEAD + textwrap.dedent(body), *args, **ON_THE_DEVICE, **options)


# Counts what the device is given while a probe of rows 1 to 3 runs, and while the hooks of backward do.
COUNTED = """
    import collections, sys
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed import fake_pg
    from rankwatch.frameworks.torch.held_gradients import HeldGradients
    from rankwatch.probes import gradients, weights

    spent = collections.defaultdict(collections.Counter)

    def count(owner, name, account):
        def counted(*arguments, original=getattr(owner, name)):
            before = device.counts()
            result = original(*arguments)
            spent[account].update({key: value - before[key] for key, value in device.counts().items()})
            return result
        setattr(owner, name, counted)

    count(weights, "_record", "rows")
    count(gradients, "read_later", "rows")
    count(sys.modules["rankwatch.frameworks.torch.source"].TorchSource, "read_gradients", "rows")
    count(HeldGradients, "_read", "unreduced")

    class Scale(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            self.weights = nn.ParameterList(torch.ones(8, dtype=dtype) for _ in range(int(sys.argv[1]) // 3))

        def forward(self, x):
            return x * torch.stack(list(self.weights)).mean(0).float()

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    model = nn.Sequential(*map(Scale, (torch.float32, torch.bfloat16, torch.float32))).cuda()
    for part in (*model, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(4):
        spent.clear()
        model(batch(step)[0]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    finish(**spent, races=device.races())
"""


def test_launches_and_copies_do_not_grow_with_the_number_of_tensors(tmp_path):
    env = {**EVERY_STEP, "MASTER_ADDR": "127.0.0.1"}
    few, many = (run(tmp_path / str(tensors), COUNTED, tensors, env=env) for tensors in (6, 291))
    rows, unreduced = many.result()["rows"], many.result()["unreduced"]

    assert {len(table) for scope, table in measured(many, 3).items() if "state" not in scope} >= {291}
    assert len(measured(many, 3)[LOCAL_GRADIENT]) == 291
    assert 0 < rows["launches"] == few.result()["rows"]["launches"] <= 20
    assert rows["copies"] <= 10
    assert 0 < unreduced["launches"] <= 3
    assert unreduced["copies"] <= 2
    assert unreduced["events"] <= 4
    assert rows["syncs"] == unreduced["syncs"] == 0
    # FSDP frees its gradients early, and orders their stream only before it next uses that.
    assert [race for race in many.result()["races"] if not race.startswith("free")] == []


@pytest.mark.alone
def test_a_host_that_runs_ahead_is_planned_by_the_devices_time(tmp_path):
    """Steps take the device 200 ms, and the host waits for it on every tenth."""
    script = """
        model, called, optimizer = set_up(fused=True)
        for step in range(50):
            device.occupy(0.2)
            loss = train_step(called, optimizer, *batch(step))
            if step % 10 == 0:
                loss.item()
        torch.cuda.synchronize()
    """
    job = run(tmp_path, script)

    assert_quiet(job)
    steps = job.records(StepRecord)[25:]
    for work in (WEIGHTS, STATE, GRADIENTS):
        assert [record.planned(work) for record in steps] == [True] * 25, work
    assert min(record.end_ns - record.start_ns for record in steps) > 0.19e9


def test_at_the_defaults_nothing_waits_for_the_device_or_races_with_the_job(tmp_path):
    """A loop with all that the rules and the search for causes look at. It ends in a NaN."""
    script = """
        import copy, rankwatch
        from torch.utils.checkpoint import checkpoint

        class Recomputed(nn.Sequential):
            def forward(self, tokens):
                hidden = self[3](self[2](self[1](self[0](tokens))))
                return checkpoint(self[4], hidden, use_reentrant=False)

        torch.manual_seed(0)
        layers = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 64)
        model = Recomputed(nn.Embedding(64, 32), *layers).cuda()
        average = copy.deepcopy(model).requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        loader = torch.utils.data.DataLoader(torch.randint(64, (640,)), 16, shuffle=True)
        before = device.counts()["syncs"]
        torch.cuda.set_sync_debug_mode("error")
        for epoch in range(2):
            model.train()
            for number, tokens in enumerate(loader):
                device.occupy(0.05)
                tokens = tokens.cuda(non_blocking=True)
                logits = model(tokens) * (torch.inf if (epoch, number) == (1, 30) else 1)
                loss = nn.functional.cross_entropy(logits, tokens)
                loss.backward()
                if number % 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                    rankwatch.log(loss=loss)
                    with torch.no_grad():
                        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
            with torch.no_grad():
                model.eval()(tokens)
        finish(syncs=device.counts()["syncs"] - before, races=device.races())
        torch.cuda.synchronize()
    """
    job = run(tmp_path, script)

    assert job.result() == {"syncs": 0, "races": []}
    assert [(finding.kind, finding.step) for finding in job.alarms()] == [("non_finite", 35)]
    coverage = job.records(Coverage)[-1]
    assert coverage.disabled == {}
    assert coverage.checked.keys() >= {
        "weights",
        "optimizer state",
        "gradients",
        "loop rules",
        "replayed layers",
    }


def test_at_the_defaults_replay_names_a_faulty_kernel_without_waiting_for_it(tmp_path):
    """One product in ten is wrong. Its results are too large to be copied to the host."""
    script = """
        import itertools, rankwatch
        from rig.faulty_device import FaultyDevice

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256, bias=False)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        faulty = FaultyDevice(lambda *_: step > 3 and faulty.chance.random() < 0.1, ["mm"], bit=3, key="CUDA")
        syncs = 0
        for step in range(150):
            before = device.counts()["syncs"]
            device.occupy(0.2)
            inputs = torch.randn(128, 8, device="cuda")
            train_step(model, optimizer, inputs, inputs.repeat(1, 32))
            syncs += device.counts()["syncs"] - before
            if step % 5 == 0:
                torch.cuda.synchronize()
            if any(found["severity"] == "critical" for found in rankwatch.findings()):
                break
        finish(syncs=syncs, races=device.races())
        torch.cuda.synchronize()
    """
    job = run(tmp_path, script)

    assert job.result() == {"syncs": 0, "races": []}
    (finding,) = job.alarms()
    assert (finding.kind, finding.severity, finding.ranks) == ("recompute_mismatch", "critical", [0])
    assert "cuda:0" in finding.message
    assert {each["bit"] for each in finding.evidence["differences"]} <= {3, None}


def test_a_table_of_addresses_is_uploaded_once_and_follows_a_moved_tensor(tmp_path):
    script = """
        from rankwatch.tensors import describe_kernels, measure

        describe_kernels()
        tensors, copies, largest = [torch.full((9,), 1.0, device="cuda") for _ in range(2)], [], []
        for turn in range(3):
            if turn == 2:
                tensors[1].data = torch.full((9,), 5.0, device="cuda")
            before = device.counts()["copies"]
            largest.append(measure(tensors).stats()["max"][1])
            copies.append(device.counts()["copies"] - before)
        finish(copies=copies, largest=largest)
    """
    assert run(tmp_path, script).result() == {"copies": [2, 1, 2], "largest": [1, 1, 5]}


def test_the_device_tells_of_a_read_that_is_not_ordered_after_a_write(tmp_path):
    script = """
        tensor, other, found = torch.ones(4, device="cuda"), torch.cuda.Stream(), []
        for is_ordered in (True, False):
            tensor.add_(1)
            if is_ordered:
                other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                tensor.sum()
            torch.cuda.current_stream().wait_stream(other)
            found.append(device.races())
        finish(found=found)
    """
    ordered, unordered = run(tmp_path, script).result()["found"]

    assert ordered == []
    assert unordered[0].startswith("read on stream 1 not ordered after a write")


def test_a_bulk_copy_to_the_host_does_not_hold_up_the_jobs_stream(tmp_path):
    script = """
        model, called, optimizer = set_up(fused=True)
        for step in range(6):
            if step == 3:
                device.occupy_link(1000)
            train_step(called, optimizer, *batch(step))
        finish(is_idle=torch.cuda.current_stream().record_event().query(), races=device.races())
    """
    assert run(tmp_path, script, env=EVERY_STEP).result() == {"is_idle": True, "races": []}


def test_all_that_reached_the_host_before_a_cuda_error_is_judged(tmp_path):
    """The export thread is held back, so all nine steps are still in the queue when the device fails."""
    script = """
        import rankwatch.startup

        model, called, optimizer = set_up(fused=True)
        for step in range(10):
            if step == 1:
                encoding = rankwatch.startup.session().exporter._encoding
                encoding.acquire()
            if step == 7:
                flip_bit(model.blocks[1].fc.weight, 41234, 3)
            if step == 9:
                device.occupy(1000)
            train_step(called, optimizer, *batch(step))
        device.fail()
        encoding.release()
        train_step(called, optimizer, *batch(10))
        torch.cuda.synchronize()
    """
    job = run(tmp_path, script, env=EVERY_STEP, check=False)

    (finding,) = job.alarms()
    assert summary(finding) == ("weight_corruption", "critical", 7, [0], "blocks.1.fc.weight")
    assert [symptom["kind"] for symptom in finding.evidence["symptoms"]] == ["rank_failure"]
    assert [record.loss is not None for record in job.records(StepRecord)] == [True] * 9 + [False] * 2
    assert "illegal memory access" in job.records(DeviceError)[0].detail
    assert job.records(Coverage)[-1].disabled == {}


def test_fused_adam_resumes_its_count(tmp_path):
    script = """
        model, called, optimizer = set_up(fused=True)
        state = optimizer.state_dict()
        for index, weight in enumerate(model.parameters()):
            moments = {name: torch.ones_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            state["state"][index] = {"step": torch.tensor(5000.0), **moments}
        optimizer.load_state_dict(state)
        torch.cuda.set_sync_debug_mode("error")
        for step in range(3):
            train_step(called, optimizer, *batch(step))
    """
    assert [record.step for record in run(tmp_path, script).records(StepRecord)] == [5000, 5001, 5002]


def test_the_trial_for_bfloat16_starts_in_the_first_forward_pass(tmp_path):
    script = """
        from rankwatch.tensors import triton_trial

        model, called, optimizer = set_up()
        called(batch(0)[0])
        finish(tried=sorted(str(dtype) for _, dtype in triton_trial.trials))
    """
    assert run(tmp_path, script).result() == {"tried": ["torch.bfloat16", "torch.float32"]}


def test_integers_take_the_kernel_and_the_fallback_is_bounded(tmp_path):
    script = """
        from rankwatch.tensors import measure

        tensors = [torch.ones(9, dtype=torch.uint8, device="cuda") for _ in range(600)]
        measure(tensors[:2]).stats()
        before = device.counts()["launches"]
        total = measure(tensors).stats()["mean"].sum()
        wide = [torch.empty(9, dtype=torch.float64, device="cuda") for _ in range(600)]
        reasons = set(measure(wide).skipped.values())
        finish(total=total, launches=device.counts()["launches"] - before, reasons=list(reasons))
    """
    result = run(tmp_path, script).result()

    assert (result["total"], result["launches"]) == (600, 2)
    assert result["reasons"][0].startswith("too much to read")


SOON = {"RANKWATCH_HANG_SECONDS": 2}


def hang_of(job):
    wait_until(lambda: " hang: " in job.stderr or any(job.exit_codes), "the hang")
    assert not any(job.exit_codes), job.stderr
    stored = open_run(job.runs, wait=False).findings
    (finding,) = wait_until(lambda: [each for each in stored() if each.severity != "info"], "the finding")
    return finding


def test_of_three_hosts_that_all_wait_the_one_with_the_stuck_gpu_is_named(tmp_path):
    """All queue the same collectives, and a healthy host stands a line later."""
    script = """
        model, called, optimizer = set_up(fused=True)
        model.head.register_forward_hook(lambda *_: device.occupy(1000 * ((step, RANK) == (5, 1))))
        for step in range(10):
            loss = train_step(called, optimizer, *batch(step))
            if RANK < 2:
                loss.item()
            torch.cuda.synchronize()
    """
    env = {"RANKWATCH_HANG_SECONDS": 10}
    with Job(tmp_path, HEAD + textwrap.dedent(script), ranks=3, env=env, **ON_THE_DEVICE) as job:
        finding = hang_of(job)

    assert (finding.severity, finding.ranks) == ("critical", [1])
    assert "has a GPU that is behind all others (it is in step 5, forward phase)" in finding.message


STALLS = """
    import sys, time

    # A frame in Inductor's own file stands for the compilation of a backward graph.
    inductor = {"time": time}
    source = "def bw_compiler(): time.sleep(8)"
    exec(compile(source, torch.__path__[0] + "/_inductor/compile_fx.py", "exec"), inductor)

    def stall(gradient):
        if step == 3:
            inductor["bw_compiler"]()
        if step == 5 and sys.argv[1] == "hook":
            time.sleep(1000)

    model, called, optimizer = set_up(fused=True)
    model.stem.weight.register_hook(stall)
    model.head.register_forward_hook(lambda *_: device.occupy(1000 * (step == 5 and sys.argv[1] == "kernel")))
    for step in range(0 if sys.argv[1] == "hook" else 4, 10):
        train_step(called, optimizer, *batch(step)).item()
"""


@pytest.mark.parametrize(
    ("fault", "step", "words"),
    [
        ("hook", 5, "in stall (`time.sleep(1000)`)"),
        ("kernel", 1, "GPU has work left (it is in step 1, forward"),
    ],
)
def test_a_hang_shows_the_autograd_threads_stack_and_the_gpus_place(tmp_path, fault, step, words):
    """Compiling a backward graph, before that, is no hang."""
    script = HEAD + textwrap.dedent(STALLS)
    with Job(tmp_path, script, fault, env=SOON, **ON_THE_DEVICE) as job:
        finding = hang_of(job)

    assert words in finding.message
    assert finding.step == step + (fault == "kernel")
    if fault == "hook":
        assert any(
            pause.stack[0].function == "bw_compiler" for pause in job.records(RankPause) if pause.stack
        )
