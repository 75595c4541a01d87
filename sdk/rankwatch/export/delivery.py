"""Delivers a rank's requests to its agent in order, and brings back what the agent has to say."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from urllib.parse import urlencode

import msgspec

from rankwatch.export.encoder import Request
from rankwatch.export.sidecar import Sidecar
from rankwatch.identity.placement import Identity
from rankwatch.link import Link, Reply, Unreachable
from rankwatch.safety import guard
from rankwatch.schema.findings import Finding
from rankwatch.schema.link import (
    AGENT_HEADER,
    FINDINGS_PATH,
    FINDINGS_REVISION_HEADER,
    INTERVAL_HEADER,
    FindingsReply,
)
from rankwatch.settings.core import AGENT, TOKEN
from rankwatch.settings.load import Settings

MAX_OUTBOX_BYTES = 16 << 20
_REQUEST_TIMEOUT_S = 5.0
# An agent that is starting or being replaced is no news.
_WARN_AFTER_S = 60.0


class Delivery:
    def __init__(
        self, identity: Identity, settings: Settings, introduce: Callable[[], Iterable[Request]]
    ) -> None:
        address = settings[AGENT]
        self.sidecar = None if address else Sidecar(identity, settings)
        self.dropped_records = 0
        self.job_interval = 1
        self.findings: list[Finding] = []
        self._link = Link(
            str(self.sidecar.socket_path if self.sidecar else address), settings[TOKEN], settings
        )
        self._identity = identity
        self._introduce = introduce
        # The agent that has had the rank's names, if one has, and what it has yet to be told of them.
        self._known_to: str | None = None
        self._introduction: deque[Request] = deque()
        # Until something has left the outbox, that holds all that an agent needs.
        self._is_whole = True
        self._agent = ""
        self._outbox: deque[Request] = deque()
        self.outbox_bytes = 0
        self._revision: str | None = None
        self._findings_changed = False
        self._failing_since_s: float | None = None
        self._last_failure = "no answer"

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._outbox.append(request)
            self.outbox_bytes += len(request.body)
        while self.outbox_bytes > MAX_OUTBOX_BYTES:
            self.dropped_records += self._take().records
            self._known_to = None

    def send(self, given_up: Callable[[], bool]) -> bool:
        """Returns whether the outbox is empty."""
        try:
            while self._outbox and not given_up():
                self._connect()
                request = self._outbox[0]
                accepted = self._post(request)
                if given_up():
                    return False
                self._known_to = self._agent if self._is_whole else self._known_to
                self._take()
                self.dropped_records += 0 if accepted else request.records
        except Unreachable as error:
            self._note_failure(str(error))
            return False
        self._failing_since_s = None
        return not self._outbox

    def fetch_findings(self, settle_step: int | None = None, timeout_s: float = 0.0) -> list[Finding]:
        """The findings that are new to this rank, or have changed in severity. A plain Collector has none."""
        if self._revision is None or not (self._findings_changed or settle_step is not None):
            return []
        query: dict[str, object] = {"run": self._identity.run, "attempt": self._identity.attempt}
        if settle_step is not None:
            query.update(settle=settle_step, timeout=timeout_s)
        try:
            reply = self._link.request(
                f"{FINDINGS_PATH}?{urlencode(query)}", None, timeout_s + _REQUEST_TIMEOUT_S
            )
            answer = msgspec.msgpack.decode(reply.body, type=FindingsReply)
        except (Unreachable, msgspec.DecodeError):
            return []
        self._findings_changed = False
        for finding in answer.findings:
            if finding.id in answer.to_print:
                guard.say(finding.line())
        seen = {(finding.id, finding.severity) for finding in self.findings}
        self.findings = answer.findings
        return [finding for finding in answer.findings if (finding.id, finding.severity) not in seen]

    def leave(self, dropped_in_queue: int) -> None:
        """At exit: what was not delivered is left for the sidecar, or reported lost."""
        left = list(self._outbox)
        if self.sidecar and left:
            self.sidecar.ensure_running()
            for request in [*self._introduce(), *left]:
                self.sidecar.leave_behind(request.signal, request.body)
        elif lost := dropped_in_queue + self.dropped_records + sum(request.records for request in left):
            guard.warn_once(f"{lost} records did not reach the agent ({self._last_failure})")

    def _connect(self) -> None:
        """Whoever answers a new connection may be a new agent, which does not know this rank. One that is
        merely slow must not be sent all names again at each timeout."""
        is_new = not self._link.connected
        if is_new and self.sidecar:
            self.sidecar.ensure_running()
        if not self._is_whole and (is_new or self._known_to is None):
            introduction = iter(self._introduce())
            self._post(next(introduction))
            # A Collector does not say which agent is behind it.
            if self._known_to != self._agent or not self._agent:
                self._known_to, self._introduction = self._agent, deque(introduction)
        while self._introduction:
            self._post(self._introduction[0])
            self._introduction.popleft()

    def _post(self, request: Request) -> bool:
        reply = self._link.request(f"/v1/{request.signal}", request.body, _REQUEST_TIMEOUT_S)
        if not 200 <= reply.status < 300:
            hint = "; check RANKWATCH_TOKEN" if reply.status in (401, 403) else ""
            self._last_failure = f"HTTP {reply.status}"
            guard.warn_once(f"the agent refuses {request.signal} with HTTP {reply.status}{hint}")
            return False
        self._read_headers(reply)
        return True

    def _read_headers(self, reply: Reply) -> None:
        self._agent = reply.headers.get(AGENT_HEADER, self._agent)
        if (revision := reply.headers.get(FINDINGS_REVISION_HEADER)) not in (None, self._revision):
            self._revision, self._findings_changed = revision, True
        if (interval := reply.headers.get(INTERVAL_HEADER, "")).isdecimal():
            self.job_interval = max(int(interval), 1)

    def _take(self) -> Request:
        self._is_whole = False
        request = self._outbox.popleft()
        self.outbox_bytes -= len(request.body)
        return request

    def _note_failure(self, cause: str) -> None:
        self._last_failure = cause
        self._failing_since_s = self._failing_since_s or time.monotonic()
        if time.monotonic() - self._failing_since_s > _WARN_AFTER_S:
            guard.warn_once(
                f"the agent has not answered for a minute, so nothing is judged; training goes on ({cause})"
            )
