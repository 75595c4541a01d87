"""What the receivers need of the pipeline behind them."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol

from rankwatch.schema.agent import Signal
from rankwatch.schema.link import FindingsReply
from rankwatch_agent.otlp.refusal import Refusal


class Intake(Protocol):
    """A future resolves to its result, or to a Refusal."""

    def export(self, signal: Signal, body: bytes) -> Future[dict[str, str]]:
        """The reply's headers, once the request is on disk."""

    def digest(self, body: bytes) -> Future[bytes]: ...

    def verdict_step(self, key: tuple[str, int]) -> int: ...

    def claim_attempt(self, run: str, restarts: int, start: str) -> int:
        """It waits for the disk. Raises ValueError."""

    def findings(self, key: tuple[str, int]) -> Future[FindingsReply]: ...

    def metrics_page(self) -> Future[Callable[[], bytes] | None]:
        """What renders the page, which is slow; None where there is no page."""

    def allowance(self) -> AbstractContextManager[Callable[[int], None]]:
        """Back-pressure. Gives a function that claims bytes until the block ends. For the event loop only."""

    def count_refusal(self, refusal: Refusal) -> None: ...

    def problem(self) -> str | None: ...
