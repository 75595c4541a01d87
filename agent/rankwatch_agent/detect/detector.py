"""The interface of a detector."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from rankwatch.schema.discovery import import_modules
from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.records import Record, Source
from rankwatch_agent.detect.job import Job, known

_PACKAGE = "rankwatch_agent.detect.detectors"


class Detector:
    """Plain code from records to findings. A subclass in the `detectors` package is registered."""

    # The record types that `observe` is given.
    wants: ClassVar[tuple[type[Record], ...]] = ()
    # True when the verdict needs every rank. On several nodes the gateway then gives it, and the types
    # in `wants` travel there; keep those small.
    compares_ranks: ClassVar[bool] = False
    # True for one instance in the whole attempt. Otherwise each training gets its own, and its own `job`.
    spans_trainings: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        self.job = job

    def observe(self, source: Source, record: Any) -> Iterable[Finding]:
        """Each rank's records come in order; ranks interleave in any way."""
        return ()

    def settle(self, step: int) -> Iterable[Finding]:
        """Every rank has reported all steps up to `step`, or has had its time to."""
        return ()

    def tick(self, now_s: float) -> Iterable[Finding]:
        """Called a few times a second, with Unix time."""
        return ()

    def finish(self) -> Iterable[Finding]:
        """The training is over, and every step is settled. Called again if more records follow."""
        return ()

    def finding(
        self,
        kind: str,
        severity: Severity,
        ranks: Sequence[int | None],
        step: int | None,
        what: str,
        evidence: dict[str, Any],
        tensor: str | None = None,
    ) -> Finding:
        """One whose message starts with who and when: "rank 1 (node-a), step 7, " and then `what`."""
        return Finding(
            kind=kind,
            severity=severity,
            step=step,
            ranks=known(*ranks),
            tensor=tensor,
            message=f"{self.job.describe(ranks)}, step {step}, {what}",
            evidence=evidence,
        )


def registered() -> list[type[Detector]]:
    import_modules(_PACKAGE)
    return [kind for kind in Detector.__subclasses__() if kind.__module__.startswith(_PACKAGE)]
