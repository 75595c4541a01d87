"""Layer descriptions, dry runs, traces and training configs, and what the command makes of them."""

import json
import shlex
import tracemalloc
from xml.etree import ElementTree

import pytest
import yaml

from rankwatch_agent.balance.description import described_costs
from rankwatch_agent.balance.dry_run import MoreRunsNeeded
from rankwatch_agent.balance.estimate import estimated_costs
from rankwatch_agent.balance.request import file_costs, megabytes, with_estimates
from rankwatch_agent.balance.timeline import LayerNames
from rankwatch_agent.errors import CommandError
from rig import cli

NO_NAMES = LayerNames([], [], [])
BODY = {"type": "BODY", "time": 90, "nb_layer": 14, "memory_parameter": 500, "memory_activation": 800}
DESCRIPTION = {
    "name": "small",
    "layers_description": [
        {"name": "embedding", "type": "HEAD", "time": 10, "nb_layer": 1, "memory_parameter": 900},
        BODY | {"memory_select_rec": 600, "memory_recompute": 40},
        {"name": "output", "type": "TAIL", "time": 200, "nb_layer": 1, "memory_parameter": 1000},
    ],
}
ACTIVATIONS = {"none": 800, "selective": 600, "communication": 700, "both": 500, "full": 40}
LISTS = ("recompute", "select_recompute", "select_comm_recompute")


def costs_of(tmp_path, content, name="input.yaml"):
    (tmp_path / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return file_costs(tmp_path / name, NO_NAMES, None)


def true_peaks(layers, run):
    """What a device would report for each stage, counted layer by layer."""
    stages = len(run["offset"])
    peaks = []
    for stage, offset in enumerate(run["offset"]):
        total = 3000 + 900 * (stage == 0) + 1000 * (stage == stages - 1)
        for layer in range(layers // stages + offset):
            full, selective, communication = (layer < run[name][stage] for name in LISTS)
            kind = (
                "full"
                if full
                else ["none", "selective", "communication", "both"][selective + 2 * communication]
            )
            total += 500 + (stages - stage) * ACTIVATIONS[kind]
        peaks.append(total)
    return peaks


def dry_run_file(layers, runs):
    peaks = [true_peaks(layers, run) for run in runs]
    stages = len(peaks[0])
    return {
        "pipeline_config": {
            "pipeline_num": stages,
            "num_layer": layers,
            "offset": [run["offset"] for run in runs],
        },
        "time_config": {"head": 10, "body": 90, "tail": 200},
        "recompute_config": {name: [run[name] for run in runs] for name in LISTS},
        "memory_usage": {
            "head_memory": [each[0] for each in peaks],
            "tail_memory": [each[-1] for each in peaks],
            "body_memories": {
                "stage_id": [list(range(1, stages - 1)) for _ in runs],
                "memories": [each[1:-1] for each in peaks],
            },
        },
    }


@pytest.mark.parametrize(("stages", "layers"), [(2, 13), (4, 30), (8, 64)])
def test_the_proposed_dry_runs_determine_the_fit(tmp_path, stages, layers):
    rest = [0] * (stages - 2)
    first = {
        "offset": [int(stage < layers % stages) for stage in range(stages)],
        **dict(zip(LISTS, ([1, 0, *rest], [3, 0, *rest], [2, 1, *rest]), strict=True)),
    }
    with pytest.raises(MoreRunsNeeded) as needed:
        costs_of(tmp_path, dry_run_file(layers, [first]))

    costs = costs_of(tmp_path, dry_run_file(layers, [first, *needed.value.runs]))

    assert len(needed.value.runs) <= 3
    assert len(costs.body) == layers
    assert costs.body[0].activation_mb == pytest.approx(ACTIVATIONS)
    assert costs.body[0].parameter_mb == pytest.approx(500)
    ends = [costs.constant_mb + end.parameter_mb for end in (costs.head, costs.tail)]
    assert ends == pytest.approx([3900, 4000])


SINGLE = """\ufeff# one dry run\r
pipeline_config: {pipeline_num: 6, num_layer: 24, offset: [0, 1, -1, 2, -2, 0]}\r
time_config: {head: 1e1, body: "90", tail: 200}\r
recompute_config: {recompute: [4, 2, 0, 1, 2, 0], select_recompute: False, select_comm_recompute: false}\r
memory_usage:\r
  head_memory: 6860\r
  tail_memory: 9200\r
  body_memories: {stage_id: [1, 2, 3, 4], memories: [17900, 14100, 18120, 4160]}\r
"""


def test_one_dry_run_as_people_write_it(tmp_path):
    costs = costs_of(tmp_path, SINGLE)

    assert costs.body[0].activation_mb == pytest.approx({"none": 800, "full": 40})
    assert (costs.constant_mb, costs.head.parameter_mb, costs.tail.parameter_mb) == pytest.approx(
        (3000, 900, 1000)
    )
    assert costs.head.forward + costs.head.backward == pytest.approx(10)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2, -2, 0]", "2, -2]", "offset must have one number for each of the 6 stages"),
        ("2, -2, 0]", "2, -2, 1]", "num_layer is 24"),
        ("[1, 2, 3, 4]", "[1, 2, 3]", "same shape"),
        ("[1, 2, 3, 4]", "[1, 2, 3, 6]", "stage_id 6"),
        ("17900, 14100, 18120, 4160", "4160, 18120, 14100, 17900", "contradict"),
        ('"90"', ".nan", "time_config.body"),
        ("  head_memory: 6860\r\n", "", "cannot determine the memory of: head"),
        ("{recompute:", "{recomput:", "recomput"),
    ],
)
def test_a_wrong_dry_run_gets_its_cause(tmp_path, old, new, cause):
    with pytest.raises(CommandError, match=cause):
        costs_of(tmp_path, SINGLE.replace(old, new))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (BODY | {"type": "MIDDLE"}, "expected HEAD, BODY or TAIL"),
        (BODY | {"memory_activation": None}, "needs memory_activation"),
        (BODY | {"time": -1}, r"layers_description\[0\].time"),
        (BODY | {"nb_layer": 10**9}, "2048"),
    ],
)
def test_a_wrong_description_gets_its_cause(tmp_path, entry, cause):
    with pytest.raises(CommandError, match=cause):
        costs_of(tmp_path, {"layers_description": [entry]})


def test_memory_limits():
    assert [megabytes(text) for text in ("56000", "80GB", "1.5 gib", "512m", "5.6e4")] == [
        56000,
        81920,
        1536,
        512,
        56000,
    ]
    for text in ("0", "-1", "80 GPUs", "nan", "1,5GB"):
        with pytest.raises(CommandError, match="--memory"):
            megabytes(text)


def test_the_plan_and_its_settings_agree(tmp_path):
    (tmp_path / "layers.json").write_text(json.dumps(DESCRIPTION))
    options = ["balance", tmp_path / "layers.json", "--stages", 2, "--micro-batches", 4, "--interleave", 2]

    plan = json.loads(cli(*options, "--memory", "10GB", "--json", "-o", tmp_path / "out").stdout)

    sizes = [size for chunk in plan["layers"] for size in chunk]
    assert sum(sizes) == 14
    assert plan["offset"] == [[size - 3 for size in chunk] for chunk in plan["layers"]]
    assert plan["step_time"] < plan["even_step_time"]
    assert max(plan["memory"]) <= 10240
    assert sum(map(sum, plan["recompute"])) == plan["kinds"].count("full") > 0
    assert sum(map(sum, plan["select_recompute"])) == 14 - plan["kinds"].count("none")
    written = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert yaml.safe_load(written["mindformers.yaml"])["model"]["model_config"]["offset"] == plan["offset"]
    assert shlex.split(written["megatron.args"])[3] == "Et*{}|t*{}|t*{}|t*{},L".format(*sizes)
    assert list(map(len, json.loads(written["torch.json"])["stages"])) == sizes
    bars = ElementTree.fromstring(written["schedule.svg"]).findall("{*}rect[@x]")
    assert len(bars) == 2 * (2 * 4 * 4)

    refused = cli(*options, "--memory", 1000)
    assert refused.returncode == 2
    assert "the smallest limit that works is" in refused.stderr


def test_operators_named_by_their_layer(tmp_path):
    """As MindSpore writes them: times as text, and new names for each micro-batch."""
    events, now = [], 0
    for batch in range(2):
        scopes = {"tok-LlamaEmbedding": 100, "lm_head-Linear": 500, "norm_out-LlamaRMSNorm": 50}
        for layer in range(3):
            scopes |= {
                f"{layer}-LLamaDecodeLayer/attention": 900,
                f"{layer}-LLamaDecodeLayer/LlamaRMSNorm": 100,
            }
        for scope, duration in scopes.items():
            for prefix, factor in (("", 1), ("Gradients/", 3)):
                name = f"{prefix}Default/network/{scope}/MatMul-op{batch}"
                events.append(
                    {"name": name, "ph": "X", "pid": 1, "tid": 2, "ts": str(now), "dur": duration * factor}
                )
                now += 5000
    (tmp_path / "timelines").mkdir()
    (tmp_path / "timelines/trace_view.json").write_text(json.dumps(events))
    content = yaml.safe_load(SINGLE) | {
        "profiling_config": {"folder_path": "timelines", "micro_batch_num": 2}
    }

    costs = costs_of(tmp_path, content | {"time_config": None})

    times = [(layer.forward, layer.backward) for layer in (costs.head, costs.body[23], costs.tail)]
    assert times == [pytest.approx(each) for each in ((0.1, 0.3), (1, 3), (0.55, 1.65))]


def test_on_a_gpu_a_layer_costs_what_its_kernels_do(tmp_path):
    def event(name, start, duration, category="cpu_op", thread=1, **args):
        links = {key.replace("_", " "): value for key, value in args.items()}
        return {
            "name": name,
            "ph": "X",
            "cat": category,
            "tid": thread,
            "ts": start,
            "dur": duration,
            "args": links,
        }

    events = [
        event("block", 0, 10, "user_annotation"),
        event("aten::mm", 1, 5, External_id=1, Sequence_number=7),
        event("autograd::engine::evaluate_function: MmBackward0", 20, 10, thread=2, Sequence_number=7),
        event("aten::mm", 21, 5, thread=2, External_id=2),
        event("gemm", 6, 4000, "kernel", 9, External_id=1),
        event("gemm", 4006, 7000, "kernel", 9, External_id=2),
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))

    (layer,) = file_costs(tmp_path / "trace.json", LayerNames([], ["block"], []), None).body

    assert (layer.forward, layer.backward) == (4, 7)
    with pytest.raises(CommandError, match="no event has 'Decoder'"):
        file_costs(tmp_path / "trace.json", LayerNames([], ["Decoder"], []), None)


def test_estimates_fill_in_only_what_is_missing(tmp_path):
    sizes = {"num_heads": 32, "hidden_size": 4096, "seq_length": 2048, "vocab_size": 32000, "num_layers": 32}
    config = {"model": {"model_config": sizes}, "runner_config": {"batch_size": 1}, "parallel_config": {}}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))

    estimate = estimated_costs(tmp_path / "train.yaml")
    filled = with_estimates(costs_of(tmp_path, yaml.safe_load(SINGLE) | {"time_config": None}), estimate)

    # 201 million parameters of 16 bytes; 8 Mi elements of 34 bytes, and 80 more for attention's scores.
    assert estimate.body[0].parameter_mb == 3072
    assert estimate.body[0].activation_mb == {"none": 8 * 114, "selective": 8 * 34, "full": 16}
    assert filled.estimated
    assert (filled.body[0].forward, filled.body[0].parameter_mb) == (
        estimate.body[0].forward,
        pytest.approx(500),
    )


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        ({"layers_description": [BODY | {"memory_parameters": 9}]}, "memory_parameter"),
        (DESCRIPTION | {"stage_const_memory": 9}, "stage_const_mem"),
        ({"layer_description": [BODY]}, "layers_description"),
        (SINGLE.replace("tail: 200", "tial: 200"), "tail"),
        (SINGLE.replace("select_recompute", "select_recomput"), "select_recompute"),
        (SINGLE.replace("stage_id", "stage_ids"), "stage_id"),
    ],
)
def test_a_mistyped_key_is_refused_with_a_suggestion(tmp_path, content, meant):
    with pytest.raises(CommandError, match=rf"did you mean {meant}\?"):
        costs_of(tmp_path, content)


def test_a_training_config_may_have_other_keys_but_no_slips(tmp_path):
    sizes = {"num_heads": 8, "hidden_size": 64, "seq_length": 8, "vocab_size": 9, "use_ring_attention": False}
    config = {"model": {"model_config": sizes}, "parallel_config": {"context_parallel_algo": "ring"}}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    assert estimated_costs(tmp_path / "train.yaml").estimated

    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config | {"parallel_config": {"model_paralel": 2}}))
    with pytest.raises(CommandError, match="did you mean model_parallel"):
        estimated_costs(tmp_path / "train.yaml")


def test_a_trace_is_not_held_in_memory(tmp_path):
    other = {"ph": "X", "name": "python " * 50, "ts": 0.5, "dur": 1.5}
    trace = tmp_path / "trace.json"
    trace.write_text(
        json.dumps({"traceEvents": [other] * 20_000 + [other | {"name": "block", "dur": 2000.0}]})
    )

    tracemalloc.start()
    (layer,) = file_costs(trace, LayerNames([], ["block"], []), None).body
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert layer.forward == 2
    assert peak < trace.stat().st_size / 4
    trace.write_bytes(trace.read_bytes()[:900])
    with pytest.raises(CommandError, match="not a Chrome trace"):
        file_costs(trace, LayerNames([], ["block"], []), None)


def test_a_body_without_parameter_memory_gets_a_note(tmp_path):
    body = {"type": "BODY", "time": 1, "nb_layer": 4, "memory_activation": 5}
    (note,) = described_costs({"layers_description": [body]}, tmp_path).notes
    assert "no memory_parameter" in note
