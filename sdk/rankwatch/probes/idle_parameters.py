"""Records why a parameter with a gradient may stand still: no optimizer holds it, or its rate is zero."""

from numbers import Real

from rankwatch.schema.integrity import UNAPPLIED_GRADIENT, RestingParameters
from rankwatch.schema.steps import DETAILS
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step


class IdleParameters(Probe):
    name = "idle parameter"
    work = DETAILS

    def before_first_update(self, step: Step) -> None:
        source = self.recorder.source
        self.recorder.tables.put_listed(UNAPPLIED_GRADIENT, step.number, *source.read_unoptimized())
        # A rate that is a tensor cannot be read without waiting for its device, so it may be zero too.
        rates = {id(group): group.get("lr") for group in source.parameter_groups()}
        idle = {group for group, rate in rates.items() if not isinstance(rate, Real) or rate == 0}
        if idle and (resting := [each.info.name for each in source.optimized() if id(each.group) in idle]):
            self.recorder.emit(RestingParameters(step=step.number, names=resting))
