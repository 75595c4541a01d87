"""`rankwatch agent`: a long-lived agent or gateway."""

import os
import re
import socket
from typing import Annotated

import typer

from rankwatch.settings.agent import GRPC, HTTP
from rankwatch.settings.core import run_name
from rankwatch_agent.cli.common import checked_settings
from rankwatch_agent.errors import CommandError


def command(
    grpc: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Takes OTLP over gRPC.")] = None,
    http: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serves ranks, nodes, OTLP over HTTP, /metrics and /healthz."),
    ] = None,
    folder: Annotated[
        str | None, typer.Option("--dir", metavar="DIR", help="Parent of the run folders, as RANKWATCH_DIR.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Names this agent's stores, which it resumes at a restart. Default: agent-HOST.",
        ),
    ] = None,
) -> None:
    """Run a long-lived agent or gateway, which jobs reach through RANKWATCH_AGENT or RANKWATCH_GATEWAY.

    With neither --grpc nor --http it listens on 127.0.0.1:4317 and 127.0.0.1:4318. Port 0 picks a free one.
    Any address beyond loopback needs RANKWATCH_TOKEN or mutual TLS (RANKWATCH_TLS_CLIENT_CA). It forwards to
    OTEL_EXPORTER_OTLP_ENDPOINT and RANKWATCH_DESTINATIONS.

    Example: rankwatch agent --http 127.0.0.1:4318
    """
    from rankwatch_agent.forward.destinations import checked_destinations
    from rankwatch_agent.serve.service import run_service

    settings = checked_settings(dir=folder, grpc=grpc, http=http)
    if not settings[GRPC] and not settings[HTTP]:
        settings = checked_settings(dir=folder, grpc="127.0.0.1:4317", http="127.0.0.1:4318")
    try:
        name = run_name(name or re.sub(r"[^\w.-]", "_", f"agent-{socket.gethostname()}"))
    except ValueError as error:
        raise CommandError(f"--name: {error}") from error
    # What started the agent did not start its jobs.
    os.environ.pop("TRACEPARENT", None)
    run_service(settings, checked_destinations(settings), name)
