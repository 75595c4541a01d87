"""OpenTelemetry's variables and the config file name destinations as their specification and docs say."""

from dataclasses import replace

import pytest

from rankwatch.settings.load import load_settings
from rankwatch_agent.forward.destinations import configured_destinations, warnings_about


def configured(config=None, **variables):
    environ = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    settings = load_settings({"RANKWATCH_CONFIG": str(config)} if config else {})
    assert settings.problems == []
    return configured_destinations(settings, environ)


def test_with_no_endpoint_nothing_leaves():
    assert configured(ENDPOINT=" ", HEADERS="a=b") == ([], [])


def test_the_general_endpoint_is_a_base_and_a_signal_s_own_is_used_as_written():
    found, _ = configured(ENDPOINT="http://backend:4318/otlp/", LOGS_ENDPOINT="https://logs/push")

    assert [destination.url for destination in found] == [
        "http://backend:4318/otlp/v1/traces",
        "http://backend:4318/otlp/v1/metrics",
        "https://logs/push",
    ]


@pytest.mark.parametrize(
    ("variables", "protocol", "url"),
    [
        ({"ENDPOINT": "http://backend:4317"}, "grpc", "http://backend:4317"),
        ({"ENDPOINT": "backend:4317"}, "grpc", "https://backend:4317"),
        ({"ENDPOINT": "dns:///backend:99"}, "grpc", "https://backend:99"),
        ({"ENDPOINT": "dns://resolver/backend:99", "INSECURE": "true"}, "grpc", "http://backend:99"),
        ({"ENDPOINT": "dns:4317"}, "grpc", "https://dns:4317"),
        ({"ENDPOINT": "unix:///run/otlp.sock"}, "grpc", "unix:///run/otlp.sock"),
        ({"ENDPOINT": "backend:99", "INSECURE": "TRUE", "PROTOCOL": "GRPC"}, "grpc", "http://backend:99"),
        (
            {"ENDPOINT": "http://[::1]:4317", "PROTOCOL": "http/json"},
            "http/json",
            "http://[::1]:4317/v1/traces",
        ),
    ],
)
def test_protocol_and_scheme(variables, protocol, url):
    first = configured(**variables)[0][0]

    assert (first.protocol, first.url) == (protocol, url)


@pytest.mark.parametrize(("written", "seconds"), [("2500", 2.5), ("30", 30)])
def test_a_timeout_is_read_in_the_unit_that_makes_sense(written, seconds):
    assert configured(ENDPOINT="http://backend", TIMEOUT=written)[0][0].timeout_s == seconds


def test_credentials_are_sent_but_never_shown():
    first = configured(ENDPOINT="https://me:hunter2@backend?key=hunter2", HEADERS="X-Key = hunter2%2C")[0][0]

    assert first.headers == {"x-key": "hunter2,", "authorization": "Basic bWU6aHVudGVyMg=="}
    assert "hunter2" not in f"{first!r} {first.name} {first.lane}"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"ENDPOINT": "ftp://backend"}, "endpoint must be"),
        ({"ENDPOINT": "http://backend..example:4318"}, "endpoint must be"),
        ({"ENDPOINT": "unix:/run/otlp.sock", "PROTOCOL": "http/json"}, "needs the protocol grpc"),
        ({"HEADERS": "key=hunter2%0D%0AHost: other"}, "headers must be"),
        ({"CERTIFICATE": "/no/such.pem"}, "cannot load /no/such.pem"),
    ],
)
def test_a_bad_value_is_named_once_and_nothing_goes_there(variables, cause):
    found, (problem,) = configured(**{"ENDPOINT": "https://backend", **variables})

    assert found == []
    assert cause in problem and "hunter2" not in problem


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TIMEOUT", "0"),
        ("TIMEOUT", "soon"),
        ("COMPRESSION", "zstd"),
        ("PROTOCOL", "thrift"),
        ("INSECURE", "?"),
    ],
)
def test_an_option_that_is_not_understood_gets_one_warning_and_its_default(name, value):
    found, problems = configured(ENDPOINT="http://backend:4318", **{name: value})

    (warning,) = warnings_about(found)
    assert warning.startswith(f"OTEL_EXPORTER_OTLP_{name}: ") and problems == []
    assert [replace(one, warnings=()) for one in found] == configured(ENDPOINT="http://backend:4318")[0]


def test_the_file_adds_destinations_with_options_of_their_own(tmp_path):
    config = tmp_path / "rankwatch.toml"
    config.write_text(
        '[[destinations]]\nEndpoint = "http://loki:3100/otlp"\nsignals = "Logs"\nheaders = {X-Org = 7}\n'
        '[[destinations]]\nendpoint = "http://other"\ncompresion = "gzip"\n'
    )

    found, (problem,) = configured(config, TRACES_ENDPOINT="http://jaeger:4317", HEADERS="key=theirs")

    assert [(one.lane, one.headers) for one in found] == [
        ("traces http://jaeger:4317", {"key": "theirs"}),
        ("logs http://loki:3100/otlp", {"x-org": "7"}),
    ]
    assert problem.startswith("destinations, entry 2: unknown key 'compresion'")
