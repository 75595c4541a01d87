"""The HTTP routes of an agent: OTLP, findings for ranks, digests from nodes, metrics and health."""

import asyncio
import contextlib
import gzip
import io
import socket
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status

from rankwatch.schema.agent import SIGNALS, Signal
from rankwatch.schema.link import ATTEMPT_PATH, FINDINGS_PATH
from rankwatch_agent.cluster.messages import DIGEST_PATH
from rankwatch_agent.otlp.json_encoding import from_json, to_json
from rankwatch_agent.otlp.refusal import MAX_REQUEST_BYTES, RETRY_AFTER_S, Refusal, check_token
from rankwatch_agent.otlp.signals import JSON, PROTOBUF, SHAPES
from rankwatch_agent.receive.connections import Connections
from rankwatch_agent.receive.intake import Intake
from rankwatch_agent.receive.tls import ServerTls

MSGPACK = "application/msgpack"

_BODY_TIMEOUT_S = 30.0
_MAX_SETTLE_WAIT_S = 60.0
_TOO_LARGE = f"a request may hold {MAX_REQUEST_BYTES >> 20} MiB, before and after decompression"

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(
    pipeline: Intake,
    token: str | None,
    listener: socket.socket | Path,
    digests_only: bool = False,
    tls: ServerTls | None = None,
) -> AsyncIterator[None]:
    """`listener` is a bound socket, or the path of a Unix socket to make."""
    connections = Connections()
    routes = _Routes(pipeline, token, connections, needs_certificate=bool(tls and tls.client_ca))
    app = web.Application(middlewares=[routes.guard])
    app.router.add_post(DIGEST_PATH, routes.digest)
    app.router.add_get("/healthz", routes.health)
    if not digests_only:
        app.router.add_get(FINDINGS_PATH, routes.findings)
        app.router.add_post(ATTEMPT_PATH, routes.attempt)
        app.router.add_get("/metrics", routes.metrics)
        for signal in SIGNALS:
            app.router.add_post(f"/v1/{signal}", partial(routes.export, signal))
    runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=1.0)
    await runner.setup()
    try:
        if isinstance(listener, Path):
            await web.UnixSite(runner, listener).start()
            yield
        else:
            assert runner.server is not None
            async with connections.accepting(listener, runner.server, tls.context if tls else None):
                yield
    finally:
        await runner.cleanup()


class _Routes:
    def __init__(
        self, pipeline: Intake, token: str | None, connections: Connections, needs_certificate: bool
    ) -> None:
        self._connections = connections
        self._needs_certificate = needs_certificate
        self._pipeline = pipeline
        self._token = token

    @web.middleware
    async def guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            if request.path != "/healthz":
                self._admit(request)
            return await handler(request)
        except Refusal as refusal:
            self._pipeline.count_refusal(refusal)
            response = _reply(request, Status(code=refusal.grpc_code, message=str(refusal)))
            response.set_status(refusal.http_status)
            if refusal.retryable:
                response.headers["Retry-After"] = str(RETRY_AFTER_S)
            if refusal.reason == "unauthenticated":
                response.headers["WWW-Authenticate"] = "Bearer"
            return response

    def _admit(self, request: web.Request) -> None:
        if self._needs_certificate and not request.get_extra_info("peercert"):
            raise Refusal("unauthenticated", "this agent needs a client certificate")
        check_token(request.headers.get("Authorization", ""), self._token)
        if connection := request.get_extra_info("socket"):
            self._connections.note_use(connection.fileno())

    async def export(self, signal: Signal, request: web.Request) -> web.Response:
        if request.content_type not in (PROTOBUF, JSON):
            raise Refusal("unsupported", f"Content-Type must be {PROTOBUF} or {JSON}")
        async with self._body(request) as body:
            if request.content_type == JSON:
                body = await asyncio.to_thread(_json_to_protobuf, signal, body)
            headers = await asyncio.wrap_future(self._pipeline.export(signal, body))
        response = _reply(request, SHAPES[signal].response())
        response.headers.update(headers)
        return response

    async def digest(self, request: web.Request) -> web.Response:
        # A web page can post a form to a loopback port, but not with a type of its own choice.
        if request.content_type not in (PROTOBUF, MSGPACK):
            raise Refusal("unsupported", f"Content-Type must be {MSGPACK}")
        async with self._body(request) as body:
            reply = await asyncio.wrap_future(self._pipeline.digest(body))
        return web.Response(body=reply, content_type=MSGPACK)

    async def attempt(self, request: web.Request) -> web.Response:
        if request.content_type != PROTOBUF:
            raise Refusal("unsupported", f"Content-Type must be {PROTOBUF}")
        try:
            run, restarts, start = (request.query[name] for name in ("run", "restarts", "start"))
            if not (restarts.isdecimal() and len(restarts) < 10):
                raise ValueError("restarts is not a count")
            attempt = await asyncio.to_thread(self._pipeline.claim_attempt, run, int(restarts), start)
        except (KeyError, ValueError) as error:
            raise Refusal("undecodable", f"expected run, restarts and start: {error}") from error
        return web.Response(text=str(attempt))

    async def findings(self, request: web.Request) -> web.Response:
        try:
            key = (request.query["run"], int(request.query["attempt"]))
            step = int(request.query.get("settle", -1))
            deadline = time.monotonic() + min(float(request.query.get("timeout", 0)), _MAX_SETTLE_WAIT_S)
        except (KeyError, ValueError) as error:
            raise Refusal(
                "undecodable", "expected run, attempt, and optionally settle and timeout"
            ) from error
        while self._pipeline.verdict_step(key) < step and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        reply = await asyncio.wrap_future(self._pipeline.findings(key))
        return web.Response(body=msgspec.msgpack.encode(reply), content_type=MSGPACK)

    async def metrics(self, request: web.Request) -> web.Response:
        render = await asyncio.wrap_future(self._pipeline.metrics_page())
        if render is None:
            raise web.HTTPNotFound
        page = await asyncio.to_thread(render)
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def health(self, request: web.Request) -> web.Response:
        """Anyone may ask, so the answer names no path and no destination."""
        problem = self._pipeline.problem()
        return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)

    @contextlib.asynccontextmanager
    async def _body(self, request: web.Request) -> AsyncIterator[bytes]:
        """Decompressed. It counts against the memory that requests may hold until the block ends."""
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        if encoding not in ("", "identity", "gzip"):
            raise Refusal("unsupported", "Content-Encoding must be gzip, or absent")
        if (request.content_length or 0) > MAX_REQUEST_BYTES:
            raise Refusal("too_large", _TOO_LARGE)
        with self._pipeline.allowance() as hold:
            try:
                body = await asyncio.wait_for(_read(request, hold), _BODY_TIMEOUT_S)
            except asyncio.TimeoutError as error:
                raise Refusal("busy", f"the body took over {_BODY_TIMEOUT_S:.0f} s to arrive") from error
            if encoding == "gzip":
                body = _gunzip(body)
                hold(len(body))
            yield body


async def _read(request: web.Request, hold: Callable[[int], None]) -> bytes:
    chunks, size = [], 0
    async for chunk in request.content.iter_any():
        size += len(chunk)
        if size > MAX_REQUEST_BYTES:
            raise Refusal("too_large", _TOO_LARGE)
        hold(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _gunzip(compressed: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
            body = file.read(MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal("undecodable", f"not gzip: {error}") from error
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal("too_large", _TOO_LARGE)
    return body


def _json_to_protobuf(signal: Signal, body: bytes) -> bytes:
    try:
        return from_json(body or b"{}", SHAPES[signal].request).SerializeToString()
    except DecodeError as error:
        raise Refusal("undecodable", f"not OTLP JSON: {error}") from error


def _reply(request: web.Request, message: Message) -> web.Response:
    if request.content_type == JSON:
        return web.Response(body=to_json(message), content_type=JSON)
    return web.Response(body=message.SerializeToString(), content_type=PROTOBUF)
