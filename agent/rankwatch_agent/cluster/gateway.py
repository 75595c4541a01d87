"""The gateway's part in one attempt: it compares the ranks of all nodes. It has no clock and no I/O."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from rankwatch.schema.codec import UndecodableBatch, unpack
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import ReplicaReport, Replicas, TensorInfo
from rankwatch.settings.load import Settings
from rankwatch_agent.cluster.messages import Digest, DigestReply, Vote, layout_decoder
from rankwatch_agent.detect.engine import GRACE_S, Engine
from rankwatch_agent.detect.recent import Recent
from rankwatch_agent.otlp.refusal import Refusal

# A node sends a digest every second, even while its ranks are stuck.
_SILENT_AFTER_S = GRACE_S
# Each request has a cost of its own, so the nodes of a larger job send fewer and larger ones.
_DIGESTS_PER_S = 1024
# Layouts and contents kept. What has been forgotten is asked for again.
_KEPT_LAYOUTS, _KEPT_CONTENTS = 4096, 256


@dataclass
class _Node:
    sender: str
    last_seen_s: float
    sequence: int = 0
    training: int = 0
    settled_step: int = -1
    finished: bool = False
    has_last_verdict: bool = False
    # An agent that replaces a dead one goes over its latest steps again. These are already here.
    repeats_up_to: int = -1
    exported_groups: set[Replicas] = field(default_factory=set)


class Gateway:
    def __init__(self, settings: Settings, attempt: int, earlier: Iterable[Finding]) -> None:
        self.engine = Engine(settings, attempt, earlier, role="gateway")
        self.is_finished = False
        self._name = os.urandom(8).hex()
        self._nodes: dict[str, _Node] = {}
        self._layouts: Recent[bytes, list[TensorInfo]] = Recent(_KEPT_LAYOUTS)
        self._contents: Recent[bytes, tuple[bytes, bytes]] = Recent(_KEPT_CONTENTS)
        self._exporters: dict[Replicas, _Node] = {}
        self._snapshot_exporters: Recent[str, str] = Recent(_KEPT_LAYOUTS)
        self._interval = 1
        self._last_finish_s = 0.0

    def take(self, digest: Digest, now_s: float) -> DigestReply:
        """The caller adds the findings to the reply."""
        if digest.known_gateway not in ("", self._name):
            return DigestReply(self._name, asks=True)
        if missing := self._missing(digest):
            return self._reply(digest, missing)
        node = self._nodes.setdefault(digest.source.node, _Node(digest.sender, now_s))
        if node.sender != digest.sender:
            node.sender, node.sequence, node.finished = digest.sender, 0, False
            node.repeats_up_to = node.settled_step
        node.last_seen_s = now_s
        was_in = node.training
        if digest.sequence == 0 or digest.sequence > node.sequence:
            for source, record in self._records(digest):
                if not (
                    node.repeats_up_to >= 0
                    and isinstance(record, StepRecord | ReplicaReport)
                    and record.step <= node.repeats_up_to
                    and source.training == was_in
                ):
                    self.engine.observe(source, record, now_s)
        if digest.settled_step > node.repeats_up_to or digest.training > was_in:
            node.repeats_up_to = -1
        if digest.sequence > node.sequence:
            if digest.finished and not node.finished:
                self._last_finish_s = now_s
            node.training = digest.training
            node.sequence, node.settled_step, node.finished = (
                digest.sequence,
                digest.settled_step,
                digest.finished,
            )
        node.has_last_verdict = self.is_finished
        for vote in digest.votes:
            self._elect_exporter(vote.replicas, node, now_s)
        return self._reply(digest, [])

    def _reply(self, digest: Digest, missing: list[bytes]) -> DigestReply:
        node = self._nodes.get(digest.source.node)
        exporters = {key: self._snapshot_exporters.get(key) or digest.source.node for key in digest.snapshots}
        self._snapshot_exporters.update(exporters)
        return DigestReply(
            self._name,
            self.engine.settled_in(digest.training),
            self._interval,
            speaks_for=list(node.exported_groups) if node else [],
            finished=self.is_finished,
            training=digest.training,
            missing=missing,
            period_s=min(len(self._nodes) / _DIGESTS_PER_S, _SILENT_AFTER_S / 3),
            asks=True,
            snapshot_exporters=exporters,
        )

    def _missing(self, digest: Digest) -> list[bytes]:
        # A node of the first release sends no keys of contents, and cannot be asked.
        votes = [vote for vote in digest.votes if vote.content]
        layouts = {vote.layout for vote in votes if vote.layout not in self._layouts}
        contents = {vote.content for vote in votes if vote.content not in self._contents}
        return [*layouts.difference(digest.layouts), *contents.difference(digest.contents)]

    def tick(self, now_s: float) -> list[Finding]:
        """The findings that are new or have gained symptoms."""
        if self.is_finished:
            return []
        job = self.engine.job
        self._interval = job.longest_interval()
        running = [node for node in self._nodes.values() if not node.finished]
        alive = [node for node in running if now_s - node.last_seen_s < _SILENT_AFTER_S]
        has_everyone = not running and len(job.ranks) >= job.world_size
        # Silence alone ends nothing: all the nodes may be cut off, and come back.
        if has_everyone or (self._last_finish_s and not alive and now_s - self._last_finish_s > GRACE_S):
            return self.finish(now_s)
        up_to: dict[int, int] = {}
        for node in running:
            up_to[node.training] = min(node.settled_step, up_to.get(node.training, node.settled_step))
        return self.engine.tick(now_s, up_to)

    def has_notified_all_nodes(self, now_s: float) -> bool:
        waiting = (node for node in self._nodes.values() if not node.has_last_verdict)
        return self.is_finished and all(now_s - node.last_seen_s > _SILENT_AFTER_S for node in waiting)

    def finish(self, now_s: float) -> list[Finding]:
        was_finished, self.is_finished = self.is_finished, True
        return [] if was_finished else self.engine.finish(now_s)

    def _records(self, digest: Digest) -> list[tuple[Source, Record]]:
        """All decoded before any is judged, so that a bad digest changes nothing."""
        try:
            new = {
                key: layout_decoder.decode(encoded)
                for key, encoded in digest.layouts.items()
                if key not in self._layouts
            }
            batches = [unpack(body) for body in digest.batches]
            reports = [
                (
                    msgspec.structs.replace(digest.source, training=vote.training),
                    self._report(vote, new.get(vote.layout) or self._layouts[vote.layout], digest),
                )
                for vote in digest.votes
            ]
        except (UndecodableBatch, msgspec.DecodeError, KeyError, ValueError) as error:
            raise Refusal("undecodable", f"not a digest: {error!r}") from error
        self._layouts.update(new)
        self._contents.update(digest.contents)
        from_ranks = [(batch.source, record) for batch in batches for record in batch.records]
        return [*from_ranks, *reports, *((digest.source, finding) for finding in digest.findings)]

    def _report(self, vote: Vote, tensors: list[TensorInfo], digest: Digest) -> ReplicaReport:
        fingerprints, norms = vote.packed_fingerprints, b""
        if vote.content:
            fingerprints, norms = self._contents.get(vote.content) or digest.contents[vote.content]
        return ReplicaReport(
            step=vote.step,
            final=vote.final,
            scope=vote.scope,
            replicas=vote.replicas,
            ranks=vote.ranks,
            tensors=tensors,
            layout=vote.layout,
            packed_fingerprints=fingerprints,
            packed_norms=norms,
        )

    def _elect_exporter(self, replicas: Replicas, node: _Node, now_s: float) -> None:
        exporter = self._exporters.get(replicas)
        if exporter is None or now_s - exporter.last_seen_s > _SILENT_AFTER_S:
            if exporter:
                exporter.exported_groups.discard(replicas)
            self._exporters[replicas] = node
            node.exported_groups.add(replicas)
