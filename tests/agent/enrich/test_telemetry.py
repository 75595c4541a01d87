"""What an agent makes of its ranks' records: findings, their traces, and metrics within a budget."""

import json
import math
from collections import Counter

import pytest

from rankwatch.export.encoder import Request
from rankwatch.export.otlp import metrics_request
from rankwatch.schema.agent import ATTEMPT_ENDED, ATTEMPT_STARTED, OMITTED_SERIES
from rankwatch.schema.codec import PACKED_EVENT
from rankwatch.schema.environment import Environment
from rankwatch.schema.findings import FINDINGS, KINDS
from rankwatch.schema.records import Event
from rankwatch.schema.steps import StepRecord, TrainingSwitch, step_span_id, trace_id
from rankwatch.schema.telemetry import ENVIRONMENT_EVENT, ENVIRONMENT_HASH
from rankwatch.schema.tensors import STATISTICS
from rankwatch_agent.detect.job import Job
from rankwatch_agent.enrich.exposition import Exposition
from rankwatch_agent.enrich.resources import scalar_attributes
from rankwatch_agent.enrich.snapshots import MAX_SNAPSHOT_BYTES
from rankwatch_agent.enrich.tensor_metrics import TensorMetrics
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.otlp.counters import Counters, reading
from rankwatch_agent.otlp.prometheus_names import label_name, metric_name
from rankwatch_agent.store.run_folder import Run
from rig.peers import Backend, spans_body, stored_items
from rig.simulated_agent import LocalAgent, Rank, settings


def run_steps(agent, ranks, steps, fault=lambda rank, step: {}):
    for rank in ranks:
        agent.send(rank, rank.introduction())
    for step in range(steps):
        for number, rank in enumerate(ranks):
            agent.send(rank, rank.step(step, **fault(number, step)))


def points(items, prefix):
    """(rank, metric name, attributes, value)"""
    return [
        (resource.get("dl.rank"), metric.name, scalar_attributes(point.attributes), point.as_double)
        for resource, metric in items
        if metric.name.startswith(prefix)
        for point in getattr(metric, metric.WhichOneof("data")).data_points
    ]


def test_a_finding_is_printed_counted_from_zero_and_logged_on_a_trace_that_no_rank_made(tmp_path, keep):
    agent = keep(LocalAgent(tmp_path))
    ranks = [Rank(rank, 3) for rank in range(3)]
    run = Run(tmp_path / "run")
    agent.send(ranks[0], ranks[0].introduction())
    agent.turn_until(lambda: stored_items(run, "metrics"))
    nan = {"loss": math.nan, "non_finite_local_gradient": "stem", "phases": [("forward", 0, 5)]}
    run_steps(agent, ranks, 9, lambda rank, step: nan if (rank, step) == (2, 7) else {})
    agent.finish()

    (finding,) = run.findings()
    assert agent.terminal.lines == [finding.line()]
    counts = points(stored_items(run, "metrics"), FINDINGS.name)
    assert {labels["kind"] for _, _, labels, _ in counts} == set(KINDS)
    named = {"kind": "non_finite", "severity": "critical", "rankwatch.suspect.host": "node-0"}
    ours = [value for _, _, labels, value in counts if labels == named]
    assert (ours[0], ours[-1]) == (0, 1)
    (_, started), (resource, log), (_, ended) = stored_items(run, "logs")
    assert (started.event_name, ended.event_name) == (ATTEMPT_STARTED, ATTEMPT_ENDED)
    assert {"rankwatch.steps": 9, "rankwatch.alarms": 1}.items() <= scalar_attributes(
        ended.attributes
    ).items()
    assert (resource["dl.rank"], log.trace_id) == (2, trace_id("run", 0, 7))
    spans = stored_items(run, "traces")
    assert {span.trace_id for _, span in spans} == {log.trace_id}
    assert sorted((resource["dl.rank"], span.name) for resource, span in spans) == [
        (0, "train.step"),
        (1, "train.step"),
        (2, "rankwatch.finding"),
        (2, "train.forward"),
        (2, "train.step"),
    ]
    assert scalar_attributes(log.attributes)["rankwatch.suspect.host"] == "node-0"
    assert log.span_id == step_span_id("run", 0, 7, 2)


def test_a_traced_step_gets_no_second_set_of_spans(tmp_path, keep):
    agent = keep(LocalAgent(tmp_path))
    run_steps(
        agent, [Rank(0, 1)], 3, lambda rank, step: {"traced": True, "loss": math.nan if step == 1 else 1}
    )
    agent.finish()

    names = Counter(span.name for _, span in stored_items(Run(tmp_path / "run"), "traces"))
    assert names == {"train.step": 3, "rankwatch.finding": 1}


def test_a_batch_that_comes_twice_is_stored_once_and_never_forwarded_packed(tmp_path, keep):
    agent, rank = keep(LocalAgent(tmp_path)), Rank(0, 1)
    agent.send(rank, rank.introduction())
    (request,) = rank.encoder.requests(rank.step(0))
    for _ in range(2):
        agent.post(request)

    run = Run(tmp_path / "run")
    assert len(list(run.records(StepRecord))) == 1
    assert PACKED_EVENT.encode() not in b"".join(run.otlp("logs"))


def test_replicated_tensors_are_exported_once_and_a_suspect_s_as_well(tmp_path, keep):
    agent = keep(LocalAgent(tmp_path))
    ranks = [Rank(rank, 3) for rank in range(3)]
    run_steps(agent, ranks, 4, lambda rank, step: {"odd_tensor": 2} if rank == 1 and step >= 2 else {})
    agent.finish()

    norms = points(stored_items(Run(tmp_path / "run"), "metrics"), "rankwatch.tensor.norm")
    latest = {(rank, labels["tensor"], labels["scope"]): value for rank, _, labels, value in norms}
    expected = [(0, f"layers.{at}.weight", "weight") for at in range(4)] + [(1, "layers.2.weight", "weight")]
    assert latest == dict.fromkeys(expected, 4)


def test_twenty_thousand_layers_keep_to_the_series_budget_and_to_a_backend_s_size_limit(tmp_path, keep):
    limit, budget, layers = 100_000, 3500, 20_000
    backend = keep(Backend(lambda seen: 413 * (len(seen.body) > limit)))
    agent = keep(
        LocalAgent(tmp_path, [Destination("metrics", f"{backend.url}/v1/metrics")], tensor_series=budget)
    )
    run_steps(agent, [Rank(0, 1, tensors=layers, replicated=False)], 10)
    agent.finish()
    agent.agent.drain(lambda: True)

    got = points(backend.items("metrics"), "rankwatch.tensor.")
    series = {(name, labels["tensor"]) for _, name, labels, _ in got}
    assert len(series) == budget
    assert {tuple(labels) for _, _, labels, _ in got} == {("tensor", "scope")}
    assert {int(tensor.split(".")[1]) * 20 // layers for _, tensor in series} == set(range(20))
    assert points(backend.items("metrics"), OMITTED_SERIES.name)[-1][3] == layers * len(STATISTICS) - budget
    too_large = [seen.body for seen in backend.seen if len(seen.body) > limit]
    assert 0 < len(too_large) == len(set(too_large))
    assert len(got) == len(points(stored_items(Run(tmp_path / "run"), "metrics"), "rankwatch.tensor."))


def test_a_rank_s_own_sdk_gets_the_rank_s_place_and_events_get_the_environment(tmp_path, keep):
    agent, rank = keep(LocalAgent(tmp_path)), Rank(1, 2)
    environment = Environment(sections={"code": {"commit": "abc123", "remote": "kept out"}})
    agent.send(rank, [*rank.introduction(), environment, Event(name="hello", time_ns=1)])
    agent.post(
        Request("traces", spans_body("own", resource={"host.name": "node-0", "process.pid": rank.info.pid}))
    )

    run = Run(tmp_path / "run")
    ((own, _),), (of_event, _) = stored_items(run, "traces"), stored_items(run, "logs")[-1]
    assert (own["dl.rank"], own["rankwatch.run.id"]) == (1, "run")
    assert of_event["vcs.ref.head.revision"] == "abc123"
    assert "kept out" not in of_event.values()


def test_each_distinct_environment_is_exported_once_within_its_bound(tmp_path, keep):
    agent, ranks = keep(LocalAgent(tmp_path)), [Rank(rank, 3) for rank in range(3)]
    of_node = {
        "code": {"commit": "abc123"},
        "system": {"driver": "550.54"},
        "packages": {"torch": "2.13.0", **{f"package-{at}": "1.0" for at in range(20_000)}},
    }
    for number, rank in enumerate(ranks):
        own = {
            "arguments": {"local_rank": number, "data": "https://me:hunter2@store/" + "x" * 9999},
            "variables": {
                "CUDA_VISIBLE_DEVICES": str(number),
                "NCCL_ALGO": "Tree" if number == 2 else "Ring",
            },
            "libraries": {"cuda": "12.8", "nccl": "2.27.3", "gpu": "H100"},
        }
        environment = Environment(sections=own if number else {**own, **of_node})
        agent.send(rank, [*rank.introduction(), environment, *rank.step(0, traced=True)])
        agent.send(rank, [environment, *rank.step(1, traced=True)])
        agent.post(rank.encoder.metrics(0))
    agent.finish()

    run = Run(tmp_path / "run")
    logs = [log for _, log in stored_items(run, "logs") if log.event_name == ENVIRONMENT_EVENT]
    ring, tree = (scalar_attributes(log.attributes) for log in logs)
    text = ring["rankwatch.environment.snapshot"]
    snapshot = json.loads(text)
    assert len(text) <= MAX_SNAPSHOT_BYTES and "hunter2" not in text
    assert (snapshot["variables"]["NCCL_ALGO"], snapshot["code"]) == ("Ring", of_node["code"])
    assert len(snapshot["packages"]) + ring["rankwatch.environment.omitted"] == len(of_node["packages"])
    facts = {"torch": "2.13.0", "cuda": "12.8", "nccl": "2.27.3", "driver": "550.54", "gpu": "H100"}
    for signal in ("traces", "metrics"):
        latest = {resource.get("dl.rank"): resource for resource, _ in stored_items(run, signal)}
        hashes = [latest[rank][ENVIRONMENT_HASH] for rank in range(3)]
        assert hashes == [event[ENVIRONMENT_HASH] for event in (ring, ring, tree)]
        assert {name: latest[1][f"rankwatch.environment.{name}"] for name in facts} == facts


@pytest.mark.parametrize("replicated", [False, True])
def test_the_agents_of_a_large_job_share_one_budget_of_series(replicated):
    world_size, budget, exported = 512, 1000, []
    for node in range(world_size // 8):
        job = Job(settings())
        tensors = TensorMetrics(job, budget)
        for number in range(node * 8, node * 8 + 8):
            rank = Rank(number, world_size, per_node=8, tensors=200, replicated=replicated)
            for record in rank.introduction():
                job.update(rank.source, record)
            tensors.observe(rank.source, rank.step(0)[0])
        by_rank = tensors.readings(1, lambda group, node=node: node == 3)
        exported += [(rank, len(readings)) for rank, readings in by_rank.items()]

    assert 0.9 * budget < sum(count for _, count in exported) <= budget
    assert [rank for rank, _ in exported] == ([24] if replicated else list(range(0, world_size, 64)))


def test_a_finding_s_trace_is_that_of_its_own_training(tmp_path, keep):
    agent, rank = keep(LocalAgent(tmp_path)), Rank(0, 1)
    run_steps(agent, [rank], 3, lambda rank, step: {"loss": 1.0})
    agent.send(rank, [TrainingSwitch(training=1, step=0, time_ns=1)])
    for step, loss in enumerate([2.0, math.nan]):
        agent.send(rank, rank.step(step, loss=loss, automatic=True))
    agent.finish()

    spans = {span.name: span for _, span in stored_items(Run(tmp_path / "run"), "traces")}
    assert {span.trace_id for span in spans.values()} == {trace_id("run", 0, 1, training=1)}
    assert spans["rankwatch.finding"].parent_span_id == spans["train.step"].span_id
    assert scalar_attributes(spans["train.step"].attributes)["rankwatch.loss"] == "nan"


def test_a_resource_that_grows_keeps_one_target_info():
    page, first = Exposition(Counters()), {"service.name": "job", "service.instance.id": "0", "dl.rank": 0}
    for resource in (first, {**first, ENVIRONMENT_HASH: "abc"}):
        page.take(metrics_request(resource, [reading(OMITTED_SERIES, 0)], 0), now_s=0)

    (line,) = [line for line in page.render(now_s=1).splitlines() if line.startswith(b"target_info")]
    assert b'rankwatch_environment_hash="abc"' in line


@pytest.mark.parametrize(
    ("name", "unit", "kind", "expected"),
    [
        ("train.throughput", "{token}/s", "gauge", "train_throughput_per_second"),
        ("hw.gpu.io", "By", "counter", "hw_gpu_io_bytes_total"),
        ("hw.gpu.utilization", "1", "gauge", "hw_gpu_utilization_ratio"),
        ("queue.length", "1", "sum", "queue_length"),
        ("total.wait.seconds", "s", "counter", "wait_seconds_total"),
        ("3d..model-size", "MiBy/h", "gauge", "_3d_model_size_mebibytes_per_hour"),
        ("work", "flop", "gauge", "work_flop"),
    ],
)
def test_metric_names_are_those_that_prometheus_gives_pushed_otlp(name, unit, kind, expected):
    assert metric_name(name, unit, kind) == expected


def test_label_names_are_those_that_prometheus_gives_pushed_otlp():
    assert list(map(label_name, ["dl.rank", "0th", "_hidden"])) == ["dl_rank", "key_0th", "key_hidden"]
