"""Why a request is not taken, and how each protocol says so."""

import hmac
from typing import Literal

MAX_REQUEST_BYTES = 16 << 20
RETRY_AFTER_S = 1

Reason = Literal["undecodable", "unauthenticated", "too_large", "unsupported", "busy", "unwritable"]

# Reason -> HTTP status, gRPC status code. Senders retry only the last two.
STATUSES: dict[Reason, tuple[int, int]] = {
    "undecodable": (400, 3),
    "unauthenticated": (401, 16),
    "too_large": (413, 8),
    "unsupported": (415, 3),
    "busy": (503, 14),
    "unwritable": (503, 14),
}


class Refusal(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        # A decoder's message can quote the whole input.
        super().__init__(message[:500].encode(errors="replace").decode())
        self.reason = reason
        self.http_status, self.grpc_code = STATUSES[reason]

    @property
    def retryable(self) -> bool:
        return self.http_status == 503


def check_token(authorization: str, token: str | None) -> None:
    scheme, _, given = authorization.partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), (token or "").encode())
    if token and not (scheme.lower() == "bearer" and matches):
        raise Refusal("unauthenticated", "send the agent's token as 'Authorization: Bearer TOKEN'")
