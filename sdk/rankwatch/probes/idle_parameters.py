"""Records why a parameter with a gradient may stand still: no optimizer holds it, or its rate is zero."""

from numbers import Real

from rankwatch.schema.integrity import UNAPPLIED_GRADIENT, RestingParameters
from rankwatch.session.probe import Probe
from rankwatch.session.step import Step


class IdleParameters(Probe):
    name = "idle parameter"
    only_checked_steps = True

    def before_first_update(self, step: Step) -> None:
        if not step.checked:
            return
        source = self.recorder.source
        self.recorder.tables.record(UNAPPLIED_GRADIENT, step.number, source.unoptimized())
        # A rate that is a tensor cannot be read without waiting for its device, so it may be zero too.
        optimized = source.optimized()
        rates = {id(each.group): each.group.get("lr") for each in optimized}
        idle = {group for group, rate in rates.items() if not isinstance(rate, Real) or rate == 0}
        resting = [each.info.name for each in optimized if id(each.group) in idle]
        if resting:
            self.recorder.emit(RestingParameters(step=step.number, names=resting))
