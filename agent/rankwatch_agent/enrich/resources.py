"""Adds what the agent knows about the node and the job to the resources of passing telemetry."""

import functools
import platform
import socket
import uuid
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import OsResourceDetector, Resource

from rankwatch.export.otlp import key_values
from rankwatch.identity.resource import TELEMETRY_SDK, kubernetes_attributes
from rankwatch.safety.user_text import attributes_from
from rankwatch.schema.records import Attribute

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64"}
# What a resource says about its machine, and a rank's about its place in the job.
_MACHINE = ("host.", "os.", "k8s.", "cloud.", "container.")
_TOPOLOGY = ("dl.", "slurm.", "rankwatch.run.")


@functools.cache
def _detected() -> dict[str, Attribute]:
    """From OpenTelemetry's variables, and the detectors that OTEL_EXPERIMENTAL_RESOURCE_DETECTORS names."""
    return attributes_from(dict(OsResourceDetector().detect().merge(Resource.create()).attributes))


@functools.cache
def node_attributes() -> dict[str, Attribute]:
    return {
        **kubernetes_attributes(),
        **{key: value for key, value in _detected().items() if key.startswith(_MACHINE)},
        # As ranks spell them.
        "host.name": socket.gethostname(),
        "host.arch": _ARCHITECTURES.get(platform.machine(), platform.machine()),
    }


def agent_resource(name: str) -> dict[str, Attribute]:
    """The instance id outlasts the process, so that a replacement continues its series."""
    resource = {key: value for key, value in _detected().items() if not key.startswith(_MACHINE)}
    if str(resource["service.name"]).startswith("unknown_service"):
        resource["service.name"] = "rankwatch"
    return {**resource, **TELEMETRY_SDK, "service.instance.id": str(uuid.uuid5(uuid.NAMESPACE_URL, name))}


def topology(rank_resource: Mapping[str, Attribute]) -> dict[str, Attribute]:
    return {key: value for key, value in rank_resource.items() if key.startswith(_TOPOLOGY)}


def scalar_attributes(pairs: Any) -> dict[str, Attribute]:
    """OTLP's KeyValue messages as a dictionary. Lists, maps and bytes are given as empty text."""
    return {pair.key: _scalar(pair.value) for pair in pairs}


def _scalar(value: Any) -> Attribute:
    kind = value.WhichOneof("value")
    return getattr(value, kind) if kind in ("string_value", "int_value", "bool_value", "double_value") else ""


def enrich(resource: Any, present: Mapping[str, Attribute], about_job: Mapping[str, Attribute]) -> None:
    """The sender's own attributes, `present`, always stand. Another host's data gets none of this node's."""
    node = node_attributes()
    is_from_here = present.get("host.name", node["host.name"]) == node["host.name"]
    known = {**node, **about_job} if is_from_here else about_job
    resource.attributes.extend(key_values({key: known[key] for key in known if key not in present}))
