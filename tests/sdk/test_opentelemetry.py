"""A job's own tracer and providers work with rankwatch, and OpenTelemetry's variables are honoured."""

import json

import pytest
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from rankwatch.export import otlp, variables
from rankwatch.export.step_metrics import StepMetrics
from rankwatch.schema.records import RankExit, Source
from rankwatch.schema.steps import STEP, StepRecord, step_span_id, trace_id
from rig import run_job
from rig.peers import stored_items

LAUNCHER = ("ab" * 16, "cd" * 8)

JOB = """
    import json, random, sys
    from opentelemetry.context import Context
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from rig.training import *

    exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()
    provider, silent = TracerProvider(), TracerProvider(sampling.DEFAULT_OFF)
    for each in (provider, silent):
        each.add_span_processor(SimpleSpanProcessor(exporter))
    if "providers" in sys.argv:
        from rankwatch.instrumentor import RankwatchInstrumentor
        meters = MeterProvider([reader])
        RankwatchInstrumentor().instrument(tracer_provider=provider, meter_provider=meters)
    tracer = provider.get_tracer("job")
    whole_run = tracer.start_span("run")
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(30):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        with tracer.start_as_current_span("update", attributes={"step": step}):
            loss.backward()
            with tracer.start_as_current_span("inner", attributes={"step": step}):
                optimizer.step()
        silent.get_tracer("job").start_span("unwanted").end()
    tracer.start_span("save").end()
    from opentelemetry.trace import use_span
    with use_span(whole_run, end_on_exit=True):
        tracer.start_span("upload").end()

    def next_number(**options):
        random.seed(0)
        tracer.start_span("draw", **options).end()
        return random.random()
    assert next_number() == next_number(context=Context())

    provider.force_flush()
    data = reader.get_metrics_data() if "providers" in sys.argv else None
    found = {
        "spans": [json.loads(span.to_json()) for span in exporter.get_finished_spans()],
        "metrics": {
            metric.name: metric.data.data_points[0].value
            for metric in (data.resource_metrics[0].scope_metrics[0].metrics if data else ())
        },
        "grpc": "grpc" in sys.modules,
    }
    json.dump(found, open("found.json", "w"))
"""


def run(folder, *arguments):
    env = {
        "RANKWATCH_RUN_ID": "run",
        "RANKWATCH_INTERVAL": None,
        "TRACEPARENT": "00-{}-{}-01".format(*LAUNCHER),
    }
    job = run_job(folder, JOB, *arguments, env=env)
    found = json.loads((job.folder / "found.json").read_text())
    return job, found, lambda name: [span for span in found["spans"] if span["name"] == name]


def ids_of(step):
    return f"0x{trace_id('run', 0, step).hex()}", f"0x{step_span_id('run', 0, step, 0).hex()}"


def test_the_job_s_spans_are_children_of_their_steps(tmp_path):
    job, _, named = run(tmp_path)

    roots = [*named("update"), *named("save")]
    assert [(span["context"]["trace_id"], span["parent_id"]) for span in roots] == list(
        map(ids_of, range(31))
    )
    assert [span["parent_id"] for span in named("inner")] == [one["context"]["span_id"] for one in roots[:30]]
    assert named("unwanted") == []
    (upload,), (whole_run,) = named("upload"), named("run")
    assert upload["parent_id"] == whole_run["context"]["span_id"]
    assert [link["context"]["span_id"] for link in upload["links"]] == [ids_of(30)[1]]

    ours = {f"0x{span.span_id.hex()}": (resource, span) for resource, span in stored_items(job.run, "traces")}
    assert {span["parent_id"] for span in roots} <= ours.keys()
    resource, step = ours[ids_of(29)[1]]
    assert [(link.trace_id.hex(), link.span_id.hex()) for link in step.links] == [LAUNCHER]
    assert resource["telemetry.sdk.name"] == "rankwatch" and resource["process.owner"]


def test_steps_and_metrics_go_through_the_caller_s_providers(tmp_path):
    job, found, named = run(tmp_path, "providers")

    steps = named("train.step")
    assert [(span["context"]["trace_id"], span["context"]["span_id"]) for span in steps] == list(
        map(ids_of, range(30))
    )
    assert {span["parent_id"] for span in steps} == {None}
    assert [span["parent_id"] for span in named("train.backward")] == [ids_of(step)[1] for step in range(30)]
    assert found["metrics"]["rankwatch.train.step"] == 29 and found["metrics"]["rankwatch.train.loss"] > 0
    assert not found["grpc"]
    assert "train.step" not in {span.name for _, span in stored_items(job.run, "traces")}
    assert len(list(job.run.records(StepRecord))) == 30


@pytest.mark.parametrize(
    ("sampler", "argument", "ratio"),
    [
        ("", "0.5", 1),
        ("ALWAYS_OFF", "", 0),
        ("parentbased_always_off", "", 0),
        ("parentbased_traceidratio", "0.25", 0.25),
        ("traceidratio", "a quarter", 1),
        ("jaeger_remote", "", 1),
    ],
)
def test_the_sampler_keeps_the_steps_that_the_sdk_s_would(monkeypatch, sampler, argument, ratio):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", argument)
    source = Source("run", 0, 0, "node")
    spans = [otlp.step_spans(source, StepRecord(step=step, start_ns=1, end_ns=2))[0] for step in range(200)]

    def exported(**options):
        groups = otlp.traces_request({}, spans, **options).resource_spans
        return [span for group in groups for span in group.scope_spans[0].spans]

    decide = TraceIdRatioBased(ratio).should_sample
    assert exported() == [
        span for span in spans if decide(None, int(span.trace_id.hex(), 16), "").decision.is_sampled()
    ]
    assert exported(of_finding=True) == (spans if ratio else [])


@pytest.mark.parametrize(
    "written", ["", "00-abc", f"00-{'0' * 32}-{'1' * 16}-01", f"ff-{'1' * 32}-{'1' * 16}-01"]
)
def test_a_traceparent_that_is_not_valid_links_to_nothing(monkeypatch, written):
    monkeypatch.setenv("TRACEPARENT", written)

    assert variables.launching_span() is None


@pytest.mark.parametrize(("interval", "samples"), [("", 25), ("1000", 121), ("60000", 3), ("never", 25)])
def test_metrics_are_sampled_at_the_export_interval(monkeypatch, interval, samples):
    """Two minutes of one step a second, with an export every five."""
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", interval)
    metrics, readings, start_ns = StepMetrics(), [], 10**18
    for second in range(120):
        now_ns = start_ns + second * 10**9
        metrics.add(StepRecord(step=second, start_ns=now_ns - 10**9, end_ns=now_ns))
        readings += metrics.readings(now_ns + 1, 0) if second % 5 == 0 else []
    metrics.add(RankExit(time_ns=now_ns, steps=120))
    readings += metrics.readings(now_ns, 0)

    points = [(one.time_ns // 10**6, one.value) for one in readings if one.metric == STEP.name]
    assert len(dict(points)) == len(points) == samples
    assert points == sorted(points) and points[-1][1] == 119
