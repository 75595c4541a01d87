"""An agent's state: its attempts, and the way from a request to a store. Used on the pipeline's thread."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import psutil

from rankwatch.export.otlp import metrics_request
from rankwatch.identity.attempt import claim_attempt
from rankwatch.schema.agent import (
    ACCEPTED,
    DROPPED,
    RECEIVING,
    REFUSED,
    SIGNALS,
    STORE_SIZE,
    Signal,
    store_name,
)
from rankwatch.schema.link import FindingsReply
from rankwatch.schema.records import Attribute, RankInfo, Reading, Source
from rankwatch.settings.agent import HTTP, STORE_MB
from rankwatch.settings.core import DIR, GATEWAY, run_name
from rankwatch.settings.load import Settings
from rankwatch.settings.sharing import GROUP
from rankwatch_agent.cluster.messages import Digest
from rankwatch_agent.enrich.resources import agent_resource, enrich, scalar_attributes, topology
from rankwatch_agent.enrich.telemetry import metrics_period_s
from rankwatch_agent.errors import CommandError
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.forward.forwarder import Forwarder
from rankwatch_agent.forward.notify import Notifier
from rankwatch_agent.forward.spool import Spool
from rankwatch_agent.otlp.counters import Counters, reading
from rankwatch_agent.otlp.refusal import STATUSES, Refusal
from rankwatch_agent.otlp.signals import count_items, resource_groups
from rankwatch_agent.pipeline.attempt import Attempt, Services
from rankwatch_agent.pipeline.terminal import Terminal
from rankwatch_agent.receive.unpacking import decode
from rankwatch_agent.store.presence import is_running
from rankwatch_agent.store.sharing import share_folder
from rankwatch_agent.store.tables import STORE_SUFFIX

if TYPE_CHECKING:
    from rankwatch_agent.enrich.exposition import Exposition

# Beside the run folders: where a long-lived agent keeps telemetry that belongs to no run.
OWN_FOLDER = ".agent"
# Each takes a file descriptor or two, and some threads.
MAX_OPEN_ATTEMPTS = 256
_DROP_REASONS = ("size_cap", "unwritable", "damaged", "gateway")

Key = tuple[str, int]

_log = logging.getLogger(__name__)


class Agent:
    """Call `serve_only` or `serve_all` first."""

    def __init__(
        self, settings: Settings, destinations: list[Destination], terminal: Terminal, name: str
    ) -> None:
        self.name = name
        self.settings = settings
        self.destinations = destinations
        self.counters = Counters()
        self.forwarder = Forwarder(destinations, self.counters)
        self.attempts: dict[Key, Attempt] = {}
        # The pipeline keeps this count.
        self.receiving_bytes = 0
        self.exposition: Exposition | None = None
        if settings[HTTP]:
            from rankwatch_agent.enrich import exposition

            self.exposition = exposition.Exposition(self.counters)
        # The pipeline sets it. Any thread may call it, to have a turn soon.
        self.wake: Callable[[], None] = lambda: None
        self._services = Services(
            settings,
            terminal,
            self.counters,
            self._export,
            self._is_on_node,
            lambda: self.wake(),
            Notifier(settings),
        )
        self._only: Attempt | None = None
        self._start_ns = time.time_ns()
        self._own_metrics_s, self._metrics_period_s = time.monotonic(), metrics_period_s()
        for metric, labels in ((ACCEPTED, SIGNALS), (REFUSED, STATUSES), (DROPPED, _DROP_REASONS)):
            for label in labels:
                self.counters.add(metric, 0, label)

    def serve_only(self, source: Source, run_dir: Path, has_gateway: bool) -> Attempt:
        """As a sidecar."""
        self._home = self._open_spool(run_dir, source)
        self._only = self.attempts[source.run, source.attempt] = Attempt(
            source, self._home, self._services, has_gateway
        )
        # Now, since a rank may be killed before it has sent anything.
        self._only.watch_node()
        return self._only

    def serve_all(self) -> None:
        """As a long-lived agent."""
        self._home = self._open_spool(self.folder / OWN_FOLDER, None)

    @property
    def folder(self) -> Path:
        return Path(self.settings[DIR]).expanduser()

    @property
    def unwritable(self) -> bool:
        return any(spool.is_unwritable for spool in self._spools())

    def take(self, signal: Signal, body: bytes) -> Callable[[], dict[str, str]]:
        """The function that it returns gives the reply's headers, or refuses, after the next turn."""
        request, batches = decode(signal, body)
        attempts = [self._attempt_of(batch.source) for batch, _ in batches]
        for attempt, (batch, packed) in zip(attempts, batches, strict=True):
            attempt.receive(batch, packed)
        promised = None
        if items := count_items(signal, request):
            spool, is_from_rank = self._enrich(signal, request)
            promised = None if is_from_rank else spool.received
            write = spool.own if is_from_rank else spool.received
            write.otlp.append((signal, items, request.SerializeToString()))

        def result() -> dict[str, str]:
            if promised and not promised.is_stored:
                raise Refusal("unwritable", "the agent cannot write to its store")
            self.counters.add(ACCEPTED, items, signal)
            self._expose(signal, request)
            return attempts[-1].reply_headers() if attempts else {}

        return result

    def take_digest(self, body: bytes) -> bytes:
        try:
            digest = msgspec.msgpack.decode(body, type=Digest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Refusal("undecodable", f"not a digest: {error}") from error
        # A node that has finished keeps asking until it hears the last verdict.
        known = self.attempts.get((digest.source.run, digest.source.attempt)) if digest.finished else None
        return msgspec.msgpack.encode((known or self._attempt_of(digest.source)).take_digest(digest))

    def verdict_step(self, key: Key) -> int:
        """Any thread may ask, on behalf of a rank that waits for a verdict."""
        attempt = self.attempts.get(key)
        if attempt and attempt.uplink:
            attempt.uplink.hurry()
        return attempt.verdict_step if attempt else 2**63

    def claim_attempt(self, run: str, restarts: int, start: str) -> int:
        """Any thread may ask. Ranks that do not see the run folder cannot tell that its name was used."""
        if self._only:
            raise ValueError("this agent serves one attempt")
        folder = self.folder / run_name(run)
        return claim_attempt(folder, restarts, start, lambda at: any(folder.glob(f"*.{at}{STORE_SUFFIX}")))

    def findings_reply(self, key: Key) -> FindingsReply:
        return self.attempts[key].findings_reply() if key in self.attempts else FindingsReply([])

    def turn(self) -> None:
        if time.monotonic() - self._own_metrics_s >= self._metrics_period_s:
            self._own_metrics_s = time.monotonic()
            if self.forwarder.lanes:
                self._export(self._home, "metrics", self._own_metrics())
        for attempt in self.attempts.values():
            try:
                attempt.turn()
            except Exception:
                # What was received must be stored all the same: its sender is about to be told so.
                _log.exception("run %s met an error of the agent's own", attempt.source.run)
                attempt.spool.commit()
        self._home.commit()
        self._announce_pauses()

    def metrics_page(self) -> Callable[[], bytes] | None:
        if not (exposition := self.exposition):
            return None
        self._expose("metrics", self._own_metrics())
        return lambda: exposition.render(time.time())

    def drain(self, may_go_on: Callable[[], bool]) -> None:
        """With the pipeline stopped: forwards while that can get anywhere."""
        self.forwarder.hurry()
        while self.forwarder.can_progress() and may_go_on():
            for spool in self._spools():
                spool.commit()
            time.sleep(0.02)

    def close(self, has_successor: bool = False) -> None:
        self._announce_pauses()
        self._services.notifier.close()
        self.forwarder.stop()
        for attempt in self.attempts.values():
            attempt.keeping.finish()
        for spool in self._spools():
            spool.close(has_successor)

    def forget(self, key: Key) -> None:
        self.attempts.pop(key).spool.close()

    def _announce_pauses(self) -> None:
        for destination in self.forwarder.paused():
            for attempt in self.attempts.values():
                self._services.notifier.announce_pause(attempt.source, destination)

    def _spools(self) -> set[Spool]:
        return {self._home, *(attempt.spool for attempt in list(self.attempts.values()))}

    def _open_spool(self, folder: Path, source: Source | None) -> Spool:
        cap_bytes = int(self.settings[STORE_MB] * (1 << 20))
        name = store_name(self.name, source.attempt if source else 0)
        if (group := self.settings[GROUP]) is not None:
            share_folder(folder, group)
        return Spool(folder, name, cap_bytes, self.forwarder, self.counters, source)

    def _attempt_of(self, source: Source) -> Attempt:
        key = (source.run, source.attempt)
        attempt = self.attempts.get(key)
        if attempt and (self._only or not attempt.is_judged):
            return attempt
        if self._only:
            raise Refusal("undecodable", "this agent serves another run, or another attempt of it")
        if attempt is None and len(self.attempts) >= MAX_OPEN_ATTEMPTS:
            raise Refusal("busy", f"the agent has {MAX_OPEN_ATTEMPTS} runs open")
        source = Source(source.run, source.attempt, None, self.name)
        try:
            if run_name(source.run) != source.run or source.attempt < 0:
                raise ValueError("expected a plain name and a count")
            spool = attempt.spool if attempt else self._open_spool(self.folder / source.run, source)
        except ValueError as error:
            raise Refusal("undecodable", f"not a run and attempt: {error}") from error
        except CommandError as error:
            _log.warning("the agent refuses a run that it cannot store: %s", error)
            raise Refusal("unwritable", "the agent cannot write to its folder") from error
        spool.phase = "watching"
        self.attempts[key] = Attempt(source, spool, self._services, bool(self.settings[GATEWAY]))
        return self.attempts[key]

    def _is_on_node(self, info: RankInfo) -> bool:
        if self._only:
            return True
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            started_s = psutil.Process(info.pid).create_time()
            is_same = info.host == socket.gethostname() and abs(started_s - info.process_start_ns / 1e9) < 2
            return is_same and is_running(info.pid)
        return False

    def _enrich(self, signal: Signal, request: Any) -> tuple[Spool, bool]:
        """Returns where it belongs (with its run, if it has exactly one), and whether a rank sent it."""
        attempts, is_from_rank = set(), True
        for group in resource_groups(signal, request):
            present = scalar_attributes(group.resource.attributes)
            attempt, about_job = self._job_of(present)
            attempts.add(attempt)
            is_from_rank &= bool(attempt and "rankwatch.run.id" in present and attempt.has_sender(present))
            rank = {**about_job, **present}.get("dl.rank")
            # Each change of a metric's resource starts another `target_info` series, so it has just one.
            if attempt and (signal != "metrics" or isinstance(rank, int)):
                known = attempt.telemetry.snapshots.attributes(
                    rank if isinstance(rank, int) else None, only_whole=signal == "metrics"
                )
                about_job = {**known, **about_job}
            enrich(group.resource, present, about_job)
        attempt = attempts.pop() if len(attempts) == 1 else None
        return (attempt.spool, is_from_rank) if attempt else (self._home, False)

    def _job_of(self, resource: Mapping[str, Attribute]) -> tuple[Attempt | None, dict[str, Attribute]]:
        """The user's own OpenTelemetry SDK inside a rank is known by its process id."""
        key: Any = (resource.get("rankwatch.run.id"), resource.get("rankwatch.run.attempt"))
        if key[0] is not None or "process.pid" not in resource:
            return self.attempts.get(key), {}
        process = (resource.get("host.name", socket.gethostname()), resource["process.pid"])
        for attempt in self.attempts.values():
            for info in attempt.engine.job.ranks.values():
                if (info.host, info.pid) == process:
                    return attempt, topology(info.resource)
        return None, {}

    def _export(self, spool: Spool, signal: Signal, request: Any) -> None:
        if items := count_items(signal, request):
            self._enrich(signal, request)
            spool.own.otlp.append((signal, items, request.SerializeToString()))
            self._expose(signal, request)

    def _expose(self, signal: Signal, request: Any) -> None:
        if self.exposition and signal == "metrics":
            self.exposition.take(request, time.time())

    def _own_metrics(self) -> Any:
        resource = self._only.telemetry.resource(None) if self._only else agent_resource(self.name)
        request = metrics_request(resource, self._own_readings(), self._start_ns)
        self._enrich("metrics", request)
        return request

    def _own_readings(self) -> Iterator[Reading]:
        yield from self.counters.readings()
        yield from self.forwarder.readings()
        yield reading(RECEIVING, self.receiving_bytes)
        yield reading(STORE_SIZE, sum(spool.store.used_bytes() for spool in self._spools()))
