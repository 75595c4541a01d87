"""Sends OTLP over HTTP."""

import gzip
import http.client
import time
import urllib.request
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from rankwatch.schema.link import is_loopback
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.outcome import MAX_REPLY_BYTES, Outcome, taken
from rankwatch_agent.otlp.json_encoding import from_json, to_json
from rankwatch_agent.otlp.signals import JSON, PROTOBUF, SHAPES


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._is_json = destination.protocol == "http/json"
        self._headers = {"user-agent": "rankwatch", **destination.headers}
        self._headers["content-type"] = JSON if self._is_json else PROTOBUF
        if destination.gzip:
            self._headers["content-encoding"] = "gzip"

    def send(self, body: bytes) -> Outcome:
        destination, shape = self._destination, SHAPES[self._destination.signal]
        if self._is_json:
            body = to_json(shape.request.FromString(body))
        if destination.gzip:
            body = gzip.compress(body, compresslevel=1)
        request = urllib.request.Request(destination.url, body, self._headers)
        try:
            with self._opener().open(request, timeout=destination.timeout_s) as response:
                reply = response.read(MAX_REPLY_BYTES)
        except (OSError, http.client.HTTPException) as error:
            return Outcome("retry", str(getattr(error, "reason", error)))
        status = response.status
        if 200 <= status < 300:
            return taken(destination.signal, self._decode(reply, shape.response))
        detail = f"HTTP {status} {self._decode(reply, Status).message or response.reason}"
        if status in (429, 502, 503, 504):
            return Outcome("retry", detail, retry_after_s=_seconds(response.headers.get("Retry-After", "")))
        if status in (401, 403, 407) or status < 400:
            return Outcome("denied", detail)
        return Outcome("too_large" if status == 413 else "invalid" if status == 400 else "refused", detail)

    def _opener(self) -> urllib.request.OpenerDirector:
        """It follows no redirect, which would hand the headers to another host.

        It is made for each request, so that renewed certificates are read.
        """
        opener = urllib.request.OpenerDirector()
        parts = urlsplit(self._destination.url)
        opener.add_handler(urllib.request.UnknownHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        if parts.scheme == "https":
            opener.add_handler(urllib.request.HTTPSHandler(context=self._destination.tls_context()))
        if not is_loopback(parts.hostname or ""):
            opener.add_handler(urllib.request.ProxyHandler())
        return opener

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
