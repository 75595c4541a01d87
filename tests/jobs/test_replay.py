"""Operator replay in real jobs, on a simulated device that errs below every hook."""

import pytest

from rankwatch.schema.integrity import Replays, StepFlops
from rankwatch.schema.records import Coverage
from rig import REPO, run_job
from rig.mock_agent import MockAgent
from rig.simulated import summary

ALL = {"RANKWATCH_INTERVAL": 1, "RANKWATCH_REPLAY_PERCENT": 100}


def kernels(records):
    return [kernel for record in records for kernel in record.kernels]


def test_a_fault_in_forward_and_one_in_a_checkpointed_backward_are_one_finding(tmp_path):
    script = """
        from torch.utils.checkpoint import checkpoint
        from rig.faulty_device import FaultyDevice
        from rig.training import *

        class Checkpointed(Net):
            def forward(self, x):
                return checkpoint(lambda x: self.head(self.blocks(x)), self.stem(x), use_reentrant=False)

        model = Checkpointed()
        optimizer = torch.optim.AdamW(model.parameters())
        faults = {4: ("addmm", None), 9: ("mm", (48, 48))}
        def strikes(name, result):
            is_due = faults.get(step) in [(name, None), (name, result.shape)]
            return is_due and faults.pop(step)
        device = FaultyDevice(strikes, bit=9)
        for step in range(12):
            train_step(model, optimizer, *batch(step))
    """
    job = run_job(tmp_path, script, env=ALL)

    (finding,) = job.alarms()
    assert summary(finding) == ("recompute_mismatch", "critical", 4, [0], "stem")
    assert [
        (each["step"], each["operator"], each["phase"], each["module"], each["bit"])
        for each in finding.evidence["differences"]
    ] == [(4, "addmm", "forward", "stem", 9), (9, "mm", "backward", "blocks.1.fc", 9)]
    assert finding.evidence["first_step_in_doubt"] == 4
    assert f"2 of {finding.evidence['replayed']} products differed" in finding.message


def test_a_device_that_is_bad_from_the_start_is_named_at_the_defaults(tmp_path):
    script = """
        from rig.faulty_device import FaultyDevice
        from rig.training import *

        model, called, optimizer = set_up()
        device = FaultyDevice(lambda *_: RANK == 1 and device.chance.random() < 0.5, bit=3)
        for step in range(40):
            train_step(called, optimizer, *batch(step))
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env={"RANKWATCH_BUDGET": 50})

    (finding,) = job.alarms()
    assert (finding.kind, finding.severity, finding.ranks) == ("recompute_mismatch", "critical", [1])
    assert finding.evidence["first_step_in_doubt"] <= finding.step


ODD_CALLS = """
    import threading
    import torch.nn.functional as F
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils.flop_counter import FlopCounterMode
    from rig.training import *

    def odd_calls():
        a, b, c = torch.randn(3, 20, 20)
        wide = torch.randn(20, 41)
        results = [c.addmm_(a, b), torch.addmm(c, a, b, beta=0.5, out=c), torch.mm(a, b, out=torch.empty(0))]
        results += [torch.mm(a, b, out=wide[:, 1:21]), wide, torch.mm(a[:0], b), a.to_sparse() @ b]
        results += [c[None].baddbmm_(a[None], b[None], alpha=2), torch.vmap(torch.mm)(a[None], b[None])]
        results += [torch.func.grad(lambda x: (x @ b).sum())(a), (a.cfloat().conj() @ b.cfloat()).real]
        heads = torch.randn(2, 2, 8, 16, requires_grad=True)
        image, weight = torch.randn(2, 4, 6, 6), torch.randn(4, 2, 3, 3, requires_grad=True)
        for output, leaf in [
            (F.scaled_dot_product_attention(heads, heads, heads, is_causal=True), heads),
            (F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5), heads),
            (F.conv2d(image, weight, groups=2), weight),
            (F.conv_transpose2d(image, weight), weight),
        ]:
            results += [output, *torch.autograd.grad(output.square().sum(), leaf)]
        if hasattr(torch, "_grouped_mm"):
            experts, ends = torch.randn(2, 16, 16).bfloat16(), torch.tensor([8, 16], dtype=torch.int32)
            results += [torch._grouped_mm(torch.randn(32, 16).bfloat16(), experts, ends)[:16].float()]
            narrow, one = torch.randn(32, 32).to(torch.float8_e4m3fn), torch.ones(())
            results += [torch._scaled_mm(narrow, narrow.t(), one, one, out_dtype=torch.float32)]
        with torch.inference_mode():
            results += [a.clone().addmm_(a, b)]
        assert (a.to("meta") @ b.to("meta")).is_meta
        with FakeTensorMode():
            torch.ones(2, 3) @ torch.ones(3, 4)
        with FlopCounterMode(display=False) as counter:
            a @ b
        try:
            a @ wide.t()
        except RuntimeError as error:
            return [each.double().sum().item() for each in results], counter.get_total_flops(), str(error)

    def multiply():
        ones = torch.ones(16, 16)
        while True:
            assert (ones @ ones).sum() == 4096
            busy.wait()

    busy = threading.Event()
    model, called, optimizer = set_up()
    threading.Thread(target=multiply, daemon=True).start()
    outcomes = []
    for step in range(6):
        (busy.set if step in (1, 2, 3) else busy.clear)()
        train_step(called, optimizer, *batch(step))
        if step in (0, 4):
            outcomes.append(odd_calls())
    graph = str(torch.export.export(nn.Linear(4, 4), (torch.ones(2, 4),)).graph)
    train_step(called, optimizer, *batch(6))
    finish(outcomes=outcomes, graph=graph, weights=weights_hash(model), random=torch.rand(1).item())
"""


def check_odd_calls(folder, env, **options):
    off = run_job(folder / "off", ODD_CALLS, env={"RANKWATCH": None, **env}, **options)
    with MockAgent() as agent:
        on = run_job(
            folder / "on", ODD_CALLS, env={"RANKWATCH_AGENT": agent.address, **ALL, **env}, **options
        )

    assert on.result() == off.result()
    replayed = kernels(agent.records(Replays))
    assert not any(kernel.differed for kernel in replayed)
    assert {kernel.operator.removeprefix("_scaled_dot_product_") for kernel in replayed} >= {
        *("mm", "addmm", "addmm_", "bmm", "baddbmm_", "convolution", "convolution_backward"),
        *("flash_attention_for_cpu", "flash_attention_for_cpu_backward"),
    }
    assert ((16, 16), (16, 16)) not in {kernel.shapes for kernel in replayed if kernel.dtype == "float32"}
    return {kernel.operator for kernel in replayed}


def test_odd_calls_and_another_thread_get_the_same_results(tmp_path):
    assert {"_grouped_mm", "_scaled_mm"} <= check_odd_calls(tmp_path, {})


@pytest.mark.frameworks
def test_odd_calls_in_the_oldest_torch(tmp_path):
    sources = f"{REPO / 'sdk'}:{REPO / 'tests'}"
    check_odd_calls(tmp_path, {"PYTHONPATH": sources}, python=REPO / ".venvs/oldest/bin/python")


def test_flops_are_torchs_own_count_and_unordered_kernels_are_left_out(tmp_path):
    """The CPU stands in for a GPU, whose convolutions add with atomics in backward."""
    script = """
        from torch.utils.flop_counter import FlopCounterMode
        from rankwatch.frameworks.torch.probes.repeats import operators
        from rig.training import *

        operators.DEVICES_WITH_ATOMICS = ("cpu",)
        model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 6, 3, stride=2), nn.Linear(7, 9))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            torch.backends.cudnn.deterministic = step == 3
            with FlopCounterMode(display=False) as counter:
                model(torch.randn(2, 4, 5, 5)).square().mean().backward()
            optimizer.step()
        finish(flops=counter.get_total_flops())
    """
    job = run_job(tmp_path, script, env=ALL)

    *_, unordered, ordered = job.records(StepFlops)
    assert unordered.flops == ordered.flops == ordered.replayable == job.result()["flops"]
    assert unordered.replayable < unordered.flops
    backward = [each.step for each in job.records(Replays) if "backward" in str(each.kernels)]
    assert backward == [3]
    assert any("no fixed order" in why for why in job.records(Coverage)[-1].skipped.values())


@pytest.mark.parametrize("percent", [None, 0])
def test_short_steps_mostly_run_without_our_kernel_and_none_is_there_when_off(tmp_path, percent):
    script = """
        import threading, time
        from rig.training import *

        def monitor():
            while True:
                time.sleep(60)
        threading.Thread(target=monitor, daemon=True).start()
        model, called, optimizer = set_up()
        watched = 0
        for step in range(200):
            train_step(called, optimizer, *batch(step))
            watched += torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")
        finish(watched=watched)
    """
    job = run_job(tmp_path, script, env={"RANKWATCH_REPLAY_PERCENT": percent})

    assert job.result()["watched"] in (range(1, 40) if percent is None else [0])
    assert ("replayed layers" in job.records(Coverage)[-1].checked) == (percent is None)
