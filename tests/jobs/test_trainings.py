"""A new model with a new optimizer is a new training; one more optimizer of a training under way is not."""

import textwrap

import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorNames
from rig import run_job

HEAD = """
from rig.training import *

def new():
    model = nn.Linear(4, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)

def train(called, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        called(torch.randn(2, 4)).square().mean().backward()
        optimizer.step()
"""


def counted(*runs):
    return [(training, step) for training, steps in runs for step in steps]


CASES = {
    "a sweep": ("for _ in range(3): train(*new(), 3)", counted(*((each, range(3)) for each in range(3)))),
    "a sweep that is made up front": (
        "for each in [new(), new(), new()]: train(*each, 3)",
        counted(*((each, range(3)) for each in range(3))),
    ),
    "a second optimizer for the same model": (
        "model, first = new(); train(model, first, 3); train(model, torch.optim.Adam(model.parameters()), 3)",
        counted((0, range(6))),
    ),
    "a probe trained in between": (
        "main = new(); train(*main, 3); train(*new(), 4); train(*main, 2)",
        counted((0, range(3)), (1, range(4)), (0, (3, 4))),
    ),
    "a generator that waits for its critic": (
        """
        (critic, critics), (generator, generators) = new(), new()
        for _ in range(2):
            train(critic, critics, 3)
            train(lambda x: critic(generator(x)), generators, 1)
        """,
        None,
    ),
    "an optimizer for each batch's perturbation": (
        """
        model, optimizer = new()
        for _ in range(3):
            train(model, optimizer, 2)
            nudge = torch.zeros(4, requires_grad=True)
            train(lambda x: x + nudge, torch.optim.SGD([nudge], lr=0.1), 2)
        """,
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_are_counted_for_each_training(tmp_path, case):
    script, expected = CASES[case]
    job = run_job(tmp_path, HEAD + textwrap.dedent(script))

    steps = [(source.training, record.step) for source, record in job.run.records(StepRecord)]
    assert steps == (expected or counted((0, range(max(len(steps), 6)))))
    if "sweep" in case:
        names = {info.name for record in job.records(TensorNames) for info in record.tensors}
        assert {"weight", "bias"} <= names
        assert job.alarms() == []
