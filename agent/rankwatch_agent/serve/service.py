"""A long-lived agent: it serves any number of runs, and any OpenTelemetry SDK, until it is told to stop."""

import asyncio
import contextlib
import fcntl
import gc
import hashlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from rankwatch.safety.scratch import private_folder
from rankwatch.settings.agent import DRAIN_SECONDS
from rankwatch.settings.load import Settings
from rankwatch_agent.detect import detector
from rankwatch_agent.errors import CommandError
from rankwatch_agent.forward.destinations import Destination
from rankwatch_agent.node import watcher
from rankwatch_agent.pipeline.agent import Agent
from rankwatch_agent.pipeline.housekeeping import Housekeeping
from rankwatch_agent.pipeline.terminal import Terminal, log_to
from rankwatch_agent.pipeline.worker import Pipeline
from rankwatch_agent.receive.listening import listen
from rankwatch_agent.store.writer import StoreUnwritable

_LAST_VERDICTS_S = 30.0


def run_service(settings: Settings, destinations: list[Destination], name: str) -> None:
    # Now, or the first job's first request would wait for these imports, and a short job would be gone.
    detector.registered()
    watcher.registered()
    gc.freeze()
    terminal = Terminal(belongs_to_job=False)
    log_to(terminal)
    agent = Agent(settings, destinations, terminal, name)
    with _only_one(agent.folder, name):
        try:
            agent.serve_all()
        except StoreUnwritable as error:
            raise CommandError(f"cannot write {error}") from error
        housekeeping = Housekeeping(agent)
        pipeline = Pipeline(agent, housekeeping.tick)
        pipeline.start()
        try:
            asyncio.run(_serve(pipeline, housekeeping, terminal))
            pipeline.stop()
            _drain(agent)
        finally:
            pipeline.stop()
            agent.close()
            terminal.flush()


@contextlib.contextmanager
def _only_one(folder: Path, name: str) -> Iterator[None]:
    """Two agents of one name would write the same stores."""
    key = hashlib.blake2b(os.fsencode(folder.resolve() / name), digest_size=8).hexdigest()
    path = private_folder() / f"{key}.lock"
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(
                f"an agent named {name} already uses {folder}: give this one another --name"
            ) from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


async def _serve(pipeline: Pipeline, housekeeping: Housekeeping, terminal: Terminal) -> None:
    agent, stop = pipeline.agent, asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as servers:
        ports = await listen(pipeline, pipeline.agent.settings, pipeline.agent.destinations, servers)
        targets = sorted({lane.destination.name for lane in agent.forwarder.lanes})
        terminal.print(
            f"rankwatch: agent takes {' and '.join(ports)}, stores in {agent.folder}, "
            f"and forwards {'to ' + ', '.join(targets) if targets else 'nothing'}"
        )
        await stop.wait()
    deadline_s = time.monotonic() + _LAST_VERDICTS_S
    while time.monotonic() < deadline_s and not await asyncio.wrap_future(
        pipeline.call(housekeeping.shut_down)
    ):
        await asyncio.sleep(0.02)


def _drain(agent: Agent) -> None:
    """A second signal ends it. What is left goes out when the agent is next started."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    deadline_s = time.monotonic() + agent.settings[DRAIN_SECONDS]
    agent.drain(lambda: not signals and time.monotonic() < deadline_s)
