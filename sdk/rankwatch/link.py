"""A rank's HTTP connection to its agent, or an agent's to the gateway."""

# Sockets would import it on the export thread, and a worker forked meanwhile could then never import it.
import encodings.idna  # noqa: F401
import http.client
import socket
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

from rankwatch.settings.load import Settings
from rankwatch.settings.tls import TLS_CA, TLS_CERTIFICATE, TLS_KEY

_RETRYABLE = (429, 502, 503, 504)
_MAX_REPLY_BYTES = 4 << 20


class Unreachable(Exception):
    """Worth another try later."""


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class _TlsConnection(http.client.HTTPConnection):
    """It reads its files when it connects, so that one which is missing is a failure like any other."""

    default_port = http.client.HTTPS_PORT

    def __init__(self, host: str, port: int | None, settings: Settings) -> None:
        super().__init__(host, port)
        self._settings = settings
        self._context: ssl.SSLContext | None = None

    def connect(self) -> None:
        context = self._context = self._context or self._load_files()
        super().connect()
        self.sock = context.wrap_socket(self.sock, server_hostname=self.host)

    def _load_files(self) -> ssl.SSLContext:
        authority, certificate, key = (self._settings[name] for name in (TLS_CA, TLS_CERTIFICATE, TLS_KEY))
        try:
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                # Without a password, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            files = " or ".join(filter(None, (authority, certificate, key)))
            raise OSError(f"cannot load {files}: {error.strerror}") from error
        return context


class Link:
    """`address` is an http(s) URL or the path of a Unix socket. One thread uses it."""

    def __init__(self, address: str, token: str | None, settings: Settings) -> None:
        parts = urlsplit(address)
        self._connection: http.client.HTTPConnection
        if parts.scheme == "https":
            self._connection = _TlsConnection(parts.hostname or "", parts.port, settings)
        elif parts.scheme == "http":
            self._connection = http.client.HTTPConnection(parts.hostname or "", parts.port)
        else:
            self._connection = _UnixConnection(address)
        self._base_path = parts.path if parts.scheme else ""
        self._headers = {"Content-Type": "application/x-protobuf"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    @property
    def connected(self) -> bool:
        return self._connection.sock is not None

    def close(self) -> None:
        self._connection.close()

    def request(self, path: str, body: bytes | None, timeout_s: float) -> Reply:
        """POST, or GET without a body."""
        connection = self._connection
        connection.timeout = timeout_s
        try:
            if connection.sock:
                connection.sock.settimeout(timeout_s)
            connection.request("GET" if body is None else "POST", self._base_path + path, body, self._headers)
            response = connection.getresponse()
            reply = Reply(response.status, response.headers, response.read(_MAX_REPLY_BYTES))
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise Unreachable(str(error) or type(error).__name__) from error
        if reply.status in _RETRYABLE:
            raise Unreachable(f"HTTP {reply.status}")
        return reply
