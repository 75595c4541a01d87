"""From the alarm to the cause, under frameworks that shuffle, accumulate and fetch ahead."""

import json

import pytest

from frameworks.torch_frameworks import PYTHON, SCRIPTS
from rankwatch.schema.steps import StepRecord
from rig import cli, run_job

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
