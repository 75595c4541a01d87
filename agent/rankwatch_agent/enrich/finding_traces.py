"""Gives a finding's step its trace, also where the ranks made no spans for that step."""

from collections.abc import Iterator

from msgspec.structs import replace
from opentelemetry.proto.trace.v1 import trace_pb2

from rankwatch.export import otlp, variables
from rankwatch.schema.findings import FINDING_EVENT, Finding
from rankwatch.schema.records import Source, Span
from rankwatch.schema.steps import MAX_RANKS_PER_TRACE, StepRecord, trace_id
from rankwatch_agent.store.tables import Tables

# A rank sends a batch a second, and a verdict takes less than a minute.
_BATCHES_SEARCHED_PER_RANK = 120

Spans = Iterator[tuple[int | None, list[trace_pb2.Span]]]
# The training and the step.
_Step = tuple[int, int]


class FindingTraces:
    def __init__(self, store: Tables, source: Source) -> None:
        self._store = store
        self._source = source
        self._waiting: list[tuple[_Step, Finding, bool]] = []
        # Step -> its suspects, for ranks that report the step after the finding.
        self._wanted: dict[_Step, set[int]] = {}
        self._exported: set[tuple[_Step, int | None]] = set()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def note(self, finding: Finding, own: bool) -> None:
        if finding.step is not None:
            step = finding.training, finding.step
            self._waiting.append((step, finding, own))
            self._wanted.setdefault(step, set()).update(finding.ranks[:MAX_RANKS_PER_TRACE])

    def observe(self, source: Source, record: StepRecord) -> Spans:
        step, rank = (source.training, record.step), source.rank
        suspects = self._wanted.get(step)
        if suspects is None or (step, rank) in self._exported:
            return
        trace = trace_id(source.run, source.attempt, record.step, source.training)
        if record.traced and variables.is_sampled(trace, variables.sampling_ratio()):
            return
        if (rank or 0) < MAX_RANKS_PER_TRACE or rank in suspects:
            self._exported.add((step, rank))
            yield rank, otlp.step_spans(source, record)

    def take(self, rank_count: int) -> Spans:
        """For the findings noted since the last call. The steps that they are about must be stored."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        records = self._stored_steps({step for step, _, _ in waiting}, rank_count)
        for ((training, _), rank), record in records.items():
            yield from self.observe(replace(self._source, rank=rank, training=training), record)
        for step, finding, own in waiting:
            if own:
                rank = next(iter(finding.ranks), None)
                yield rank, [self._span_of(finding, rank, records.get((step, rank)))]

    def _stored_steps(self, steps: set[_Step], rank_count: int) -> dict[tuple[_Step, int | None], StepRecord]:
        found: dict[tuple[_Step, int | None], StepRecord] = {}
        oldest = dict(sorted(steps, reverse=True))
        # The trainings and ranks that have been read back far enough.
        passed: set[tuple[int, int | None]] = set()
        end = self._store.last_batch_id()
        limit = max(end - _BATCHES_SEARCHED_PER_RANK * rank_count, 0)
        while end > limit and len(passed) < rank_count * len(oldest):
            start = max(end - 4 * rank_count, limit)
            for _, batch in self._store.batches((StepRecord,), start, end):
                training, rank = batch.source.training, batch.source.rank
                for record in batch.records:
                    if isinstance(record, StepRecord) and record.step <= oldest.get(training, -1):
                        passed.add((training, rank))
                    if isinstance(record, StepRecord) and (training, record.step) in steps:
                        found.setdefault(((training, record.step), rank), record)
            end = start
        return found

    def _span_of(self, finding: Finding, rank: int | None, step: StepRecord | None) -> trace_pb2.Span:
        """It marks the suspect in the trace, and is all there is of a step that never ended."""
        attributes = {"kind": finding.kind, "severity": finding.severity, "tensor": finding.tensor}
        span = Span(
            name=FINDING_EVENT,
            start_ns=step.start_ns if step else finding.time_ns,
            end_ns=step.end_ns if step else finding.time_ns,
            step=finding.step,
            attributes={f"{FINDING_EVENT}.{key}": value for key, value in attributes.items() if value},
            error=None if finding.severity == "info" else finding.message,
        )
        source = replace(self._source, rank=rank, training=finding.training)
        return otlp.span(source, span, under_step=step is not None)
