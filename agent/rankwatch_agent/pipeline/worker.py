"""The one thread on which an agent stores and judges. Requests that wait together share a commit."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from rankwatch.schema.agent import REFUSED, Signal
from rankwatch.schema.link import FindingsReply
from rankwatch_agent.otlp.refusal import MAX_REQUEST_BYTES, Refusal
from rankwatch_agent.pipeline.agent import Agent, Key

T = TypeVar("T")

MAX_WAITING_BYTES = 3 * MAX_REQUEST_BYTES
_TICK_S = 0.1
# A gateway gets a thousand digests a second. They share a turn, as other requests share a commit.
_GATHER_S = 0.01
_STUCK_S = 60.0

_log = logging.getLogger(__name__)


class _Task(NamedTuple):
    work: Callable[[], Any]
    future: Future[Any]
    # `work` then returns a function that gives the result once the commit has been tried.
    awaits_commit: bool


class Pipeline:
    """The receivers' `Intake`. `each_turn` runs on the thread too, several times a second."""

    def __init__(self, agent: Agent, each_turn: Callable[[], None] = lambda: None) -> None:
        self.agent = agent
        self._each_turn = each_turn
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._turned_s = time.monotonic()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="pipeline", daemon=True)
        agent.wake = lambda: self._tasks.put(None)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._tasks.put(None)
        self._thread.join(_STUCK_S)

    def export(self, signal: Signal, body: bytes) -> Future[dict[str, str]]:
        return self._submit(lambda: self.agent.take(signal, body), awaits_commit=True)

    def digest(self, body: bytes) -> Future[bytes]:
        return self.call(self.agent.take_digest, body)

    def verdict_step(self, key: Key) -> int:
        return self.agent.verdict_step(key)

    def claim_attempt(self, run: str, restarts: int, start: str) -> int:
        return self.agent.claim_attempt(run, restarts, start)

    def findings(self, key: Key) -> Future[FindingsReply]:
        return self.call(self.agent.findings_reply, key)

    def metrics_page(self) -> Future[Callable[[], bytes] | None]:
        return self.call(self.agent.metrics_page)

    def count_refusal(self, refusal: Refusal) -> None:
        self.agent.counters.add(REFUSED, 1, refusal.reason)

    def call(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._submit(lambda: function(*arguments), awaits_commit=False)

    @contextlib.contextmanager
    def allowance(self) -> Iterator[Callable[[int], None]]:
        mine = 0

        def hold(size: int) -> None:
            nonlocal mine
            if self.agent.receiving_bytes + size > MAX_WAITING_BYTES:
                raise Refusal("busy", "more is arriving than the agent can store")
            self.agent.receiving_bytes += size
            mine += size

        try:
            yield hold
        finally:
            self.agent.receiving_bytes -= mine

    def problem(self) -> str | None:
        if time.monotonic() - self._turned_s > _STUCK_S:
            return "stuck"
        return "unwritable" if self.agent.unwritable else None

    def _submit(self, work: Callable[[], Any], awaits_commit: bool) -> Future[Any]:
        task = _Task(work, Future(), awaits_commit)
        self._tasks.put(task)
        return task.future

    def _run(self) -> None:
        while not self._stopping:
            waiting = []
            with contextlib.suppress(queue.Empty):
                waiting.append(self._tasks.get(timeout=_TICK_S))
            waiting += [self._tasks.get() for _ in range(self._tasks.qsize())]
            tasks = [task for task in waiting if task and task.future.set_running_or_notify_cancel()]
            self._turn(tasks)
            self._turned_s = time.monotonic()
            if tasks and not any(task.awaits_commit for task in tasks):
                time.sleep(_GATHER_S)

    def _turn(self, tasks: list[_Task]) -> None:
        committing = []
        for work, future, awaits_commit in tasks:
            with _failing(future):
                if awaits_commit:
                    committing.append((work(), future))
                else:
                    future.set_result(work())
        for step in (self.agent.turn, self._each_turn):
            try:
                step()
            except Exception:
                _log.exception("the agent met an error of its own, and carries on")
        for result, future in committing:
            with _failing(future):
                future.set_result(result())


@contextlib.contextmanager
def _failing(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        future.set_exception(refusal)
    except Exception as error:
        _log.exception("the agent could not handle a request")
        future.set_exception(error)
