"""The parts of a model stay joined: to the loss, to the weights that they share, and to their average."""

from collections.abc import Iterator

from rankwatch.schema.findings import Finding
from rankwatch.schema.loop import CopyMoved, LostTie, Unreached
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job
from rankwatch_agent.detect.peers import is_first_replica
from rankwatch_agent.detect.rules import Rule
from rankwatch_agent.detect.wording import and_more_tensors

# Of the elements that moved in the model, the share that must move in its average.
_LEAST_FOLLOWING = 0.25


class ModelParts(Detector):
    wants = (Unreached, LostTie, CopyMoved)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._no_gradient = Rule(self, "training_loop", "no_gradient")
        self._tie = Rule(self, "training_loop", "tie_lost")
        self._average = Rule(self, "no_learning", "average_rounded_away")

    def observe(self, source: Source, record: Unreached | LostTie | CopyMoved) -> Iterator[Finding]:
        if not is_first_replica(self.job, source.rank):
            return
        if isinstance(record, Unreached):
            yield from self._unreached(source, record)
        elif isinstance(record, LostTie):
            yield from self._tie.broken(
                [source.rank],
                record.step,
                f"{' and '.join(record.names)} were one parameter when the model was built, and train as two",
                "Tie them again after to_empty(), load_state_dict(assign=True) or a move to another device",
                "info",
                record.names[1],
                tensors=list(record.names),
            )
        elif record.copy_share < _LEAST_FOLLOWING * record.model_share:
            yield from self._average.broken(
                [source.rank],
                record.step,
                f"a {record.dtype} copy of {record.tensor} is written to, but {record.copy_share:.0%} of its "
                f"sampled elements moved in {record.steps} steps (in the model, {record.model_share:.0%})",
                "If it is a moving average, rounding holds it still: keep it in float32",
                "info",
                record.tensor,
            )

    def _unreached(self, source: Source, record: Unreached) -> Iterator[Finding]:
        names = record.in_function or record.cut_off
        remedy = (
            "Reentrant checkpointing gives none where its inputs need none: pass use_reentrant=False, or "
            "call model.enable_input_require_grads()"
            if record.in_function
            else "Unless that part is meant to rest, look for a detach(), .data or new tensor after it"
        )
        return self._no_gradient.broken(
            [source.rank],
            record.step,
            f"{and_more_tensors(names[0], len(names))} got no gradient in {record.passes} backward passes, "
            "though trainable and used by forward",
            remedy,
            "warning" if record.in_function else "info",
            names[0],
            tensors=names[:100],
        )
