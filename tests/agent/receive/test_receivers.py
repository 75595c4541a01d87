"""The agent's receivers follow the OTLP specification, for any sender and any bad input."""

import contextlib
import gzip
import json
import socket
import stat

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from rankwatch.export import otlp
from rankwatch.schema.codec import pack
from rankwatch.schema.records import Batch, RankExit, Source
from rankwatch_agent.otlp.refusal import MAX_REQUEST_BYTES
from rankwatch_agent.otlp.signals import JSON, SHAPES
from rankwatch_agent.pipeline.worker import MAX_WAITING_BYTES
from rig import clean_env, cli, wait_until
from rig.peers import AgentProcess, Backend, spans_body

TOKEN = "let-me-in"
BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def backend():
    with contextlib.closing(Backend()) as backend:
        yield backend


@pytest.fixture(scope="module")
def agent(backend, tmp_path_factory):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url,
        "RANKWATCH_TOKEN": TOKEN,
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "POD_NAME": "trainer-0",
    }
    process = AgentProcess(tmp_path_factory.mktemp("agent"), "--grpc", "127.0.0.1:0", env=env)
    with contextlib.closing(process):
        yield process


def forwarded(backend, name):
    return wait_until(lambda: [pair for pair in backend.items("traces") if pair[1].name == name], name)[0]


def export_over_grpc(agent, body, headers=BEARER, compression=None):
    with grpc.insecure_channel(agent.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        export = channel.unary_unary(f"/{SHAPES['traces'].service}/Export")
        try:
            export(body, timeout=120, metadata=tuple(headers.items()), compression=compression)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_stock_sdk_s_spans_are_enriched_and_forwarded_whole(agent, backend, protocol):
    if protocol == "grpc":
        exporter = GrpcExporter(agent.grpc_address, True, headers=BEARER, compression=grpc.Compression.Gzip)
    else:
        exporter = HttpExporter(f"{agent.url}/v1/traces", headers=BEARER, compression=Compression.Gzip)
    provider = TracerProvider(resource=Resource({"service.name": "loader", "os.type": "mine"}))
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with provider.get_tracer("test").start_as_current_span(protocol, attributes={"shards": [3, 4]}) as sent:
        sent.add_event("retry")
    provider.shutdown()

    resource, span = forwarded(backend, protocol)
    assert int.from_bytes(span.trace_id, "big") == sent.get_span_context().trace_id
    assert [value.int_value for value in span.attributes[0].value.array_value.values] == [3, 4]
    assert span.events[0].name == "retry"
    assert (resource["host.name"], resource["k8s.pod.name"]) == (socket.gethostname(), "trainer-0")
    assert (resource["service.name"], resource["os.type"]) == ("loader", "mine")


def test_another_host_s_data_gets_nothing_of_this_node(agent, backend):
    agent.request("/v1/traces", spans_body("from afar", resource={"host.name": "elsewhere"}))

    assert forwarded(backend, "from afar")[0] == {"host.name": "elsewhere"}


def test_json_has_hex_ids_and_is_answered_in_json(agent, backend):
    span = {
        "traceId": "AB" * 16,
        "spanId": "cd" * 8,
        "name": "json",
        "kind": 2,
        "startTimeUnixNano": 5,
        "new": 1,
    }
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode()

    reply = agent.request("/v1/traces", body, Content_Type=f"{JSON}; charset=utf-8")

    assert (reply.status, reply.headers.get_content_type(), json.loads(reply.body)) == (200, JSON, {})
    _, got = forwarded(backend, "json")
    assert (got.trace_id, got.span_id, got.kind, got.start_time_unix_nano) == (
        b"\xab" * 16,
        b"\xcd" * 8,
        2,
        5,
    )


def test_fields_of_a_later_protocol_version_pass_through(agent, backend):
    request = SHAPES["traces"].request.FromString(spans_body("later"))
    unknown_field = b"\xfa\x07\x06future"
    request.resource_spans[0].scope_spans[0].spans[0].MergeFromString(unknown_field)
    agent.request("/v1/traces", request.SerializeToString())

    assert unknown_field in forwarded(backend, "later")[1].SerializeToString()


@pytest.mark.parametrize("signal", ["traces", "metrics", "logs"])
def test_an_empty_request_succeeds(agent, signal):
    assert agent.request(f"/v1/{signal}", b"")[::2] == (200, b"")


def packed(run="run", body=None):
    batch = Batch(Source(run, 0, 0, "node"), [RankExit(time_ns=1, steps=0)])
    return otlp.logs_request({}, [otlp.packed_log(body or pack(batch), 1)]).SerializeToString()


GZIP = {"Content_Encoding": "gzip"}
BAD_REQUESTS = {
    "not protobuf": (400, lambda: b"\xff\xff\xff", {}),
    "not gzip": (400, lambda: b"plain", GZIP),
    "gzip cut short": (400, lambda: gzip.compress(packed())[:-9], GZIP),
    "gzip bomb": (413, lambda: gzip.compress(bytes(1 << 20)) * 4000, GZIP),
    "too large": (413, lambda: bytes(MAX_REQUEST_BYTES + 1), {}),
    "too large in chunks": (413, lambda: iter([bytes(1 << 20)] * 17), {}),
    "another type": (415, lambda: b"", {"Content_Type": "text/plain"}),
    "another encoding": (415, lambda: b"", {"Content_Encoding": "br"}),
    "wrong token": (401, lambda: b"", {"Authorization": "Bearer guess"}),
    "not a batch": (400, lambda: packed(body=b"junk"), {}),
    "a path for a run": (400, lambda: packed(run="../outside"), {}),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_bad_input_gets_its_status_and_a_reason(agent, case):
    status, body, headers = BAD_REQUESTS[case]
    before = agent.total("rankwatch_agent_refused_total")

    reply = agent.request("/v1/logs", body(), **headers)

    assert reply.status == status
    assert Status.FromString(reply.body).message
    assert agent.total("rankwatch_agent_refused_total") == before + 1
    assert [path.name for path in agent.runs.parent.iterdir()] == ["runs"]


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"[" * 100_000, b'{"resourceLogs": 3}', b'{"resourceLogs": [{"traceId": "xyz"}]}', b"\xff"],
    ids=range(6),
)
def test_bad_json_is_refused_in_json(agent, body):
    reply = agent.request("/v1/logs", body, Content_Type=JSON)

    assert reply.status == 400
    assert json.loads(reply.body)["message"].startswith("not OTLP JSON")


def test_grpc_refusals_have_their_codes(agent):
    codes = grpc.StatusCode
    bomb = bytes(MAX_REQUEST_BYTES + 1)

    assert export_over_grpc(agent, b"") == codes.OK
    assert export_over_grpc(agent, b"\xff\xff") == codes.INVALID_ARGUMENT
    assert export_over_grpc(agent, b"", headers={}) == codes.UNAUTHENTICATED
    assert export_over_grpc(agent, bomb, compression=grpc.Compression.Gzip) == codes.RESOURCE_EXHAUSTED


def test_when_too_much_is_under_way_senders_are_told_to_come_back(agent):
    head = (
        f"POST /v1/traces HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Type: application/x-protobuf\r\nContent-Length: {MAX_REQUEST_BYTES}\r\n\r\n"
    )
    body = spans_body("x" * 1000)
    with contextlib.ExitStack() as slow_senders:
        for _ in range(MAX_WAITING_BYTES // MAX_REQUEST_BYTES):
            sender = slow_senders.enter_context(socket.create_connection(("127.0.0.1", agent.port)))
            sender.sendall(head.encode() + bytes(MAX_REQUEST_BYTES - 10))
        wait_until(
            lambda: agent.total("rankwatch_agent_receiving_bytes") > MAX_WAITING_BYTES - 100, "the bodies"
        )
        reply = agent.request("/v1/traces", body)
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert export_over_grpc(agent, body) == grpc.StatusCode.UNAVAILABLE

    wait_until(lambda: agent.request("/v1/traces", body).status == 200, "the agent to take data again")


def test_only_health_is_open_without_the_token(agent):
    statuses = {path: agent.request(path, Authorization="").status for path in ("/healthz", "/metrics")}

    assert statuses == {"/healthz": 200, "/metrics": 401}


def test_a_stock_sdk_s_metrics_show_under_prometheus_names(agent):
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{agent.url}/v1/metrics", headers=BEARER))
    resource = Resource({"service.name": "loader", "service.namespace": "team", "service.instance.id": "7"})
    provider = MeterProvider([reader], resource)
    meter = provider.get_meter("test")
    awkward = 'a "quoted"\nname\\'
    meter.create_counter("loader.read", "By").add(5, {"file.name": awkward})
    meter.create_histogram("loader.wait", "ms").record(7)
    provider.shutdown()

    identity = {"job": "team/loader", "instance": "7", "host_name": socket.gethostname()}
    assert agent.samples("loader_read_bytes_total") == [({**identity, "file_name": awkward}, 5)]
    buckets = {labels["le"]: value for labels, value in agent.samples("loader_wait_milliseconds_bucket")}
    assert (buckets["5"], buckets["10"], buckets["+Inf"]) == (0, 1, 1)
    assert agent.total("target_info", job="team/loader", k8s_pod_name="trainer-0") == 1


def test_what_the_agent_stores_is_private(agent):
    paths = list(agent.runs.rglob("*.sqlite"))

    assert paths
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in paths} == {0o700}


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        ("--http 0.0.0.0:0", {}, "set RANKWATCH_TOKEN"),
        ("--grpc nonsense", {}, "--grpc: expected HOST:PORT"),
        ("--http 127.0.0.1:{port} --name other", {}, "Address already in use"),
        ("--http 127.0.0.1:0 --dir {runs}", {}, "give this one another --name"),
        (
            "--http 127.0.0.1:{port}",
            {"RANKWATCH_DESTINATIONS": "http://localhost:{port}"},
            "forward to itself",
        ),
    ],
)
def test_the_command_refuses_to_start_in_one_line(agent, tmp_path, arguments, env, cause):
    variables = clean_env(**{name: value.format(port=agent.port) for name, value in env.items()})

    done = cli(
        "agent", *arguments.format(port=agent.port, runs=agent.runs).split(), env=variables, cwd=tmp_path
    )

    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert cause in line
