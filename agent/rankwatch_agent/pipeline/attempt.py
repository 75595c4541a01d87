"""One attempt of one run, as one agent sees it: from records to findings, stored and exported."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rankwatch.schema.agent import AgentGaps, AttemptJudged, Signal
from rankwatch.schema.findings import Finding
from rankwatch.schema.link import AGENT_HEADER, FINDINGS_REVISION_HEADER, INTERVAL_HEADER, FindingsReply
from rankwatch.schema.records import Attribute, Batch, RankInfo, Record, Source
from rankwatch.schema.tensors import TensorTable
from rankwatch.settings.core import GATEWAY, TOKEN
from rankwatch.settings.load import Settings
from rankwatch_agent.cluster.gateway import Gateway
from rankwatch_agent.cluster.messages import Digest, DigestReply
from rankwatch_agent.cluster.uplink import Uplink
from rankwatch_agent.detect.engine import Engine
from rankwatch_agent.enrich.telemetry import Telemetry
from rankwatch_agent.forward.notify import Notifier
from rankwatch_agent.forward.spool import Spool
from rankwatch_agent.node.watcher import WatchContext
from rankwatch_agent.node.watching import Watching
from rankwatch_agent.otlp.counters import Counters
from rankwatch_agent.pipeline.keeping import Keeping
from rankwatch_agent.pipeline.ledger import Ledger
from rankwatch_agent.pipeline.losses import Losses
from rankwatch_agent.pipeline.terminal import Terminal
from rankwatch_agent.store.replay import Replay

# Requests can come by the thousand a second, and some detectors look at every rank on each tick.
_TICK_S = 0.02
_TICK_S_PER_RANK = 4e-5
# How long a node whose ranks are gone waits for the gateway's last verdict.
_LAST_VERDICT_S = 30.0

# After "running", each names what is awaited: the watchers' last records, then the gateway's last verdict.
_Stage = Literal["running", "watchers", "slow watchers", "nodes", "judged"]


@dataclass(frozen=True)
class Services:
    """What an agent lends to each attempt."""

    settings: Settings
    terminal: Terminal
    counters: Counters
    # Enriches a request that the agent made, and adds it to the spool.
    export: Callable[[Spool, Signal, Any], None]
    # Whether the node watchers can see this rank's process, and it is running.
    is_on_node: Callable[[RankInfo], bool]
    wake: Callable[[], None]
    notifier: Notifier


class Attempt:
    """Used on the pipeline's thread. With `has_gateway`, the job has ranks that this agent never sees."""

    def __init__(self, source: Source, spool: Spool, services: Services, has_gateway: bool) -> None:
        self.source = source
        self.spool = spool
        replays = [Replay(store) for store in spool.stores]
        self.ledger = Ledger([row for replay in replays for row in replay.findings()], services.terminal)
        self.keeping = Keeping(spool.cap_bytes, spool.store.bytes_holding(TensorTable), lambda: spool.own)
        self.engine = Engine(
            services.settings, source.attempt, self.ledger.findings, "node" if has_gateway else "job"
        )
        self.telemetry = Telemetry(
            source,
            self.engine.job,
            spool.store,
            lambda signal, request: services.export(spool, signal, request),
        )
        self.uplink = Uplink(source, services.counters, services.wake) if has_gateway else None
        self.gateway: Gateway | None = None
        self.last_seen_s = time.monotonic()
        # The findings up to this step are in the ledger. Any thread may read it.
        self.verdict_step = -1
        self._services = services
        self._id = os.urandom(8).hex()
        self._interval = 1
        self._gaps: set[str] = set()
        self._stage: _Stage = "running"
        self._stage_s = self._ticked_s = 0.0
        self._watching: Watching | None = None
        self._ranks_on_node: set[int | None] = set()
        self._sequences = {key: last for store in spool.stores for key, last in store.sequences().items()}
        self._losses = Losses()
        if self.uplink and (url := services.settings[GATEWAY]):
            self.uplink.connect(url, services.settings[TOKEN], services.settings)
        self._resume(replays)

    @property
    def is_running(self) -> bool:
        return self._stage == "running"

    @property
    def has_prompt_verdicts(self) -> bool:
        """Whatever is still awaited may take long."""
        return self._stage not in ("running", "watchers")

    @property
    def is_judged(self) -> bool:
        return self._stage == "judged"

    def receive(self, batch: Batch, packed: bytes) -> None:
        """A batch whose acknowledgement was lost comes again, and is passed over."""
        self.last_seen_s = time.monotonic()
        last = self._sequences.get(batch.sender, 0)
        if batch.sender:
            if batch.sequence <= last:
                return
            self._sequences[batch.sender] = batch.sequence
        for gap in self._losses.observe(batch, follows_a_hole=0 < last < batch.sequence - 1):
            self.spool.note(gap)
        self.keeping.take(batch, packed)
        for record in batch.records:
            self._judge(batch.source, record)
            self._show_watchers(batch.source, record)
            self.telemetry.observe(batch.source, record)

    def has_sender(self, resource: Mapping[str, Attribute]) -> bool:
        instance = resource.get("service.instance.id")
        return any(
            info.resource.get("service.instance.id") == instance for info in self.engine.job.ranks.values()
        )

    def reply_headers(self) -> dict[str, str]:
        return {
            FINDINGS_REVISION_HEADER: self.ledger.revision,
            INTERVAL_HEADER: str(self._interval),
            AGENT_HEADER: self._id,
        }

    def findings_reply(self) -> FindingsReply:
        return FindingsReply(self.ledger.findings, self.ledger.take_unprinted())

    def take_digest(self, digest: Digest) -> DigestReply:
        self.last_seen_s = time.monotonic()
        if self.gateway is None:
            self.gateway = Gateway(self._services.settings, self.source.attempt, self.ledger.findings)
            self.telemetry.know_ranks_of(self.gateway.engine.job)
        reply = self.gateway.take(digest, time.time())
        self._enter(digest.findings, own=False)
        reply.to_print = self.ledger.take_unprinted()
        reply.findings_revision = self.ledger.revision
        if digest.findings_revision != reply.findings_revision:
            reply.findings = self.ledger.findings
        return reply

    def gone_ranks(self) -> set[int | None]:
        """Those that said so, and those of this node whose last records never came."""
        job, is_on_node = self.engine.job, self._services.is_on_node
        return job.gone | {rank for rank in self._ranks_on_node if not is_on_node(job.ranks[rank])}

    def watch_node(self) -> None:
        if self._watching is None:
            context = WatchContext(self._services.settings, self.source, self.spool.store.path.parent)
            self._watching = Watching(context, self._services.wake)

    def ranks_are_gone(self) -> None:
        if self.is_running:
            self._stage, self.spool.phase = "watchers", "finishing"
            if self._watching:
                self._watching.finish()

    def turn(self) -> None:
        """Judges what has come, and commits it together with the verdicts."""
        period_s = _TICK_S + _TICK_S_PER_RANK * len((self.gateway or self).engine.job.ranks)
        if not self.is_judged and (time.monotonic() - self._ticked_s >= period_s or not self.is_running):
            self._ticked_s = time.monotonic()
            self._tick(time.time())
        self.spool.commit()
        self.telemetry.send_finding_traces()
        if self._stage == "nodes" and self._has_last_verdict():
            self._conclude()

    def _tick(self, now_s: float) -> None:
        if self.is_running:
            self._send_metrics(last=False)
        self._take_watched()
        if self._stage == "running":
            self._enter(self.engine.tick(now_s), own=True)
        elif self._stage != "nodes":
            self._finish_engine(now_s)
        if self.gateway:
            self._enter(self.gateway.tick(now_s), own=True)
        self.verdict_step = self.engine.settled_step
        self._interval = self.engine.job.longest_interval()
        if self.uplink:
            self._consult_gateway(self.uplink)
        failed = {**self.engine.failed, **(self.gateway.engine.failed if self.gateway else {})}
        failed.update(self._watching.failed if self._watching else {})
        self._note_gaps({part: f"switched off after an error ({error})" for part, error in failed.items()})

    def _finish_engine(self, now_s: float) -> None:
        if not self._watching or self._watching.has_finished(slow_ones_too=True):
            self._stage, self._stage_s = "nodes", time.monotonic()
        elif self._stage == "watchers" and self._watching.has_finished(slow_ones_too=False):
            self._stage = "slow watchers"
        else:
            return
        self._enter(self.engine.finish(now_s), own=True)

    def _consult_gateway(self, uplink: Uplink) -> None:
        if self._stage == "nodes" and time.monotonic() - self._stage_s < 1:
            uplink.hurry()
        self.telemetry.snapshots.settle(last=self._stage == "nodes")
        uplink.digester.snapshots = list(self.telemetry.snapshots.unsent)
        uplink.send(self.engine.settled_step, finished=self._stage == "nodes")
        for reply in uplink.take_replies():
            self._enter(reply.findings, own=False)
            self.engine.provisional.discard(reply.settled_step, reply.finished, time.time())
            for finding_id in reply.to_print:
                self.ledger.announce(finding_id)
        self._interval = max(self._interval, uplink.last_reply.interval)
        if uplink.is_lost or self._is_whole_job:
            self._fall_back(uplink.is_lost)
        else:
            self.verdict_step = min(self.verdict_step, uplink.last_reply.settled_step)

    @property
    def _is_whole_job(self) -> bool:
        """Some launchers do not say how many ranks a node has, and then all turn out to be here."""
        job = self.engine.job
        return not self.uplink or (not self.uplink.knows_gateway and len(job.ranks) >= job.world_size)

    def _fall_back(self, is_cut_off: bool) -> None:
        if is_cut_off and not self._is_whole_job:
            self._note_gaps(
                {f"{self.source.node} against the other nodes": "the gateway was not reached for a time"}
            )
        self._enter(self.engine.provisional.release(self.ledger.findings), own=True)

    def _has_last_verdict(self) -> bool:
        waited_s, uplink = time.monotonic() - self._stage_s, self.uplink
        if self.gateway and not self.gateway.has_notified_all_nodes(time.time()):
            return waited_s > 2 * _LAST_VERDICT_S
        return not uplink or uplink.last_reply.finished or uplink.is_down or waited_s > _LAST_VERDICT_S

    def _conclude(self) -> None:
        if self.gateway:
            self._enter(self.gateway.finish(time.time()), own=True)
        if self.uplink:
            self.uplink.close()
            if not self.uplink.last_reply.finished:
                self._fall_back(self.uplink.is_down)
        self.telemetry.send_finding_traces()
        self._send_metrics(last=True)
        self.telemetry.send_end(self.ledger.findings)
        self.keeping.finish()
        if self.engine.has_all_ranks():
            self.spool.note(AttemptJudged(time_ns=time.time_ns()))
        self.spool.phase = "forwarding"
        self.spool.commit()
        self._stage, self.verdict_step = "judged", 2**63

    def _judge(self, source: Source, record: Record) -> None:
        for each in (record, *self.engine.observe(source, record, time.time())):
            if self.uplink:
                self.uplink.digester.observe(source, each)
        # A new training must not inherit the last one's verdict.
        self.verdict_step = min(self.verdict_step, self.engine.settled_step)

    def _show_watchers(self, source: Source, record: Record) -> None:
        if isinstance(record, RankInfo) and self._services.is_on_node(record):
            self._ranks_on_node.add(source.rank)
            self.watch_node()
        if self._watching and source.rank in self._ranks_on_node:
            self._watching.observe(source, record)

    def _take_watched(self) -> None:
        for source, pairs in itertools.groupby(
            self._watching.take() if self._watching else (), lambda pair: pair[0]
        ):
            records = [record for _, record in pairs]
            self.spool.own.batches.append((Batch(source, records), None))
            for record in records:
                self._judge(source, record)
                self.telemetry.observe_watched(source, record)

    def _enter(self, findings: Iterable[Finding], own: bool) -> None:
        for finding in findings:
            is_new = self.ledger.is_news(finding)
            if row := self.ledger.enter(finding, own):
                self.spool.own.findings.append(row)
                if row.own:
                    self._services.notifier.announce(self.source, finding)
                if is_new:
                    self.keeping.note_finding(finding)
                    self.telemetry.report(finding, own)
                if self.uplink and row.own:
                    self.uplink.digester.report(finding)
                    self.uplink.hurry()

    def _send_metrics(self, last: bool) -> None:
        uplink, job = self.uplink, self.engine.job
        alone = not uplink or self._is_whole_job or (last and not uplink.last_reply.gateway)
        # Until a step is settled some ranks' tables are missing, and the others would take all the series.
        if last or self.verdict_step >= min(job.first_step.values(), default=2**63):
            self.telemetry.send_tensors(
                lambda group: alone or bool(uplink and uplink.exports_group(group)), last
            )
        self.telemetry.send_watched(last)
        # Nodes that share an environment leave it to one of them.
        exporters = uplink.last_reply.snapshot_exporters if uplink else {}
        by_default = self.source.node if alone or last or (uplink and uplink.is_lost) else None
        self.telemetry.send_snapshots(lambda digest: exporters.get(digest, by_default), last)
        if job.ranks or self.gateway:
            self.telemetry.send_counts(last)

    def _note_gaps(self, gaps: dict[str, str]) -> None:
        if new := {what: why for what, why in gaps.items() if what not in self._gaps}:
            self._gaps.update(new)
            self.spool.note(AgentGaps(gaps=new))

    def _resume(self, replays: list[Replay]) -> None:
        """An agent that was killed had acknowledged records that it had not judged yet."""
        if self.uplink:
            for finding in self.ledger.own_findings():
                self.uplink.digester.report(finding)
        for batch in itertools.chain.from_iterable(replay.batches() for replay in replays):
            # What it finds is stored already.
            list(self._losses.observe(batch))
            for record in batch.records:
                self.keeping.note_stored(batch.source, record)
                self.telemetry.snapshots.observe(batch.source, record)
                self._judge(batch.source, record)
                self._show_watchers(batch.source, record)
        self.telemetry.resume(self.ledger.own_findings())
