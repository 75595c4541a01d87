"""Sends OTLP over HTTP."""

import gzip
import time
import urllib.request
import zlib
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from rankwatch.schema.link import is_loopback
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.outcome import MAX_REPLY_BYTES, USER_AGENT, Outcome, taken
from rankwatch_agent.otlp.json_encoding import from_json, to_json
from rankwatch_agent.otlp.signals import JSON, PROTOBUF, SHAPES


class HttpTransport:
    """It keeps its connection open from one request to the next."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._is_json = destination.protocol == "http/json"
        self._headers = {"user-agent": USER_AGENT, **destination.headers}
        self._headers["content-type"] = JSON if self._is_json else PROTOBUF
        if destination.gzip or destination.deflate:
            self._headers["content-encoding"] = "gzip" if destination.gzip else "deflate"
        self._pool: urllib3.PoolManager | None = None

    def send(self, body: bytes) -> Outcome:
        try:
            response, reply = self._post(body)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            # The next pool reads renewed certificates.
            if self._pool:
                self._pool.clear()
            self._pool = None
            return Outcome("retry", str(error.__cause__ or error.__context__ or error))
        if 200 <= response.status < 300:
            signal = self._destination.signal
            return taken(signal, self._decode(reply, SHAPES[signal].response))
        return replace(self._failure(response, reply), code=response.status)

    def speaks_otlp(self) -> bool:
        """An empty request is valid and stores nothing. A web page in reply is no OTLP."""
        try:
            response, _ = self._post(b"")
        except (OSError, urllib3.exceptions.HTTPError):
            return False
        return response.status == 200 and response.headers.get("Content-Type", PROTOBUF) == PROTOBUF

    def _post(self, body: bytes) -> tuple[Any, bytes]:
        destination = self._destination
        if self._is_json:
            body = to_json(SHAPES[destination.signal].request.FromString(body))
        if destination.gzip or destination.deflate:
            body = gzip.compress(body, 1) if destination.gzip else zlib.compress(body, 1)
        self._pool = self._pool or self._open_pool()
        # A redirect would hand the headers to another host.
        response = self._pool.urlopen(
            "POST",
            destination.url,
            body=body,
            headers=self._headers,
            timeout=destination.timeout_s,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        reply = response.read(MAX_REPLY_BYTES)
        if not response.closed:
            response.close()
        response.release_conn()
        return response, reply

    def _open_pool(self) -> urllib3.PoolManager:
        parts = urlsplit(self._destination.url)
        tls = self._destination.tls_context() if parts.scheme == "https" else None
        proxy = urllib.request.getproxies().get(parts.scheme)
        if not proxy or is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
            return urllib3.PoolManager(ssl_context=tls)
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
        return urllib3.ProxyManager(proxy, proxy_headers=headers, ssl_context=tls)

    def _failure(self, response: Any, reply: bytes) -> Outcome:
        status = response.status
        detail = f"HTTP {status} {self._decode(reply, Status).message or response.reason}"
        if status in (429, 502, 503, 504):
            return Outcome("retry", detail, retry_after_s=_seconds(response.headers.get("Retry-After", "")))
        if status in (401, 403, 407) or status < 400:
            return Outcome("denied", detail)
        return Outcome("too_large" if status == 413 else "invalid" if status == 400 else "refused", detail)

    def _decode(self, reply: bytes, kind: Any) -> Any:
        """The status code decides; a body that a proxy wrote says nothing more."""
        try:
            return from_json(reply, kind) if self._is_json else kind.FromString(reply)
        except DecodeError:
            return kind()


def _seconds(retry_after: str) -> float | None:
    try:
        if retry_after.strip().isdecimal():
            return float(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return None
