"""A device that gets a matrix product with a known answer wrong."""

from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import CanaryResult
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known


class Canary(Detector):
    wants = (CanaryResult,)
    spans_trainings = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._reported: set[int | None] = set()

    def observe(self, source: Source, result: CanaryResult) -> Iterator[Finding]:
        if result.wrong is None or source.rank in self._reported:
            return
        self._reported.add(source.rank)
        yield Finding(
            kind="canary",
            severity="critical",
            ranks=known(source.rank),
            message=(
                f"{self.job.describe([source.rank])}, a {result.dtype} matrix product with a known answer "
                f"came out wrong on {result.device}: {result.wrong}. "
                "Stop the job, and run rankwatch preflight there."
            ),
            evidence={"device": result.device, "dtype": result.dtype, "wrong": result.wrong},
        )
