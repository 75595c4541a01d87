"""One agent core storing and forwarding spans, beside rotel, which forwards from memory."""

import contextlib
import http.client
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import psutil
from aiohttp import web
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks._servers import agent_command, cpu_seconds, free_port, on_one_core
from benchmarks.harness import at_least, at_most, print_table
from rankwatch.export.otlp import key_values, traces_request
from rankwatch_agent.otlp.signals import PROTOBUF, SHAPES, count_items

ROTEL = Path(__file__).parents[1] / ".tools/rotel/rotel/rotel-agent"
SECONDS = 12
# Each waits for its acknowledgement, and so for the disk. Requests that wait together share a commit.
SENDERS = 16
# The batch size of OpenTelemetry's SDKs.
SPANS_PER_REQUEST = 512
# Senders pause beyond this, so that the rate is one that forwarding keeps up with.
MOST_UNDELIVERED = 200_000
# Small enough that the cap is at work for most of the run.
STORE_MB = 64
MEGABYTE = 1 << 20


class Sink:
    """A backend that counts the spans of each request."""

    def __init__(self) -> None:
        self.counts: list[int] = []
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = web.Application(client_max_size=64 * MEGABYTE)
        app.router.add_post("/v1/{signal}", self._take)
        options = {"sock": listener, "handle_signals": False, "print": None, "access_log": None}
        threading.Thread(target=web.run_app, args=(app,), kwargs=options, daemon=True).start()

    async def _take(self, request: web.Request) -> web.Response:
        # A server that is killed leaves a request unfinished.
        with contextlib.suppress(ConnectionError):
            body = await request.read()
            if request.match_info["signal"] == "traces":
                self.counts.append(count_items("traces", SHAPES["traces"].request.FromString(body)))
        return web.Response(content_type=PROTOBUF)


def request_body() -> bytes:
    spans = [
        Span(
            trace_id=os.urandom(16),
            span_id=os.urandom(8),
            name="train.forward",
            start_time_unix_nano=time.time_ns(),
            end_time_unix_nano=time.time_ns(),
            attributes=key_values({"dl.iteration": number, "dl.rank": 3, "rankwatch.loss": 2.5}),
        )
        for number in range(SPANS_PER_REQUEST)
    ]
    return traces_request({"service.name": "benchmark"}, spans).SerializeToString()


def connect(protocol: str, port: int) -> Callable[[bytes], object]:
    if protocol == "gRPC":
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        return channel.unary_unary(f"/{SHAPES['traces'].service}/Export")
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(body: bytes) -> None:
        connection.request("POST", "/v1/traces", body, {"Content-Type": PROTOBUF})
        response = connection.getresponse()
        if response.read() or response.status != 200:
            raise RuntimeError(f"HTTP {response.status}")

    return post


@contextlib.contextmanager
def start(name: str, ports: dict[str, int], sink: Sink) -> Iterator[psutil.Process]:
    over_grpc, over_http = (f"127.0.0.1:{ports[protocol]}" for protocol in ("gRPC", "HTTP"))
    with tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-") as folder:
        command = agent_command(folder, "--grpc", over_grpc, "--http", over_http)
        variables = {"RANKWATCH_DESTINATIONS": sink.url, "RANKWATCH_STORE_MB": str(STORE_MB)}
        if name == "rotel":
            command = [
                str(ROTEL),
                "start",
                "--otlp-grpc-endpoint",
                over_grpc,
                "--otlp-http-endpoint",
                over_http,
            ]
            command += ["--exporter", "otlp", "--otlp-exporter-endpoint", sink.url]
            command += ["--otlp-exporter-protocol", "http", "--otlp-exporter-compression", "none"]
        with on_one_core(command, ports["HTTP"], **variables) as server:
            yield server


def measure(name: str, protocol: str) -> list[str]:
    sink, body, ports = Sink(), request_body(), {"gRPC": free_port(), "HTTP": free_port()}
    stop, acknowledged = threading.Event(), []

    def send() -> None:
        export = connect(protocol, ports[protocol])
        while not stop.is_set():
            if len(acknowledged) * SPANS_PER_REQUEST - sum(sink.counts) > MOST_UNDELIVERED:
                time.sleep(0.005)
            else:
                acknowledged.append(export(body))

    with start(name, ports, sink) as server:
        senders = [threading.Thread(target=send) for _ in range(SENDERS)]
        started_s, cpu_s, memory = time.monotonic(), cpu_seconds(server), []
        for sender in senders:
            sender.start()
        while time.monotonic() - started_s < SECONDS:
            time.sleep(0.1)
            memory.append(server.memory_info().rss / MEGABYTE)
        delivered, cpu_s = sum(sink.counts), cpu_seconds(server) - cpu_s
        rate = delivered / (time.monotonic() - started_s)
        stop.set()
        for sender in senders:
            sender.join()
        while (
            sum(sink.counts) < len(acknowledged) * SPANS_PER_REQUEST
            and time.monotonic() - started_s < SECONDS + 5
        ):
            time.sleep(0.05)
    lost = len(acknowledged) * SPANS_PER_REQUEST - sum(sink.counts)
    third = len(memory) // 3
    peaks = " / ".join(f"{max(memory[at * third : (at + 1) * third]):.0f}" for at in range(3))
    targets = f"{at_least(rate, 50_000)}; {at_most(max(memory), 150)}" if name == "rankwatch" else ""
    return [name, protocol, f"{rate:,.0f}", f"{delivered / cpu_s:,.0f}", str(lost), peaks, targets]


def main() -> None:
    names = ["rankwatch", "rotel"] if ROTEL.exists() else ["rankwatch"]
    print_table(
        f"One core for {SECONDS} s; {SENDERS} senders, {SPANS_PER_REQUEST} spans a request",
        ["Server", "In", "Spans/s", "Per CPU second", "Lost", "Peak MB in each third", "Targets"],
        [measure(name, protocol) for protocol in ("HTTP", "gRPC") for name in names],
    )
    if not ROTEL.exists():
        print("rotel was left out: scripts/install/servers-collectors.sh installs it.")


if __name__ == "__main__":
    main()
