"""From the alarm to the cause, under frameworks that shuffle, accumulate and fetch ahead."""

import json

import pytest

from frameworks.torch_frameworks import PYTHON, SCRIPTS
from rankwatch.schema.steps import StepRecord
from rig import cli, run_job
from rig.simulated_cuda import ON_THE_DEVICE

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(
    ("framework", "passes", "logged"),
    [("trainer", ["forward", "backward", "forward"], "learning_rate"), ("lightning", ["forward"], "reward")],
)
def test_a_nan_in_a_llama_has_its_module_and_its_sample(tmp_path, framework, passes, logged):
    job = run_job(tmp_path, SCRIPTS / "causes.py", framework, python=PYTHON)
    found = sorted(job.alarms(), key=lambda finding: finding.training)

    print(*(each.message for each in found), cli("status", job.runs).stdout, sep="\n")
    assert [(each.kind, each.evidence["arose_in"]) for each in found] == [
        ("non_finite", each) for each in passes
    ]
    for each in found:
        (batch,) = each.evidence["samples"]
        assert 133 in batch["indices"]
        assert batch["position"] == 3 * each.step + batch["micro_batch"]
        assert "model.layers.1.mlp" in each.evidence["module"]
    assert {(each.samples, each.tokens) for each in job.records(StepRecord)} == {(6, 48)}
    signs = json.loads(cli("status", job.runs, "--json").stdout)["vitals"]
    assert logged in signs["logged"]
    assert signs["flops_per_second"] > 0


def test_on_a_device_a_nan_is_traced_and_memory_is_read_with_no_sync(tmp_path):
    """The simulated device has no allocator, so the script stands in for its count."""
    script = """
        from rig.simulated_cuda import device
        from rig.small_gpt import *
        from rig.training import *

        def train(gain):
            model = Gpt().cuda()
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for step in range(22):
                for micro_batch in range(2):
                    model.h[1].mlp.gain.fill_(gain if (step, micro_batch) == (20, 1) else 1)
                    batch = [each.pin_memory().cuda(non_blocking=True) for each in text()]
                    before = device.counts()["syncs"]
                    model(*batch).backward()
                    syncs.append(device.counts()["syncs"] - before)
                optimizer.step()
                optimizer.zero_grad()

        torch.cuda.memory_stats_as_nested_dict = lambda _: {"allocated_bytes": {"all": {"current": 12345}}}
        syncs = []
        train(-1)
        train(0)
        torch.cuda.synchronize()
        finish(syncs=sum(syncs))
    """
    job = run_job(tmp_path, script, **ON_THE_DEVICE)
    found = sorted(job.alarms(), key=lambda finding: finding.training)

    print(*(each.message for each in found), sep="\n")
    assert [
        (each.evidence["arose_in"], each.evidence["block"], each.evidence["micro_batch"]) for each in found
    ] == [
        ("forward", "h.1", 1),
        ("backward", "h.1", 1),
    ]
    assert job.result() == {"syncs": 0}
    assert {each.device_bytes for each in job.records(StepRecord)} == {None, 12345}
