"""The resource attributes that a rank and an agent find in the same way."""

import contextlib
import os
import socket
from pathlib import Path
from urllib.parse import unquote

from rankwatch.safety.user_text import attributes_from
from rankwatch.schema.records import Attribute

# Reading it from the package's metadata would take a rank longer than the rest of its start.
VERSION = "0.1.0"
TELEMETRY_SDK: dict[str, Attribute] = {
    "telemetry.sdk.name": "rankwatch",
    "telemetry.sdk.language": "python",
    "telemetry.sdk.version": VERSION,
}
KUBERNETES_NODE = "k8s.node.name"

# Kubernetes sets none of these by itself: they are the names that manifests usually give the downward API.
_VARIABLES = {
    "k8s.pod.name": ("K8S_POD_NAME", "POD_NAME"),
    "k8s.pod.uid": ("K8S_POD_UID", "POD_UID"),
    "k8s.namespace.name": ("K8S_NAMESPACE_NAME", "POD_NAMESPACE"),
    KUBERNETES_NODE: ("K8S_NODE_NAME", "NODE_NAME"),
}
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def kubernetes_attributes() -> dict[str, Attribute]:
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return {}
    attributes: dict[str, Attribute] = {"k8s.pod.name": socket.gethostname()}
    with contextlib.suppress(OSError):
        attributes["k8s.namespace.name"] = _NAMESPACE_FILE.read_text().strip()
    for key, variables in _VARIABLES.items():
        if value := next(filter(None, map(os.environ.get, variables)), None):
            attributes[key] = value
    return attributes


def configured_resource() -> dict[str, Attribute]:
    """What the OpenTelemetry variables say. One malformed pair voids the whole list, as they specify.

    A rank reads them itself, since opentelemetry-sdk would start threads in the job to do so.
    """
    pairs = [pair.split("=", 1) for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",") if pair]
    well_formed = all(len(pair) == 2 for pair in pairs)
    resource = {unquote(key.strip()): unquote(value.strip()) for key, value in pairs} if well_formed else {}
    resource["service.name"] = os.environ.get("OTEL_SERVICE_NAME") or resource.get(
        "service.name", "rankwatch"
    )
    return attributes_from(resource)
