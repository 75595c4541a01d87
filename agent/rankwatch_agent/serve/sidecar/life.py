"""A sidecar's life: it serves its ranks, gives the last verdicts, forwards what is left, and goes."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from pathlib import Path

from msgspec.structs import replace

from rankwatch.export.sidecar import gateway_socket
from rankwatch.schema.agent import GatewayAddress, SidecarOrder
from rankwatch.settings.agent import DRAIN_SECONDS
from rankwatch.settings.core import GATEWAY, TOKEN
from rankwatch.settings.load import Settings, load_settings
from rankwatch_agent.errors import CommandError
from rankwatch_agent.forward.destinations import configured_destinations
from rankwatch_agent.otlp.refusal import Refusal
from rankwatch_agent.pipeline.agent import Agent
from rankwatch_agent.pipeline.terminal import Terminal, log_to
from rankwatch_agent.pipeline.worker import Pipeline
from rankwatch_agent.receive.listening import listen
from rankwatch_agent.receive.tls import server_tls
from rankwatch_agent.serve.sidecar.node_folder import NodeFolder

_POLL_S = 0.2
# Whoever reads the job's output to its end waits this long at most for a slow check, or for other nodes.
_HOLD_STDERR_S = 1.5
# A scheduler signals the whole job. The ranks get this long to go, so that their end is recorded.
_TERMINATION_S = 10.0
# For the verdict on their end, however late that came.
_LAST_VERDICT_S = 5.0

_log = logging.getLogger(__name__)


def live(folder: str, terminations: list[float]) -> None:
    """`terminations` gains the time of each SIGTERM."""
    # What was imported stays for good, so the collector need not look at it again.
    gc.freeze()
    node_folder, terminal = NodeFolder(Path(folder)), Terminal(belongs_to_job=True)
    log_to(terminal)
    if order := node_folder.take_order():
        node_folder.remove_stale_folders()
        while _Sidecar(node_folder, order, load_settings(), terminal, terminations).run():
            pass
    terminal.flush()


class _Sidecar:
    def __init__(
        self,
        node_folder: NodeFolder,
        order: SidecarOrder,
        settings: Settings,
        terminal: Terminal,
        terminations: list[float],
    ) -> None:
        destinations, problems = configured_destinations(settings)
        for problem in problems:
            _log.warning("%s; nothing is forwarded there", problem)
        self._node_folder, self._settings, self._terminal = node_folder, settings, terminal
        self._agent = Agent(settings, destinations, terminal, order.source.node)
        self._attempt = self._agent.serve_only(
            replace(order.source, rank=None),
            Path(order.run_dir),
            order.spans_nodes or bool(settings[GATEWAY]),
        )
        self._pipeline = Pipeline(self._agent)
        self._gateway: GatewayAddress | None = None
        self._terminations = terminations

    def run(self) -> bool:
        """True when more ranks have come, and need an agent."""
        self._pipeline.start()
        ranks_are_gone = asyncio.run(self._serve())
        self._pipeline.stop()
        more_ranks = ranks_are_gone and not self._node_folder.remove()
        if ranks_are_gone and not more_ranks:
            self._drain()
        self._agent.close(has_successor=ranks_are_gone and self._has_successor())
        # Ranks that have come since were not told to stop.
        self._terminations.clear()
        return more_ranks

    @property
    def _deadline_s(self) -> float:
        return min(self._terminations, default=math.inf) + _TERMINATION_S

    async def _serve(self) -> bool:
        """False when it is told to stop while ranks are at work. They then start another agent."""
        async with contextlib.AsyncExitStack() as servers:
            async with contextlib.AsyncExitStack() as for_ranks:
                # A short job may be over by now, and then the HTTP server need not even be imported.
                if self._node_folder.has_ranks():
                    await self._listen_for_ranks(for_ranks)
                while self._node_folder.has_ranks():
                    if time.monotonic() > self._deadline_s:
                        return False
                    await self._connect_to_gateway(servers)
                    await self._ingest_leftovers()
                    await asyncio.sleep(_POLL_S)
            await self._connect_to_gateway(servers)
            if refused := await self._ingest_leftovers():
                _log.warning("the ranks' last %d requests are judged, but could not be stored", len(refused))
            for path in refused:
                path.unlink()
            await self._await_verdicts()
        return True

    async def _listen_for_ranks(self, servers: contextlib.AsyncExitStack) -> None:
        try:
            from rankwatch_agent.receive import http_server

            await servers.enter_async_context(
                http_server.serving(self._pipeline, None, self._node_folder.socket_path)
            )
        except (ImportError, OSError) as error:
            _log.warning(
                "the agent cannot listen to the ranks (%r), so it judges only what they leave it when they "
                "exit; training goes on",
                error,
            )
            return
        try:
            await listen(
                self._pipeline, self._pipeline.agent.settings, self._pipeline.agent.destinations, servers
            )
        except CommandError as error:
            _log.warning("%s", error)

    async def _connect_to_gateway(self, servers: contextlib.AsyncExitStack) -> None:
        uplink = self._attempt.uplink
        if not uplink or self._gateway or not (address := self._node_folder.gateway()):
            return
        self._gateway, token = address, address.token or self._settings[TOKEN]
        if address.is_here:
            from rankwatch_agent.receive import http_server

            try:
                tls = server_tls(self._settings)
                listener = gateway_socket(address.url)
            except (OSError, CommandError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                _log.warning("ranks are not compared across nodes: %s: %s", address.url, cause)
                return
            await servers.enter_async_context(http_server.serving(self._pipeline, token, listener, True, tls))
        uplink.connect(address.url, token, self._settings, is_starting=True)

    async def _ingest_leftovers(self) -> list[Path]:
        """Takes in what ranks have left behind, and returns what the store has no room for."""
        left = self._node_folder.leftover_requests()
        stored = [asyncio.wrap_future(self._pipeline.export(kind, path.read_bytes())) for kind, path in left]
        for (_, path), outcome in zip(
            left, await asyncio.gather(*stored, return_exceptions=True), strict=True
        ):
            if not (isinstance(outcome, Refusal) and outcome.retryable):
                path.unlink()
        return [path for _, path in left if path.exists()]

    async def _await_verdicts(self) -> None:
        await asyncio.wrap_future(self._pipeline.call(self._attempt.ranks_are_gone))
        release_s, least_s = math.inf, time.monotonic() + _LAST_VERDICT_S
        while not self._attempt.is_judged and time.monotonic() < max(self._deadline_s, least_s):
            if self._attempt.has_prompt_verdicts:
                release_s = min(release_s, time.monotonic() + _HOLD_STDERR_S)
            if time.monotonic() > release_s and self._terminal.belongs_to_job:
                self._terminal.release()
            await asyncio.sleep(0.01)

    def _drain(self) -> None:
        self._terminal.release()
        deadline_s = time.monotonic() + self._settings[DRAIN_SECONDS]
        # The folder is back when the run has been started again. Its new agent takes over the queue.
        self._agent.drain(
            lambda: time.monotonic() < min(deadline_s, self._deadline_s) and not self._has_successor()
        )

    def _has_successor(self) -> bool:
        return self._node_folder.path.exists()
