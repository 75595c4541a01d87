"""Which training each rank is in. Ranks switch at slightly different moments."""

from rankwatch.schema.integrity import CheckBeforeSave
from rankwatch.schema.records import Record, Source
from rankwatch.schema.steps import StepRecord, TrainingSwitch

_OF_THE_RANK = (StepRecord, TrainingSwitch, CheckBeforeSave)


class Whereabouts:
    def __init__(self) -> None:
        # The training in which a rank that waits for a verdict counts its step.
        self.current = 0
        self._trainings: dict[int | None, int] = {}

    def of(self, rank: int | None) -> int:
        return self._trainings.get(rank, self.current)

    def observe(self, source: Source, record: Record) -> int | None:
        """Returns the training that the rank has just left. A watcher's record says nothing of this."""
        if not isinstance(record, _OF_THE_RANK):
            return None
        earlier, self._trainings[source.rank] = self._trainings.get(source.rank, 0), source.training
        if earlier != source.training or isinstance(record, CheckBeforeSave):
            self.current = source.training
        return None if earlier == source.training else earlier
