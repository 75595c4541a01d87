"""A node's link to the gateway. Nothing on the node waits for it: a thread of its own does the talking."""

import logging
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

import msgspec
import xxhash

from rankwatch.link import Link, Unreachable
from rankwatch.schema.agent import DROPPED
from rankwatch.schema.codec import pack
from rankwatch.schema.findings import Finding
from rankwatch.schema.hardware import RankGpu
from rankwatch.schema.integrity import CheckBeforeSave
from rankwatch.schema.liveness import RankEnd, RankResumed
from rankwatch.schema.records import Batch, RankExit, RankInfo, Record, Source
from rankwatch.schema.steps import FORWARD, StepRecord, TrainingSwitch
from rankwatch.schema.tensors import WEIGHT_AFTER, ReplicaReport, Replicas
from rankwatch.settings.load import Settings
from rankwatch_agent.cluster.messages import DIGEST_PATH, Digest, DigestReply, Vote, abridged, in_full
from rankwatch_agent.detect.detector import registered
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.detect.whereabouts import Whereabouts
from rankwatch_agent.otlp.counters import Counters

# The gateway counts as lost after this long without an answer. The node then judges its ranks alone.
LOST_AFTER_S = 15.0
_PERIOD_S = 1.0
# While a rank waits for a verdict, and at the end.
_HURRIED_PERIOD_S = 0.05
_TIMEOUT_S = 10.0
_MAX_QUEUED_BYTES = 32 << 20
_MAX_DIGEST_BYTES = 4 << 20

_log = logging.getLogger(__name__)


class Digester:
    """Gathers a node's records into digests. It has no clock and no I/O."""

    def __init__(self, source: Source) -> None:
        self._layouts: Recent[bytes, bytes] = Recent()
        self.whereabouts = Whereabouts()
        # The hashes of the environments that this node has yet to export.
        self.snapshots: list[str] = []
        self._source = source
        self._sender = os.urandom(8).hex()
        self._sequence = 0
        compared = (kind.wants for kind in registered() if kind.compares_ranks)
        self._wanted = {RankInfo, RankGpu, RankExit, StepRecord, TrainingSwitch, CheckBeforeSave}.union(
            *compared
        )
        self._batches: dict[int | None, list[Batch]] = defaultdict(list)
        self._votes: dict[Hashable, tuple[Vote, ReplicaReport]] = {}
        self._findings: dict[str, Finding] = {}
        self._unsent_findings: list[Finding] = []
        # What a gateway that has just started must be told.
        self._sticky: dict[Hashable, tuple[Source, Record]] = {}

    def observe(self, source: Source, record: Record) -> None:
        self.whereabouts.observe(source, record)
        if isinstance(record, ReplicaReport):
            self._vote(record, source.training)
        elif type(record) in self._wanted:
            if isinstance(record, StepRecord):
                # A straggler's late input shows in when its forward pass began.
                first = next((at for at, phase in enumerate(record.phases, 1) if phase[0] == FORWARD), 0)
                record = msgspec.structs.replace(record, phases=record.phases[:first], logged={})
            elif _is_sticky(record):
                self._sticky[source.rank, type(record), getattr(record, "name", "")] = source, record
            # A rank that returns to a training starts another batch, so that its records stay in order.
            batches = self._batches[source.rank]
            if not batches or batches[-1].source != source:
                batches.append(Batch(source, []))
            batches[-1].records.append(record)

    def report(self, finding: Finding) -> None:
        self._findings[finding.id] = finding
        self._unsent_findings.append(finding)

    def take(self, settled_step: int, finished: bool) -> Digest:
        """Votes wait for the node's slowest rank, so that ranks which agree share one."""
        training = self.whereabouts.current
        keys = [
            key
            for key, (vote, _) in self._votes.items()
            # A rank on another node may be waiting to save what that update left.
            if finished
            or vote.step <= settled_step
            or vote.training != training
            or vote.scope == WEIGHT_AFTER
        ]
        due = [self._votes.pop(key) for key in keys]
        self._sequence += 1
        digest = Digest(
            self._source,
            self._sender,
            self._sequence,
            batches=[pack(batch) for batches in self._batches.values() for batch in batches],
            votes=[vote for vote, _ in due],
            layouts={vote.layout: self._encoded_layout(report) for vote, report in due},
            contents={
                vote.content: (report.packed_fingerprints, report.packed_norms) for vote, report in due
            },
            findings=self._unsent_findings,
            settled_step=settled_step,
            finished=finished,
            training=training,
            snapshots=self.snapshots,
        )
        self._batches.clear()
        self._unsent_findings = []
        return digest

    def introduction(self) -> Digest:
        batches = [pack(Batch(source, [record])) for source, record in self._sticky.copy().values()]
        return Digest(self._source, self._sender, 0, batches=batches, findings=list(self._findings.values()))

    def _vote(self, report: ReplicaReport, training: int) -> None:
        # Gradients have norms, so they never share a content with weights.
        content = xxhash.xxh3_128_digest(report.packed_fingerprints, seed=bool(report.packed_norms))
        key = (training, report.step, report.final, report.scope, report.replicas, report.layout, content)
        if key not in self._votes:
            vote = Vote(
                report.step,
                report.final,
                report.replicas,
                [],
                report.layout,
                b"",
                training,
                report.scope,
                content,
            )
            self._votes[key] = vote, report
        self._votes[key][0].ranks.extend(report.ranks)

    def _encoded_layout(self, report: ReplicaReport) -> bytes:
        if report.layout not in self._layouts:
            self._layouts[report.layout] = msgspec.msgpack.encode(report.tensors)
        return self._layouts[report.layout]


class Uplink:
    def __init__(self, source: Source, counters: Counters, wake: Callable[[], None]) -> None:
        self.digester = Digester(source)
        self._last_reply = DigestReply("")
        self._counters = counters
        self._wake = wake
        self._url: str | None = None
        self._outbox: deque[Digest] = deque()
        self._replies: deque[DigestReply] = deque()
        self._lock = threading.Lock()
        self._has_work = threading.Event()
        self._closed = threading.Event()
        self._last_seen_s = time.monotonic()
        self._sent_s = self._hurry_until_s = -math.inf
        self._known_gateway = self._revision = ""
        self._is_starting = self._is_failing = False
        self._gateway_asks = False

    def connect(self, url: str, token: str | None, settings: Settings, is_starting: bool = False) -> None:
        """`is_starting`: the gateway is the job's own, and may not be listening yet."""
        self._url, self._last_seen_s, self._is_starting = url, time.monotonic(), is_starting
        threading.Thread(
            target=self._send_loop, args=(Link(url, token, settings),), name="uplink", daemon=True
        ).start()

    def close(self) -> None:
        self._closed.set()
        self._has_work.set()

    @property
    def last_reply(self) -> DigestReply:
        """A verdict on an earlier training says nothing of the current one's steps."""
        if self._last_reply.training == self.digester.whereabouts.current:
            return self._last_reply
        return msgspec.structs.replace(self._last_reply, settled_step=-1)

    @property
    def knows_gateway(self) -> bool:
        return self._url is not None

    @property
    def is_lost(self) -> bool:
        return time.monotonic() - self._last_seen_s > LOST_AFTER_S

    @property
    def is_down(self) -> bool:
        """For a node whose ranks are gone, which has no reason to wait for a gateway to come back."""
        return not self.knows_gateway or self.is_lost or (self._is_failing and not self._is_starting)

    def exports_group(self, replicas: Replicas) -> bool:
        return replicas in self.last_reply.speaks_for or self.is_lost

    def hurry(self) -> None:
        self._hurry_until_s = time.monotonic() + _PERIOD_S

    def send(self, settled_step: int, finished: bool) -> None:
        """Call it often: it sends when a digest is due."""
        hurried = time.monotonic() < self._hurry_until_s and not self._outbox
        period_s = _HURRIED_PERIOD_S if hurried else max(_PERIOD_S, self._last_reply.period_s)
        if time.monotonic() - self._sent_s < period_s:
            return
        self._sent_s = time.monotonic()
        digest = self.digester.take(settled_step, finished)
        with self._lock:
            # The first may be on its way. Joining the others keeps the queue short while nobody answers.
            if len(self._outbox) > 1 and _size(self._outbox[-1]) + _size(digest) < _MAX_DIGEST_BYTES:
                digest = _joined(self._outbox.pop(), digest)
            self._outbox.append(digest)
            if len(self._outbox) > _MAX_QUEUED_BYTES // _MAX_DIGEST_BYTES + 1:
                self._outbox[2].findings[:0] = self._outbox[1].findings
                self._counters.add(
                    DROPPED, len(self._outbox[1].batches) + len(self._outbox[1].votes), "gateway"
                )
                del self._outbox[1]
        self._has_work.set()

    def take_replies(self) -> Iterator[DigestReply]:
        while self._replies:
            self._last_reply = self._replies.popleft()
            yield self.last_reply

    def _send_loop(self, link: Link) -> None:
        while self._has_work.wait() and not self._closed.is_set():
            self._has_work.clear()
            try:
                while self._outbox and not self._closed.is_set():
                    self._deliver_oldest(link)
            except (Unreachable, msgspec.DecodeError) as error:
                self._is_failing = True
                if self.is_lost:
                    message = "the gateway at %s does not answer (%s), so this node's ranks are judged alone"
                    _log.warning(message, self._url, error)
                self._closed.wait(_PERIOD_S / 4)
                self._has_work.set()

    def _deliver_oldest(self, link: Link) -> None:
        if not self._known_gateway:
            reply = self._exchange(link, self.digester.introduction())
            self._known_gateway, self._gateway_asks = reply.gateway, reply.asks
        digest, asked = self._outbox[0], set[bytes]()
        reply = self._exchange(link, abridged(digest) if self._gateway_asks else in_full(digest))
        while not asked.issuperset(reply.missing):
            asked.update(reply.missing)
            reply = self._exchange(link, abridged(digest, asked))
        if reply.gateway != self._known_gateway:
            self._known_gateway = ""
            return
        with self._lock:
            self._outbox.popleft()

    def _exchange(self, link: Link, digest: Digest) -> DigestReply:
        digest.known_gateway, digest.findings_revision = self._known_gateway, self._revision
        response = link.request(DIGEST_PATH, msgspec.msgpack.encode(digest), _TIMEOUT_S)
        if response.status != 200:
            raise Unreachable(f"HTTP {response.status}{'; check RANKWATCH_TOKEN' * (response.status == 401)}")
        reply = msgspec.msgpack.decode(response.body, type=DigestReply)
        self._revision, self._last_seen_s = reply.findings_revision, time.monotonic()
        self._is_starting = self._is_failing = False
        self._replies.append(reply)
        self._wake()
        return reply


def _is_sticky(record: Record) -> bool:
    """It stays true until the next of its type, where others are about one step or one moment."""
    is_passing = isinstance(record, RankResumed) or hasattr(record, "step") or hasattr(record, "time_ns")
    return isinstance(record, RankExit | RankEnd) or not is_passing


def _size(digest: Digest) -> int:
    return sum(map(len, digest.batches)) + sum(
        len(part) for parts in digest.contents.values() for part in parts
    )


def _joined(earlier: Digest, later: Digest) -> Digest:
    parts = {part: getattr(earlier, part) + getattr(later, part) for part in ("batches", "votes", "findings")}
    return msgspec.structs.replace(
        later, layouts=earlier.layouts | later.layouts, contents=earlier.contents | later.contents, **parts
    )
