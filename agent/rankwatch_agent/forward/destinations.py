"""Where telemetry goes: OpenTelemetry's variables and the `destinations` setting, checked and made plain."""

import base64
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from rankwatch.schema.agent import SIGNALS, Signal
from rankwatch.settings.agent import DESTINATIONS
from rankwatch.settings.load import Settings
from rankwatch.settings.setting import positive_number, switch
from rankwatch_agent.errors import CommandError

_PROTOCOLS = ("grpc", "http/protobuf", "http/json")
_FILES = ("certificate", "client_certificate", "client_key")
_OPTIONS = ("endpoint", "protocol", "headers", "compression", "timeout", "insecure", *_FILES)
_GRPC_PORT = 4317


@dataclass(frozen=True)
class Destination:
    """One signal's way to one backend."""

    signal: Signal
    # The whole URL for HTTP; scheme, host and port for gRPC. It holds no user name or password.
    url: str = field(repr=False)
    protocol: str = "http/protobuf"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    gzip: bool = False
    timeout_s: float = 10.0
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None

    @property
    def name(self) -> str:
        """For messages, labels and cursors: without the query, which can hold a key."""
        return self.url.partition("?")[0].removesuffix(f"/v1/{self.signal}")

    @property
    def lane(self) -> str:
        return f"{self.signal} {self.name}"

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.client_certificate:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(self.client_certificate, self.client_key, password="")
        return context


def configured_destinations(
    settings: Settings, environ: Mapping[str, str] = os.environ
) -> tuple[list[Destination], list[str]]:
    """The destinations that can be used, and a line about each that cannot."""
    found: list[Destination] = []
    problems: list[str] = []
    for signal in SIGNALS:
        try:
            found += _from_variables(signal, environ)
        except ValueError as error:
            problems.append(f"OTEL_EXPORTER_OTLP_*: {error}")
    for number, entry in enumerate(settings[DESTINATIONS], 1):
        try:
            found += _from_entry(entry)
        except ValueError as error:
            problems.append(f"destinations, entry {number}: {error}")
    return list({destination.lane: destination for destination in found}.values()), list(
        dict.fromkeys(problems)
    )


def checked_destinations(settings: Settings) -> list[Destination]:
    """On the command line one that cannot be used is refused."""
    destinations, problems = configured_destinations(settings)
    if problems:
        raise CommandError("; ".join(problems))
    return destinations


def _from_variables(signal: Signal, environ: Mapping[str, str]) -> list[Destination]:
    def read(prefix: str) -> dict[str, str]:
        values = {option: environ.get(f"{prefix}{option}".upper(), "").strip() for option in _OPTIONS}
        return {option: value for option, value in values.items() if value}

    own = read(f"OTEL_EXPORTER_OTLP_{signal}_")
    options = {**read("OTEL_EXPORTER_OTLP_"), **own}
    if (
        "endpoint" not in options
        or environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none"
    ):
        return []
    return [_destination(signal, options, is_base="endpoint" not in own)]


def _from_entry(entry: Mapping[Any, Any]) -> list[Destination]:
    options = {str(key).strip().lower().replace("-", "_"): value for key, value in entry.items()}
    if unknown := sorted(options.keys() - {*_OPTIONS, "signals"}):
        raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(_OPTIONS)} and signals")
    written = options.get("signals") or list(SIGNALS)
    names = {
        str(name).strip().lower()
        for name in (written if isinstance(written, list) else str(written).split(","))
    }
    if not names <= set(SIGNALS):
        raise ValueError("signals must be among traces, metrics and logs")
    return [_destination(signal, options, is_base=True) for signal in SIGNALS if signal in names]


def _destination(signal: Signal, options: Mapping[str, Any], is_base: bool) -> Destination:
    parts = _endpoint(options)
    protocol = str(
        options.get("protocol") or ("grpc" if parts.port == _GRPC_PORT else "http/protobuf")
    ).lower()
    if protocol not in _PROTOCOLS:
        raise ValueError(f"protocol must be one of {', '.join(_PROTOCOLS)}")
    compression = str(options.get("compression") or "none").lower()
    if compression not in ("gzip", "none"):
        raise ValueError("compression must be gzip or none")
    headers = _headers(options.get("headers") or {})
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers.setdefault("authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
    if protocol == "grpc":
        parts = parts._replace(path="", query="")
    elif is_base:
        parts = parts._replace(path=f"{parts.path.rstrip('/')}/v1/{signal}")
    files = {
        key: os.path.abspath(os.path.expanduser(str(options[key]))) for key in _FILES if options.get(key)
    }
    destination = Destination(
        signal, parts.geturl(), protocol, headers, compression == "gzip", _timeout_s(options), **files
    )
    _check_files(destination, files)
    return destination


def _endpoint(options: Mapping[str, Any]) -> SplitResult:
    written = str(options.get("endpoint") or "").strip()
    if "://" not in written:
        written = f"{'http' if switch(options.get('insecure') or False) else 'https'}://{written}"
    try:
        parts = urlsplit(written)
        if (
            parts.scheme in ("http", "https")
            # Raises for an empty or overlong label, as each connection otherwise would.
            and (parts.hostname or "").encode("idna")
            and parts.port != 0
            and re.fullmatch("[!-~]+", written)
        ):
            return parts
    except ValueError:
        pass
    raise ValueError("endpoint must be an http or https URL, such as http://collector:4318")


def _headers(written: Any) -> dict[str, str]:
    if isinstance(written, dict):
        pairs = [(str(key), "" if value is None else "=", str(value)) for key, value in written.items()]
    else:
        pairs = [pair.partition("=") for pair in str(written).split(",") if pair.strip()]
        pairs = [(unquote(key), equals, unquote(value)) for key, equals, value in pairs]
    for key, equals, value in pairs:
        if not (
            equals and re.fullmatch(r"[A-Za-z0-9_.-]+", key.strip()) and re.fullmatch("[ -~]*", value.strip())
        ):
            raise ValueError("headers must be name=value pairs of printable ASCII, separated by commas")
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _timeout_s(options: Mapping[str, Any]) -> float:
    try:
        timeout = positive_number(options.get("timeout") or 10_000)
    except ValueError as error:
        raise ValueError(f"timeout: {error}") from None
    # The specification says milliseconds, and OpenTelemetry's Python SDK reads the same variable as seconds.
    return timeout if timeout < 100 else timeout / 1000


def _check_files(destination: Destination, files: Mapping[str, str]) -> None:
    if "client_key" in files and "client_certificate" not in files:
        raise ValueError("client_key needs client_certificate")
    if files:
        try:
            destination.tls_context()
        except OSError as error:
            raise ValueError(f"cannot load {' or '.join(files.values())}: {error.strerror}") from error
