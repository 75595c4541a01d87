"""The export thread: everything between the queue and the agent happens here, off the training thread."""

import itertools
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from rankwatch.export.delivery import Delivery
from rankwatch.export.encoder import Encoder, Request
from rankwatch.export.queue import Late, RecordQueue
from rankwatch.identity.placement import Identity
from rankwatch.identity.rank import Rank
from rankwatch.identity.run_name import agree_on_identity
from rankwatch.safety import guard
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Coverage, RankInfo, Record
from rankwatch.settings.load import Settings
from rankwatch.tensors.device import DeviceLost

_METRICS_PERIOD_S = 5.0
_RETRY_S = 0.25
_PORTION_BYTES = 2 << 20
# Together with leaving the rest for the sidecar, exit takes under two seconds.
_EXIT_WAIT_S = 1.2
_DEVICE_WAIT_S = 0.5
_DEVICE_POLL_S = 0.01


class _VerdictWanted(NamedTuple):
    step: int
    deadline_s: float
    answered: threading.Event


class Origin(Protocol):
    """Whose records are exported. The methods are called on the export thread."""

    settings: Settings
    rank: Rank
    queue: RecordQueue

    def background(self) -> None: ...

    def hear_findings(self, findings: list[Finding]) -> None: ...

    def hear_job_interval(self, interval: int) -> None: ...

    def coverage_record(self, dropped_records: int) -> Coverage: ...


class Exporter:
    def __init__(self, origin: Origin) -> None:
        self.identity: Identity | None = None
        self.period_s = 1.0
        self.undelivered_bytes = 0
        self._origin = origin
        self._queue = origin.queue
        self._rendezvous = origin.rank.open_rendezvous()
        self._verdicts_wanted: deque[_VerdictWanted] = deque(maxlen=64)
        self._closing = threading.Event()
        # Set when exit could wait no longer, and has taken over what is left.
        self._abandoned = False
        self._encoding = threading.Lock()
        self._next_metrics_s = 0.0
        self._info: RankInfo | None = None
        # A daemon, since the interpreter would otherwise wait for it before it runs our exit handler.
        self._thread = threading.Thread(target=self._run_guarded, name="rankwatch-export", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def flush_soon(self) -> None:
        self._queue.wake.set()

    def await_findings(self, settle_step: int, timeout_s: float) -> list[Finding]:
        wanted = _VerdictWanted(settle_step, time.monotonic() + timeout_s, threading.Event())
        self._verdicts_wanted.append(wanted)
        self.flush_soon()
        wanted.answered.wait(timeout_s + _RETRY_S)
        return list(self._delivery.findings) if self.identity else []

    def close(self) -> None:
        self._closing.set()
        self.flush_soon()
        self._thread.join(_EXIT_WAIT_S)
        self._abandoned = True
        if self.identity is None or "the export" in guard.disabled:
            return
        if self._thread.is_alive() and self._encoding.acquire(timeout=_RETRY_S):
            self._encode(last=True)
        self._delivery.leave(self._queue.dropped)

    def _run_guarded(self) -> None:
        # In a script that restores the default for it, a write to an agent that died would kill the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        try:
            guard.guarded("the export")(self._run)()
        finally:
            # Holding the job's store would keep its port taken after the job has let go of it.
            self._rendezvous = None

    def _run(self) -> None:
        self._introduce_rank()
        while not self._closing.is_set():
            self._queue.wake.clear()
            # First, since a job that fails at once takes its store with it.
            self._meet_gateway()
            self._origin.background()
            delivered = self._flush(last=False)
            if delivered:
                self._hear_findings()
            if not self._closing.is_set():
                settled = delivered and not self._verdicts_wanted and self._rendezvous is None
                self._queue.wake.wait(self.period_s if settled else _RETRY_S)
        self._meet_gateway()
        if self._flush(last=True):
            self._hear_findings()

    def _introduce_rank(self) -> None:
        origin = self._origin
        identity = agree_on_identity(origin.rank.placement, origin.settings, self._rendezvous, self._closing)
        self._info = origin.rank.info(identity)
        self._encoder = Encoder(identity.source, self._info)
        self._delivery = Delivery(identity, origin.settings, self._introduction)
        self.identity = identity
        # The sidecar learns of this rank now, and not only with its first batch.
        if self._delivery.sidecar:
            self._delivery.sidecar.ensure_running()
        self._delivery.add(self._encoder.requests([self._info]))

    def _introduction(self) -> Iterable[Request]:
        assert self._info is not None
        return self._encoder.introduction([self._info, *list(self._queue.sticky.values())])

    def _meet_gateway(self) -> None:
        sidecar = self._delivery.sidecar
        if self._rendezvous and (
            not (sidecar and self._origin.rank.placement.spans_nodes)
            or sidecar.find_gateway(self._rendezvous)
        ):
            self._rendezvous = None

    def _flush(self, last: bool) -> bool:
        # A large backlog goes out in portions while the agent takes them, so it is never held twice.
        while self._queue.held_bytes > _PORTION_BYTES and not self._abandoned:
            with self._encoding:
                has_more = self._encode_ready(most=1)
            if not (has_more and self._delivery.send(lambda: self._abandoned)):
                break
        with self._encoding:
            self._encode(last)
        self.undelivered_bytes = self._delivery.outbox_bytes
        delivered = self._delivery.send(lambda: self._abandoned)
        self.undelivered_bytes = self._delivery.outbox_bytes
        self._origin.hear_job_interval(self._delivery.job_interval)
        return delivered

    def _encode(self, last: bool) -> None:
        self._delivery.add(self._encoder.requests(self._changed_info()))
        self._encode_ready()
        deadline_s = time.monotonic() + _DEVICE_WAIT_S
        while last and not self._abandoned and len(self._queue) and time.monotonic() < deadline_s:
            time.sleep(_DEVICE_POLL_S)
            self._encode_ready()
        # Also sent while no step ends, which is how an idle rank notices that its agent has died.
        if last or time.monotonic() >= self._next_metrics_s:
            self._next_metrics_s = time.monotonic() + _METRICS_PERIOD_S
            dropped = self._queue.dropped + self._delivery.dropped_records + (len(self._queue) if last else 0)
            self._delivery.add(self._encoder.requests([self._origin.coverage_record(dropped)]))
            self._delivery.add([self._encoder.metrics(dropped)])

    def _encode_ready(self, most: int | None = None) -> bool:
        """`most` portions. Returns whether there were any."""
        portion = None
        for portion in itertools.islice(self._queue.take_ready(), most):
            self._delivery.add(
                self._encoder.requests([record for item in portion for record in self._built(item)])
            )
        return portion is not None

    def _built(self, item: Record | Late) -> list[Record]:
        if isinstance(item, Record):
            return [item]
        try:
            return item.build()
        except DeviceLost:
            self._queue.dropped += 1
            return []
        except Exception as error:
            self._queue.dropped += 1
            guard.fail("a late reading", error)
            return []

    def _changed_info(self) -> list[Record]:
        rank = self._origin.rank
        assert self._info is not None and self.identity is not None
        if (rank.mesh, rank.device) == (self._info.mesh, self._info.device):
            return []
        self._info = rank.info(self.identity)
        self._encoder.describe(self._info)
        return [self._info]

    def _send_evidence(self, deadline_s: float) -> None:
        """All that is queued by now. A device may still be working on it, and no verdict comes without it."""
        last = self._queue.taken + len(self._queue)
        while self._queue.taken < last and time.monotonic() < deadline_s and not self._closing.is_set():
            self._flush(last=False)
            if self._queue.taken < last:
                time.sleep(_DEVICE_POLL_S)

    def _hear_findings(self) -> None:
        new = self._delivery.fetch_findings()
        while self._verdicts_wanted:
            wanted = self._verdicts_wanted[0]
            if wanted.step >= 0:
                self._send_evidence(wanted.deadline_s)
            if (remaining_s := wanted.deadline_s - time.monotonic()) > 0:
                new += self._delivery.fetch_findings(wanted.step, remaining_s)
            self._verdicts_wanted.popleft().answered.set()
        if new:
            self._origin.hear_findings(new)
