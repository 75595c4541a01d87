"""Every monitor's figures, from a real job on two ranks to its CSV files, against torch's own arithmetic."""

import csv
import json

import pytest

from rankwatch.schema.tensors import STATISTICS
from rig import cli, run_job

SCRIPT = """
    import contextlib, sys
    from rig.training import *

    model, called, optimizer = set_up()
    layer, expected, SCALE = model.blocks[1].fc, [], 1024.0
    scaler = torch.amp.GradScaler("cpu", init_scale=SCALE)

    def note(scope, name, tensor, micro_batch=""):
        x = tensor.detach().double()
        figures = [x.min(), x.max(), x.mean(), x.norm(), x.isnan().sum(), x.isinf().sum(), (x == 0).sum()]
        expected.append([str(step), name, scope, str(micro_batch), [each.item() for each in figures]])

    def note_call(_, inputs, output):
        for side, x in (("input", inputs[0]), ("output", output)):
            name = f"blocks.1.fc:{side}0"
            note(f"module_{side}", name, x, index)
            x.register_hook(lambda g, at=(f"module_{side}_gradient", name): note(*at, g / SCALE, index))

    layer.register_forward_hook(note_call)
    layer.weight.register_hook(lambda gradient: own.append(gradient / SCALE))
    NAME = "blocks.1.fc.weight"
    for step in range(8):
        optimizer.zero_grad()
        own = []
        for index in range(2):
            with contextlib.nullcontext() if index else called.no_sync():
                inputs, targets = batch(2 * step + index)
                scaler.scale(nn.functional.mse_loss(called(inputs), targets)).backward()
        for index, gradient in enumerate(own) if RANK else [("", sum(own))]:
            note("gradient_unreduced", NAME, gradient, index)
        note("gradient_reduced", NAME, layer.weight.grad / SCALE)

        shared, SITE = torch.tensor([0.0, RANK + 1.0]), f"all_reduce train.py:{sys._getframe().f_lineno + 2}"
        note("collective_input", SITE, shared)
        work = dist.all_reduce(shared, async_op=bool(step % 4 == 3))
        work and work.wait()
        note("collective_output", SITE, shared)

        note("parameter_before", NAME, before := layer.weight.detach().clone())
        scaler.step(optimizer)
        scaler.update()
        note("parameter_after", NAME, layer.weight)
        note("update_ratio", NAME, (layer.weight - before) / before.norm())
        for key in ("exp_avg", "exp_avg_sq"):
            note("optimizer_moment", f"{NAME}:{key}", optimizer.state[layer.weight][key])
    finish(expected=expected)
"""


def msprobe_file(per_micro_batch):
    weight = {"enabled": True, "targets": ["blocks.1.fc.weight"]}
    return {
        "framework": "pytorch",
        "format": "csv",
        "async_write": False,
        "patch_optimizer_step": True,
        "output_dir": "./figures",
        "rank": [0, 1],
        "start_step": 1,
        "stop_step": 100,
        "step_interval": 2,
        "collect_times": 3,
        "step_count_per_record": 4,
        "monitors": {
            "module": {"enabled": True, "targets": ["blocks.1.fc"], "ops": list(STATISTICS)},
            "weight_grad": {**weight, "monitor_mbs_grad": per_micro_batch},
            "param": {"enabled": True, "targets": ["*.1.fc.w*"]},
            "optimizer": weight,
            "cc": {"enabled": True, "targets": ["all_reduce"]},
        },
    }


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    for rank in range(2):
        (folder / f"{rank}.json").write_text(json.dumps(msprobe_file(per_micro_batch=bool(rank))))
    return run_job(
        folder, SCRIPT, ranks=2, rank_env={rank: {"RANKWATCH_CONFIG": f"{rank}.json"} for rank in range(2)}
    )


def rows_of(paths):
    return [row for path in sorted(paths) for row in csv.DictReader(path.read_text().splitlines())]


@pytest.mark.parametrize("rank", [0, 1], ids=["summed gradients", "gradients of each micro-batch"])
def test_output_dir_holds_exactly_the_asked_figures(job, rank):
    rows = rows_of((job.folder / "figures" / job.run.name).glob(f"rank{rank}_*"))
    expected = {tuple(key): figures for *key, figures in job.result(rank)["expected"] if key[0] in "135"}

    written = {(row["step"], row["tensor"], row["scope"], row["micro_batch"]): row for row in rows}
    assert written.keys() == expected.keys()
    assert len(rows) == len(written)
    assert len({row["scope"] for row in rows}) == 12
    for key, figures in expected.items():
        assert [float(written[key][name]) for name in STATISTICS] == pytest.approx(
            figures, rel=1e-4, abs=1e-7
        ), key
    assert "rankwatch" not in job.stderr


def test_export_splits_as_the_file_asked_and_adds_the_checks_own_figures(job, tmp_path):
    result = cli("export", job.runs, "--format", "csv", "-o", tmp_path)

    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in tmp_path.glob("rank1*")) == [
        "rank1_steps0-0.csv",
        "rank1_steps1-4.csv",
        "rank1_steps5-8.csv",
    ]
    exported = rows_of(tmp_path.glob("rank1*"))
    assert all(row in exported for row in rows_of((job.folder / "figures" / job.run.name).glob("rank1*")))
    assert {"weight_before", "gradient", "state_before"} <= {row["scope"] for row in exported}


def test_export_writes_otlp_json_lines(job, tmp_path):
    result = cli("export", job.runs, "--format", "otlp-json", "-o", tmp_path, "--json")

    traces, metrics = (
        (tmp_path / f"{signal}.jsonl").read_text().splitlines() for signal in ("traces", "metrics")
    )
    assert json.loads(result.stdout)["files"][str(tmp_path / "traces.jsonl")] == len(traces)
    spans = [
        span for line in traces for span in json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    ]
    assert "train.step" in {span["name"] for span in spans}
    assert {len(bytes.fromhex(span["traceId"])) for span in spans} == {16}
    assert any("rankwatch.tensor.norm" in line and "update_ratio" in line for line in metrics)
