"""Where telemetry goes: OpenTelemetry's variables and the `destinations` setting, checked and made plain."""

import base64
import os
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from opentelemetry.exporter.otlp.proto.http import Compression

from rankwatch.schema.agent import SIGNALS, Signal
from rankwatch.settings.agent import DESTINATIONS
from rankwatch.settings.load import Settings
from rankwatch.settings.setting import positive_number, switch
from rankwatch_agent.errors import CommandError

_PROTOCOLS = ("grpc", "http/protobuf", "http/json")
_FILES = ("certificate", "client_certificate", "client_key")
_OPTIONS = ("endpoint", "protocol", "headers", "compression", "timeout", "insecure", *_FILES)
_GRPC_PORT = 4317
_TIMEOUT_S = 10.0

_T = TypeVar("_T")


@dataclass(frozen=True)
class Destination:
    """One signal's way to one backend."""

    signal: Signal
    # The whole URL for HTTP; scheme, host and port, or "unix:PATH", for gRPC. It holds no password.
    url: str = field(repr=False)
    protocol: str = "http/protobuf"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    gzip: bool = False
    timeout_s: float = _TIMEOUT_S
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    deflate: bool = False
    # As written, where gRPC's own resolvers have to read it.
    grpc_target: str | None = None
    # Where to go if it turns out to speak only HTTP: a distro sets the protocol to gRPC unasked.
    http_url: str | None = field(default=None, repr=False)
    # About options that were passed over.
    warnings: tuple[str, ...] = ()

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


def warnings_about(destinations: Iterable[Destination]) -> list[str]:
    return list(dict.fromkeys(warning for destination in destinations for warning in destination.warnings))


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
    warnings = []
    # OpenTelemetry's rule for its variables. A mistake in our own file is refused.
    for option, parse in _PARSERS.items():
        try:
            _option(options, option, parse, None)
        except ValueError as error:
            variable = f"OTEL_EXPORTER_OTLP_{f'{signal}_' * (option in own)}{option}".upper()
            warnings.append(f"{variable}: {error}; the default is used")
            del options[option]
    is_base = "endpoint" not in own
    destination = replace(_destination(signal, options, is_base), warnings=tuple(warnings))
    if (
        options.get("protocol", "").lower() == "grpc"
        and "protocol" not in own
        and not destination.grpc_target
    ):
        over_http = _destination(signal, {**options, "protocol": "http/protobuf"}, is_base)
        destination = replace(destination, http_url=over_http.url)
    return [destination]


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
    written = str(options.get("endpoint") or "").strip()
    target = written if re.match("dns:(?![0-9]+$)|unix:(?![0-9]+$)", written) else None
    parts = _endpoint(written, _option(options, "insecure", switch, False))
    usual = "grpc" if target or parts.port == _GRPC_PORT else "http/protobuf"
    protocol = _option(options, "protocol", _protocol, usual)
    if target and protocol != "grpc":
        raise ValueError("a dns: or unix: endpoint needs the protocol grpc")
    compression = _option(options, "compression", _compression, Compression.NoCompression)
    headers = _headers(options.get("headers") or {})
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers.setdefault("authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    parts = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
    if protocol == "grpc":
        parts = parts._replace(path="", query="")
    elif is_base:
        parts = parts._replace(path=f"{parts.path.rstrip('/')}/v1/{signal}")
    files: dict[str, Any] = {
        key: os.path.abspath(os.path.expanduser(str(options[key]))) for key in _FILES if options.get(key)
    }
    destination = Destination(
        signal,
        written if parts.scheme == "unix" else parts.geturl(),
        protocol,
        headers,
        gzip=compression is Compression.Gzip,
        deflate=compression is Compression.Deflate,
        timeout_s=_option(options, "timeout", _timeout_s, _TIMEOUT_S),
        grpc_target=target,
        **files,
    )
    _check_files(destination, files)
    return destination


def _option(options: Mapping[str, Any], name: str, parse: Callable[[Any], _T], default: _T) -> _T:
    return parse(options[name]) if options.get(name) else default


def _endpoint(written: str, insecure: bool) -> SplitResult:
    if re.fullmatch("unix:(?![0-9]+$).+", written):
        return urlsplit("unix:")
    written = re.sub("^dns:(?![0-9]+$)(//[^/]*/)?", "", written)
    if "://" not in written:
        written = f"{'http' if insecure else 'https'}://{written}"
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


def _protocol(written: Any) -> str:
    if str(written).lower() not in _PROTOCOLS:
        raise ValueError(f"protocol must be one of {', '.join(_PROTOCOLS)}")
    return str(written).lower()


def _compression(written: Any) -> Compression:
    try:
        return Compression(str(written).lower())
    except ValueError:
        raise ValueError(
            f"compression must be one of {', '.join(one.value for one in Compression)}"
        ) from None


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


def _timeout_s(written: Any) -> float:
    try:
        timeout = positive_number(written)
    except ValueError as error:
        raise ValueError(f"timeout: {error}") from None
    # The specification says milliseconds, and OpenTelemetry's Python SDK reads the same variable as seconds.
    return timeout if timeout < 100 else timeout / 1000


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "protocol": _protocol,
    "compression": _compression,
    "timeout": _timeout_s,
    "insecure": switch,
}


def _check_files(destination: Destination, files: Mapping[str, str]) -> None:
    if "client_key" in files and "client_certificate" not in files:
        raise ValueError("client_key needs client_certificate")
    if files:
        try:
            destination.tls_context()
        except OSError as error:
            raise ValueError(f"cannot load {' or '.join(files.values())}: {error.strerror}") from error
