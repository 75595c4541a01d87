"""Runs that were resumed, or that hold several trainings, on made-up records."""

from types import SimpleNamespace

from rankwatch.schema.records import Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.diff.explain import Side, explain


def side(trainings, environment=None, rate=1.0):
    """Each training maps its steps to their losses."""
    records = [
        (
            Source("run", 0, 0, "node", training),
            StepRecord(step=step, start_ns=0, end_ns=1, loss=loss, learning_rate=rate / (1 + step)),
        )
        for training, losses in enumerate(trainings)
        for step, loss in losses.items()
    ]
    run = SimpleNamespace(records=lambda *_: records, findings=list)
    return Side("run", {0: environment or {}}, run)


def test_a_later_training_does_not_hide_or_mix_with_an_earlier_one():
    same, other = {0: 2.0, 1: 1.0}, {0: 2.0, 1: 1.5}

    for training, theirs in enumerate([[other, same], [same, other]]):
        parting = explain(side([same, same]), side(theirs)).parting
        assert (parting.training, parting.step) == (training, 1)
    assert explain(side([same, other]), side([same])).parting is None


def test_a_resumed_runs_place_in_its_schedule_is_no_cause():
    whole = side([{0: 3.0, 9: 2.0}], {"optimizer": {"lr": 1.0}, "arguments": {"data": "a"}})

    def causes(rate):
        resumed = side([{9: 2.5}], {"optimizer": {"lr": rate / 10}, "arguments": {"data": "b"}}, rate)
        return [each.name for each in explain(whole, resumed).differences]

    assert causes(1.0) == ["data", "arithmetic"]
    assert causes(2.0)[0] == "learning_rate"
