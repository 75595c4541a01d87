"""Faults in real jobs, for the checks that are on by default."""

import pytest

from rankwatch.schema.records import Coverage
from rankwatch.schema.steps import StepRecord
from rig import run_job
from rig.simulated import summary

EVERY_STEP = {"RANKWATCH_INTERVAL": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_flip_in_a_checkpointed_block_is_found_before_the_reduction_hides_it(tmp_path, reentrant):
    script = f"""
        from torch.utils.checkpoint import checkpoint
        from rig.training import *

        class Checkpointed(Net):
            def forward(self, x):
                return checkpoint(self.tail, self.stem(x), use_reentrant={reentrant})

        dist.init_process_group("gloo")
        model = Checkpointed()
        model.tail = nn.Sequential(model.blocks, nn.Dropout(), model.head)
        del model.blocks, model.head
        called, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())
        faults = []
        strike = lambda _, __, output: flip_bit(output, *faults.pop()) if faults else None
        model.tail[0][1].fc.register_forward_hook(strike)
        for step in range(8):
            optimizer.zero_grad()
            for micro_batch in range(2):
                faults += [(100, 5)] * ((step, micro_batch, RANK) == (6, 1, 1))
                called(batch(2 * step + micro_batch)[0]).square().mean().backward()
            optimizer.step()
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env=EVERY_STEP)

    (finding,) = job.alarms()
    assert summary(finding) == ("recompute_mismatch", "critical", 6, [1], "tail.0.1.fc")
    assert (finding.evidence["element"], finding.evidence["bit"]) == (100, 5)
    assert ("the output of tail.2" in job.records(Coverage)[-1].skipped) is not reentrant


def test_optimizer_state_that_is_flipped_or_half_reset(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(36):
            if step == 5:
                flip_bit(optimizer.state[model.stem.weight]["exp_avg"], 17, 2)
            if step >= 30:
                optimizer.state[model.head.weight]["exp_avg_sq"][0, 3] = 0
            train_step(called, optimizer, *batch(step))
    """
    flip, reset = run_job(tmp_path, script, env=EVERY_STEP).alarms()

    assert summary(flip) == ("weight_corruption", "critical", 5, [0], "stem.weight:exp_avg")
    assert (flip.evidence["element"], flip.evidence["bit"]) == (17, 2)
    assert (reset.kind, reset.tensor, reset.evidence["rule"]) == (
        "optimizer_state",
        "head.weight",
        "adam_bound",
    )


def test_a_layer_replaced_after_the_optimizer_was_built_is_listed(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        model.head = nn.Linear(48, 1)
        before = weights_hash(model.head)
        for step in range(20):
            train_step(called, optimizer, *batch(step))
        finish(stalled=weights_hash(model.head) == before)
    """
    job = run_job(tmp_path, script)

    assert job.result()["stalled"]
    (finding,) = job.alarms()
    assert (finding.kind, finding.evidence["tensors"]) == ("stalled_parameter", ["head.weight", "head.bias"])


def test_updates_that_bf16_rounds_away_are_reported(tmp_path):
    script = """
        from rig.training import *

        torch.manual_seed(0)
        model = Net().bfloat16()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        for step in range(24):
            train_step(model, optimizer, *(each.bfloat16() for each in batch(step)))
        finish(stalled=bool((model.blocks[0].norm.weight == 1).all()))
    """
    job = run_job(tmp_path, script, env=EVERY_STEP)

    assert job.result()["stalled"]
    (finding,) = job.alarms()
    assert finding.evidence["tensors"] == ["blocks.0.norm.weight", "blocks.1.norm.weight"]


def test_a_scalers_search_is_information_and_a_loss_that_stays_nan_is_critical(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        scaler, norms = torch.amp.GradScaler("cpu", init_scale=2.0**48), []
        for step in range(80):
            inputs, targets = batch(step)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(model(inputs).float(), targets)
            scaler.scale(loss * (float("nan") if step >= 50 else 1)).backward()
            norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
            norms.append(norm.item() / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
        finish(norm=norms[45])
    """
    job = run_job(tmp_path, script, env=EVERY_STEP)

    assert [summary(each)[:3] for each in job.findings()] == [
        ("loss_scale", "info", 0),
        ("loss_scale", "critical", 50),
    ]
    assert job.findings()[0].evidence["skipped"] > 20
    assert job.records(StepRecord)[45].gradient_norm == pytest.approx(job.result()["norm"], rel=1e-4)


def test_the_module_that_first_produces_a_nan_is_named(tmp_path):
    script = """
        from rig.training import *

        class Root(nn.Module):
            def forward(self, x):
                return x if (step, RANK) != (3, 1) else x.sqrt()

        model, called, optimizer = set_up()
        model.blocks.insert(1, nn.Sequential(Root()))
        for step in range(5):
            train_step(called, optimizer, *batch(step))
        finish()
    """
    (finding,) = run_job(tmp_path, script, ranks=2, env={"RANKWATCH_MONITORS": "module"}).alarms()

    assert summary(finding) == ("non_finite", "critical", 3, [1], "blocks.1.0")
    assert "blocks.1.0 is the first module to produce a NaN" in finding.message


def test_a_device_that_multiplies_wrongly_fails_the_canary(tmp_path):
    """No sound CPU does, so a matmul that is off in one element stands in for it."""
    script = """
        from rig.training import *

        def faulty(left, right):
            product = left @ right
            product[5, 9] += 1
            return product

        torch.matmul = faulty
        model, called, optimizer = set_up()
        train_step(called, optimizer, *batch(0))
    """
    (finding,) = run_job(tmp_path, script).alarms()

    assert (finding.kind, finding.severity, finding.ranks) == ("canary", "critical", [0])
    assert "element [5, 9]" in finding.message


def test_checks_that_find_no_device_memory_are_left_out_and_not_switched_off(tmp_path):
    script = """
        from rig.training import *

        def fail(*_):
            raise torch.cuda.OutOfMemoryError

        torch.matmul = torch._foreach_sqrt = fail
        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
    """
    coverage = run_job(tmp_path, script, env=EVERY_STEP).records(Coverage)[-1]

    reasons = {coverage.skipped[check] for check in ("known-answer product", "Adam's bound")}
    assert (reasons, coverage.disabled) == ({"the device had no memory to spare"}, {})
