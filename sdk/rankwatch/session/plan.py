"""Which kinds of work run on one step."""

from typing import NamedTuple


class Plan(NamedTuple):
    """The first five are `schema.steps.WORK`. Weights and state are read after the update before, too."""

    weights: bool
    state: bool
    gradients: bool
    replay: bool
    details: bool
    # The rank sends the step's spans.
    traced: bool = False
    # Something looked wrong a moment ago, so the budget is set aside.
    suspicious: bool = False

    def bits(self) -> int:
        return self.weights | self.state << 1 | self.gradients << 2 | self.replay << 3 | self.details << 4


EVERYTHING = Plan(True, True, True, True, True, traced=True)
NOTHING = Plan(False, False, False, False, False)
