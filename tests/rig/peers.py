"""What the agent talks to in these tests: a backend that can misbehave, and the agent as a process."""

import concurrent.futures
import contextlib
import gzip
import http.client
import re
import signal
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.export.otlp import traces_request
from rankwatch_agent.enrich.resources import scalar_attributes
from rankwatch_agent.otlp.json_encoding import from_json
from rankwatch_agent.otlp.signals import JSON, PROTOBUF, SHAPES
from rig import BIN, clean_env, wait_until


def spans_body(*names, resource=None):
    spans = [Span(trace_id=b"t" * 16, span_id=b"s" * 8, name=str(name)) for name in names]
    return traces_request(resource or {"service.name": "test"}, spans).SerializeToString()


def items_of(signal_name, requests):
    """(resource attributes, item) for each span, metric or log record."""
    groups, scopes, items = SHAPES[signal_name].levels
    return [
        (resource, item)
        for request in requests
        for group in getattr(request, groups)
        for resource in [scalar_attributes(group.resource.attributes)]
        for scope in getattr(group, scopes)
        for item in getattr(scope, items)
    ]


def stored_items(run, signal_name):
    return items_of(signal_name, map(SHAPES[signal_name].request.FromString, run.otlp(signal_name)))


class Seen(NamedTuple):
    signal: str
    headers: dict
    body: bytes
    request: object


class _Recorder:
    """`answer` decides each reply. `taken` holds the requests that it accepted, `seen` all."""

    def __init__(self, answer):
        self.answer = answer or (lambda seen: None)
        self.seen, self.taken = [], []

    def items(self, signal_name):
        return items_of(signal_name, [seen.request for seen in self.taken if seen.signal == signal_name])

    def span_names(self):
        return [span.name for _, span in self.items("traces")]


class Backend(_Recorder):
    """OTLP/HTTP. `answer` gives None to accept, or a status, or (status, headers, body)."""

    def __init__(self, answer=None, port=0, tls=None):
        super().__init__(answer)
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.backend = self
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        backend, body = self.server.backend, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        signal_name = self.path.partition("?")[0].rpartition("/")[2]
        kind = SHAPES[signal_name].request
        request = from_json(body, kind) if self.headers["Content-Type"] == JSON else kind.FromString(body)
        seen = Seen(signal_name, {key.lower(): value for key, value in self.headers.items()}, body, request)
        backend.seen.append(seen)
        reply = backend.answer(seen) or 200
        status, headers, content = reply if isinstance(reply, tuple) else (reply, {}, b"")
        if status == 200:
            backend.taken.append(seen)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class GrpcBackend(_Recorder):
    """OTLP/gRPC. `answer` gives None to accept, or (status code, trailing metadata)."""

    def __init__(self, answer=None, credentials=None):
        super().__init__(answer)
        handlers = [
            grpc.method_handlers_generic_handler(shape.service, {"Export": self._handler(name)})
            for name, shape in SHAPES.items()
        ]
        self._server = grpc.server(concurrent.futures.ThreadPoolExecutor(3), handlers)
        if credentials:
            self.url = f"https://127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def _handler(self, signal_name):
        def export(body, context):
            request = SHAPES[signal_name].request.FromString(body)
            self.seen.append(seen := Seen(signal_name, dict(context.invocation_metadata()), body, request))
            if refusal := self.answer(seen):
                context.set_trailing_metadata(refusal[1])
                context.abort(refusal[0], "refused")
            self.taken.append(seen)
            return b""

        return grpc.unary_unary_rpc_method_handler(export)

    def close(self):
        self._server.stop(0).wait()


def mutual_tls(authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class AgentProcess:
    """`rankwatch agent` on free ports, with its run folders in `folder`/runs."""

    def __init__(self, folder, *arguments, env=None, port=0):
        self.runs = folder / "runs"
        self._token = (env or {}).get("RANKWATCH_TOKEN")
        self._lines = []
        command = [BIN / "rankwatch", "agent", "--dir", self.runs, "--http", f"127.0.0.1:{port}", *arguments]
        env = clean_env(**{"RANKWATCH_STRICT": 1, "RANKWATCH_DRAIN_SECONDS": 0.2, **(env or {})})
        self.process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        self._reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._reader.start()
        wait_until(lambda: "agent takes" in self.stderr or not self._reader.is_alive(), "the agent to listen")
        ports = dict(re.findall(r"OTLP/(\w+) on 127.0.0.1:(\d+)", self.stderr))
        assert ports, self.stderr
        self.port = int(ports["HTTP"])
        self.url, self.grpc_address = f"http://127.0.0.1:{self.port}", f"127.0.0.1:{ports.get('gRPC')}"

    def _read_stderr(self):
        with self.process.stderr as lines:
            for line in lines:
                self._lines.append(line)

    @property
    def stderr(self):
        return "".join(self._lines)

    def request(self, path, body=None, **headers):
        """Underscores in header names stand for hyphens."""
        usual = {"Content_Type": PROTOBUF, "Authorization": f"Bearer {self._token}"}
        named = {name.replace("_", "-"): value for name, value in {**usual, **headers}.items()}
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as connection:
            # A refusal may come, and the connection close, before the whole body is sent.
            with contextlib.suppress(BrokenPipeError):
                connection.request("GET" if body is None else "POST", path, body, named)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def samples(self, name):
        """From /metrics: (labels, value) for each series of that name."""
        families = text_string_to_metric_families(self.request("/metrics").body.decode())
        return [(one.labels, one.value) for family in families for one in family.samples if one.name == name]

    def total(self, metric, **labels):
        return sum(value for found, value in self.samples(metric) if labels.items() <= found.items())

    def close(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait(120)
        self._reader.join(120)
        assert "Traceback" not in self.stderr, self.stderr
