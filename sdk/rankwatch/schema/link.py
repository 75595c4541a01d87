"""What a rank and its agent say to each other beyond OTLP."""

import ipaddress

import msgspec

from rankwatch.schema.findings import Finding

# Reply headers on POST /v1/logs when the request held a packed batch. A plain Collector sends none.
# Changes whenever the run's findings do.
FINDINGS_REVISION_HEADER = "rankwatch-findings"
# The longest check interval that any rank of the job asks for.
INTERVAL_HEADER = "rankwatch-interval"
# Changes when another agent, which may not know the rank, takes over.
AGENT_HEADER = "rankwatch-agent"

# GET with `run` and `attempt`; with `settle=STEP&timeout=SECONDS` it first waits for the verdict on
# that step. The reply is a FindingsReply in MessagePack.
FINDINGS_PATH = "/rankwatch/v1/findings"

# POST with `run`, `restarts`, and in `start` a name that all ranks of one launch share. The reply is the
# number of that launch's attempt, as text.
ATTEMPT_PATH = "/rankwatch/v1/attempt"


class FindingsReply(msgspec.Struct):
    findings: list[Finding]
    # Ids that the caller must print: the agent does not hold the job's stderr and gave them to no other.
    to_print: list[str] = []


def is_loopback(host: str) -> bool:
    """By its spelling alone: any other name may resolve differently tomorrow, or on another node."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
