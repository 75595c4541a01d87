"""Stored requests reach each destination once, in order, whatever the destination answers."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from importlib import metadata

import grpc
import pytest
import trustme
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from rankwatch.export import otlp
from rankwatch.schema.agent import REJECTED, SENT
from rankwatch.schema.findings import FINDINGS, Finding
from rankwatch.schema.records import Reading, Source
from rankwatch.schema.steps import LOSS, NON_FINITE_STEPS, StepRecord
from rankwatch.settings.load import load_settings
from rankwatch_agent.forward.destinations import Destination, configured_destinations
from rankwatch_agent.forward.forwarder import Forwarder, retry_delay_s
from rankwatch_agent.forward.lane import Backlog, Lane
from rankwatch_agent.forward.outcome import Outcome
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.otlp.signals import SHAPES
from rankwatch_agent.store.cursors import Cursors
from rankwatch_agent.store.synthetic import write_run
from rankwatch_agent.store.writer import Store, Write
from rig import clean_env, cli, free_port, wait_until
from rig.peers import Backend, GrpcBackend, items_of, mutual_tls, spans_body

NAMES = [str(number) for number in range(20)]


@pytest.fixture
def backlog(tmp_path, keep):
    store = keep(Store(tmp_path, "node.0"))
    store.commit(Write(otlp=[("traces", 1, spans_body(name)) for name in NAMES]))
    return Backlog(store, Cursors(store.path))


def destination(backend, signal="traces", **options):
    if isinstance(backend, GrpcBackend):
        return Destination(signal, backend.url, "grpc", **options)
    return Destination(signal, f"{backend.url}/v1/{signal}", **options)


def drive(backlog, to):
    """Until the backlog is empty or the lane meets an obstacle."""
    counters = Counters()
    lane = Lane(to, counters)
    while lane.advance(backlog):
        pass
    return lane.obstacle, counters.total(SENT), counters.total(REJECTED)


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json", "grpc"])
def test_each_protocol_carries_headers_and_compression(backlog, keep, protocol):
    backend = keep(GrpcBackend() if protocol == "grpc" else Backend())
    options = {} if protocol == "grpc" else {"protocol": protocol}

    assert drive(backlog, destination(backend, headers={"x-key": "k"}, gzip=True, **options)) == (None, 20, 0)
    (seen,) = backend.seen
    assert backend.span_names() == NAMES
    assert seen.headers["x-key"] == "k"
    assert seen.headers["user-agent"].startswith(
        f"rankwatch/{metadata.version('rankwatch')} (OTLP exporter) Python/3"
    )
    assert protocol == "grpc" or seen.headers["content-encoding"] == "gzip"


@pytest.mark.parametrize(
    ("status", "obstacle"),
    [(429, "retry"), (502, "retry"), (503, "retry"), (504, "retry"), (401, "denied"), (403, "denied")],
)
def test_nothing_is_given_up_while_a_backend_is_unwell_or_denies_us(backlog, keep, status, obstacle):
    backend = keep(Backend(lambda seen: status))

    assert drive(backlog, destination(backend))[0].kind == obstacle
    assert backlog.queued(destination(backend)) == 20
    backend.answer = lambda seen: None
    assert drive(backlog, destination(backend)) == (None, 20, 0)
    assert backend.span_names() == NAMES


@pytest.mark.parametrize("status", [404, 408, 500])
def test_a_final_refusal_is_counted_and_not_sent_again(backlog, keep, status):
    backend = keep(Backend(lambda seen: status))

    assert drive(backlog, destination(backend)) == (None, 0, 20)
    assert len(backend.seen) == 1


def test_a_redirect_takes_our_credentials_nowhere(backlog, keep):
    elsewhere = keep(Backend())
    backend = keep(Backend(lambda seen: (307, {"Location": f"{elsewhere.url}/v1/traces"}, b"")))

    assert drive(backlog, destination(backend))[0].kind == "denied"
    assert elsewhere.seen == []


def test_partial_success_is_counted_and_not_sent_again(backlog, keep):
    reply = SHAPES["traces"].response(partial_success={"rejected_spans": 3, "error_message": "too old"})
    backend = keep(Backend(lambda seen: (200, {}, reply.SerializeToString())))

    assert drive(backlog, destination(backend)) == (None, 17, 3)
    assert len(backend.seen) == 1


def test_one_bad_request_costs_its_neighbours_in_a_batch_nothing(backlog, keep):
    backend = keep(
        Backend(lambda seen: 400 * any(one.name == "7" for _, one in items_of("traces", [seen.request])))
    )

    assert drive(backlog, destination(backend)) == (None, 19, 1)
    assert backend.span_names() == [name for name in NAMES if name != "7"]


def test_the_backend_s_own_delay_is_kept_and_ours_grows_to_a_limit(backlog, keep):
    backend = keep(Backend(lambda seen: (503, {"Retry-After": 7}, b"")))

    assert retry_delay_s(drive(backlog, destination(backend))[0], failures=1) == 7
    first, tenth, millionth = (retry_delay_s(Outcome("retry"), failures) for failures in (1, 10, 10**6))
    assert first < 1 < tenth <= 30 and 1 < millionth <= 30


def retry_info(seconds):
    status = Status()
    status.details.add().Pack(RetryInfo(retry_delay=Duration(seconds=seconds)))
    return [("grpc-status-details-bin", status.SerializeToString())]


@pytest.mark.parametrize(
    ("code", "trailers", "expected"),
    [
        ("UNAVAILABLE", [], ("retry", None, 0)),
        ("RESOURCE_EXHAUSTED", retry_info(9), ("retry", 9, 0)),
        ("RESOURCE_EXHAUSTED", [], (None, None, 20)),
        ("PERMISSION_DENIED", [], ("denied", None, 0)),
        ("INTERNAL", [], (None, None, 20)),
    ],
)
def test_grpc_codes_are_retried_as_the_specification_says(backlog, keep, code, trailers, expected):
    backend = keep(GrpcBackend(lambda seen: (grpc.StatusCode[code], trailers)))

    obstacle, _, rejected = drive(backlog, destination(backend))

    assert (obstacle and obstacle.kind, obstacle and obstacle.retry_after_s, rejected) == expected
    assert len(backend.seen) == 1


def test_a_backend_that_calls_everything_too_large_is_not_flooded(tmp_path, keep):
    store, backend = keep(Store(tmp_path, "node.0")), keep(Backend(lambda seen: 413))
    store.commit(Write(otlp=[("traces", 2000, spans_body(*range(2000)))]))

    assert drive(Backlog(store, Cursors(store.path)), destination(backend)) == (None, 0, 2000)
    assert len(backend.seen) < 70


def from_variables(**variables):
    environ = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    return configured_destinations(load_settings({}), environ)[0][0]


def test_a_unix_socket_s_size_limit_is_met_by_halving(backlog, tmp_path_factory):
    got = []
    export = grpc.unary_unary_rpc_method_handler(lambda body, _: got.append(body) or b"")
    handler = grpc.method_handlers_generic_handler(SHAPES["traces"].service, {"Export": export})
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=[("grpc.max_receive_message_length", 500)])
    address = f"unix:{tmp_path_factory.mktemp('s')}/s"
    server.add_insecure_port(address)
    server.start()

    assert drive(backlog, from_variables(ENDPOINT=address)) == (None, 20, 0)
    server.stop(0).wait()
    requests = map(SHAPES["traces"].request.FromString, got)
    assert len(got) > 1 and [span.name for _, span in items_of("traces", requests)] == NAMES


def test_a_dns_target_is_reached(backlog, keep):
    backend = keep(GrpcBackend())
    to = from_variables(ENDPOINT=backend.url.replace("http://", "dns:///"), INSECURE="true")

    assert drive(backlog, to) == (None, 20, 0)


@pytest.mark.parametrize("kind", [Backend, GrpcBackend])
def test_grpc_as_a_distro_sets_it_reaches_either_kind_of_endpoint(backlog, keep, kind):
    backend = keep(kind())

    assert drive(backlog, from_variables(ENDPOINT=backend.url, PROTOCOL="grpc")) == (None, 20, 0)
    assert backend.span_names() == NAMES


def test_a_web_page_is_not_taken_for_an_http_endpoint(backlog, keep):
    backend = keep(Backend(lambda seen: (200, {"Content-Type": "text/html"}, b"<p>Sign in")))

    obstacle, sent, rejected = drive(backlog, from_variables(ENDPOINT=backend.url, PROTOCOL="grpc"))
    assert (obstacle.kind, sent, rejected) == ("retry", 0, 0)


def test_requests_share_one_connection(backlog, keep, monkeypatch):
    connections, setup = [], BaseHTTPRequestHandler.setup
    monkeypatch.setattr(BaseHTTPRequestHandler, "protocol_version", "HTTP/1.1")
    monkeypatch.setattr(BaseHTTPRequestHandler, "setup", lambda self: connections.append(setup(self)))
    backend = keep(Backend(lambda seen: len(seen.body) > 500 and (413, {}, b"too large")))

    assert drive(backlog, destination(backend)) == (None, 20, 0)
    assert len(backend.seen) > 4 and len(connections) == 1


def test_a_proxy_carries_requests_to_other_hosts(backlog, keep, monkeypatch):
    proxy = keep(Backend())
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:secret@"))

    assert drive(backlog, Destination("traces", "http://backend.invalid/v1/traces")) == (None, 20, 0)
    (seen,) = proxy.seen
    assert (seen.headers["host"], seen.headers["proxy-authorization"]) == (
        "backend.invalid",
        "Basic bWU6c2VjcmV0",
    )


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tls_checks_the_server_and_presents_our_certificate(backlog, keep, tmp_path, protocol):
    authority = trustme.CA()
    if protocol == "http":
        backend = keep(Backend(tls=mutual_tls(authority)))
    else:
        server = authority.issue_cert("127.0.0.1")
        pair = (server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes())
        backend = keep(
            GrpcBackend(None, grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True))
        )
    client = authority.issue_cert("agent")
    pems = {
        "certificate": authority.cert_pem,
        "client_certificate": client.cert_chain_pems[0],
        "client_key": client.private_key_pem,
    }
    files = {name: str(tmp_path / name) for name in pems}
    for name, pem in pems.items():
        pem.write_to_path(files[name])

    assert drive(backlog, destination(backend, **{**files, "certificate": None}))[0].kind == "retry"
    assert drive(backlog, destination(backend, certificate=files["certificate"]))[0].kind == "retry"
    assert backend.seen == []
    assert drive(backlog, destination(backend, **files)) == (None, 20, 0)


def test_a_stalled_destination_holds_up_no_other_and_catches_up_in_order(backlog, keep):
    answering = threading.Event()
    healthy, stalled = keep(Backend()), keep(Backend(lambda seen: answering.wait(120) and None))
    forwarder = Forwarder([destination(stalled, timeout_s=240), destination(healthy)], Counters())
    forwarder.add(backlog)
    wait_until(lambda: stalled.seen)
    backlog.tables.commit(Write(otlp=[("traces", 1, spans_body("last"))]))

    wait_until(lambda: healthy.span_names() == [*NAMES, "last"])
    assert stalled.taken == []
    answering.set()
    wait_until(lambda: not forwarder.queued(backlog))
    forwarder.stop()
    assert stalled.span_names() == [*NAMES, "last"]


def test_requests_stay_under_four_mib_however_much_is_waiting(tmp_path, keep):
    store, backend = keep(Store(tmp_path, "node.0")), keep(GrpcBackend())
    names = [f"{number:x>100000}" for number in range(150)]
    bodies = [spans_body(*names[:100]), *map(spans_body, names[100:])]
    store.commit(Write(otlp=[("traces", 1 if at else 100, body) for at, body in enumerate(bodies)]))

    assert drive(Backlog(store, Cursors(store.path)), destination(backend)) == (None, 150, 0)
    assert backend.span_names() == names
    assert max(len(seen.body) for seen in backend.seen) < 4 << 20


def test_a_nan_costs_neither_the_alert_nor_its_neighbours_at_a_strict_json_backend(tmp_path, keep):
    def strictly(seen):
        content = json.loads(seen.body, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
        return 400 * any(f'"{key}": "{word}' in json.dumps(content) for key in numbers for word in "NI-")

    numbers = ("asDouble", "doubleValue")
    source = Source("run", 0, 1, "node")
    values = {LOSS: math.nan, NON_FINITE_STEPS: 1, FINDINGS: 1}
    readings = [Reading(metric=metric.name, value=value, time_ns=1) for metric, value in values.items()]
    finding = Finding(kind="non_finite", severity="critical", message="NaN", evidence={"loss": math.nan})
    step = StepRecord(step=0, start_ns=1, end_ns=2, loss=math.nan, gradient_norm=math.inf)
    requests = {
        "metrics": otlp.metrics_request({}, readings, 1),
        "logs": otlp.logs_request({}, [otlp.finding_log(source, finding)]),
        "traces": otlp.traces_request({}, otlp.step_spans(source, step)),
    }
    store, backend = keep(Store(tmp_path, "node.0")), keep(Backend(strictly))
    store.commit(Write(otlp=[(name, 1, request.SerializeToString()) for name, request in requests.items()]))

    for signal in requests:
        to = destination(backend, signal, protocol="http/json")
        assert drive(Backlog(store, Cursors(store.path)), to) == (None, 1, 0)
    assert {metric.name for _, metric in backend.items("metrics")} == {NON_FINITE_STEPS.name, FINDINGS.name}
    assert [log.body.string_value for _, log in backend.items("logs")] == ["NaN"]


def test_flush_delivers_a_run_once_and_keeps_what_it_cannot(tmp_path, keep):
    for node, names in (("a", NAMES[:5]), ("b", NAMES[5:])):
        write_run(tmp_path / "run", otlp=[("traces", 1, spans_body(name)) for name in names], node=node)
    backend = keep(Backend(lambda seen: seen.headers.get("x-key") != "right" and 401))
    with_key = clean_env(OTEL_EXPORTER_OTLP_ENDPOINT=backend.url, OTEL_EXPORTER_OTLP_HEADERS="x-key=right")

    denied = cli("flush", tmp_path, "--to", backend.url)
    assert denied.returncode == 2
    assert "0 spans sent, 20 left" in denied.stdout and "HTTP 401" in denied.stderr

    first, second = (cli("flush", tmp_path, "--json", env=with_key) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0)
    assert [sum(row["sent"] for row in json.loads(done.stdout)) for done in (first, second)] == [20, 0]
    assert backend.span_names() == NAMES


def test_flush_tells_of_what_was_rejected_and_resends_it(tmp_path, keep):
    write_run(tmp_path / "run", otlp=[("traces", 1, spans_body(name)) for name in NAMES])
    backend = keep(Backend(lambda seen: 404))
    assert cli("flush", tmp_path, "--to", backend.url).returncode == 1
    backend.answer = lambda seen: None

    later = cli("flush", tmp_path, "--to", backend.url)
    assert later.returncode == 1 and "--resend" in later.stderr
    assert "0 spans sent, 20 rejected earlier (HTTP 404)" in later.stdout

    again, last = (
        cli("flush", tmp_path, "--to", backend.url, "--resend"),
        cli("flush", tmp_path, "--to", backend.url),
    )
    assert (again.returncode, last.returncode) == (0, 0)
    assert backend.span_names() == NAMES


def test_a_backend_that_is_down_is_an_obstacle(backlog):
    obstacle, sent, rejected = drive(
        backlog, Destination("traces", f"http://127.0.0.1:{free_port()}/v1/traces")
    )

    assert (obstacle.kind, sent, rejected) == ("retry", 0, 0)
