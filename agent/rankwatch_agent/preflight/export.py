"""Sends a node's checks over OTLP: a log event and two gauges for each, and a finding for a wrong result."""

import time
from concurrent.futures import ThreadPoolExecutor

from rankwatch.export import otlp
from rankwatch.identity.resource import TELEMETRY_SDK, configured_resource, kubernetes_attributes
from rankwatch.schema.agent import Signal
from rankwatch.schema.findings import Finding
from rankwatch.schema.preflight import CHECK_EVENT, DURATION, FAILED
from rankwatch.schema.records import Attribute, Event, Source
from rankwatch.settings.core import AGENT, TOKEN
from rankwatch.settings.load import Settings
from rankwatch_agent.forward.destinations import Destination, checked_destinations
from rankwatch_agent.forward.forwarder import retry_delay_s
from rankwatch_agent.forward.transports import transport_for
from rankwatch_agent.otlp.counters import reading
from rankwatch_agent.preflight.results import Check, Report

_SIGNALS: tuple[Signal, ...] = ("metrics", "logs")
_TRIES = 3
_LONGEST_WAIT_S = 2.0


def preflight_destinations(settings: Settings) -> list[Destination]:
    if agent := settings[AGENT]:
        headers = {"authorization": f"Bearer {settings[TOKEN]}"} if settings[TOKEN] else {}
        return [Destination(signal, f"{agent}/v1/{signal}", headers=headers) for signal in _SIGNALS]
    return [destination for destination in checked_destinations(settings) if destination.signal in _SIGNALS]


def canaries(report: Report) -> list[Finding]:
    """One for each node that gave a wrong result, about the first such check."""
    wrong = {check.node: check for check in reversed(report.checks) if check.fault == "wrong"}
    return [
        Finding(
            kind="canary",
            severity="critical",
            message=(
                f"{check.subject}, preflight's {check.name} gave a wrong result: {check.detail}."
                " Do not train there."
            ),
            evidence={"node": check.node, "device": check.device, "device_id": check.device_id},
            time_ns=report.time_ns,
        )
        for check in reversed(wrong.values())
    ]


def export(report: Report, destinations: list[Destination]) -> list[str]:
    """`report` holds one node's checks. Returns a line for each backend that did not take them."""
    if not destinations:
        return []
    node, host = report.checks[0].node, report.checks[0].host
    own = {"host.name": host, "service.instance.id": f"preflight-{node}"}
    resource = {**TELEMETRY_SDK, **kubernetes_attributes(), **configured_resource(), **own}
    source = Source("preflight", 0, None, node)
    made = [check for check in report.checks if check.status != "not_checked"]
    readings = [reading(FAILED, float(check.status == "fail"), check.name, check.device) for check in made]
    readings += [
        reading(DURATION, check.seconds, check.name, check.device) for check in made if check.seconds
    ]
    logs = [otlp.event_log(source, _event(check, report.time_ns)) for check in report.checks]
    logs += [otlp.finding_log(source, finding) for finding in canaries(report)]
    bodies = {
        "metrics": otlp.metrics_request(resource, readings, report.time_ns).SerializeToString(),
        "logs": otlp.logs_request(resource, logs).SerializeToString(),
    }
    with ThreadPoolExecutor(len(destinations)) as threads:
        problems = threads.map(
            lambda destination: _send(destination, bodies[destination.signal]), destinations
        )
        return list(dict.fromkeys(filter(None, problems)))


def _event(check: Check, time_ns: int) -> Event:
    fields = ("name", "status", "fault", "detail", "device", "device_id", "model", "seconds")
    attributes: dict[str, Attribute] = {
        f"{CHECK_EVENT}.{field}": value for field in fields if (value := getattr(check, field))
    }
    return Event(name=CHECK_EVENT, time_ns=time_ns, attributes=attributes)


def _send(destination: Destination, body: bytes) -> str | None:
    transport = transport_for(destination)
    outcome = transport.send(body)
    for failures in range(1, _TRIES):
        if outcome.kind == "retry":
            time.sleep(min(retry_delay_s(outcome, failures), _LONGEST_WAIT_S))
            outcome = transport.send(body)
    return None if outcome.kind == "taken" else f"{destination.name} did not take the results ({outcome})"
