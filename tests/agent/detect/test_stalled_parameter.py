"""A parameter with gradients that never changes is reported, unless that is by design."""

import pytest

from rankwatch.schema.integrity import UNAPPLIED_GRADIENT, RestingParameters
from rankwatch.schema.tensors import GRADIENT, WEIGHT_BEFORE
from rig.simulated import SimulatedJob, summary


def train(gradient=1.0, scope=GRADIENT, rate=lambda step: 0.1, moves=False, resting=False, skipped=False):
    job = SimulatedJob(ranks=2)
    for step in range(40):
        for rank in range(2):
            job.table(WEIGHT_BEFORE, step, {"moving": [step], "still": [step if moves else 1]}, rank)
            job.table(GRADIENT, step, {"moving": [1.0]}, rank)
            job.table(scope, step, {"still": [gradient]}, rank)
            if resting:
                job.send(RestingParameters(step=step, names=["still"]), rank)
        job.step(step, learning_rate=rate(step), skipped=skipped)
    return [finding for finding in job.findings() if finding.kind == "stalled_parameter"]


def test_unchanged_bits_are_reported_once_for_all_replicas():
    (finding,) = train()

    assert summary(finding) == ("stalled_parameter", "warning", 20, [0], "still")
    assert finding.evidence["cause"] == "unchanged"


def test_a_parameter_in_no_optimizer_is_reported_sooner():
    (finding,) = train(scope=UNAPPLIED_GRADIENT)

    assert (finding.step, finding.evidence["cause"]) == (3, "no_optimizer")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"gradient": 0.0}, id="zero gradient"),
        pytest.param({"gradient": 1e-9}, id="gradient that is rounding noise"),
        pytest.param({"resting": True}, id="its group's rate is zero"),
        pytest.param({"rate": lambda step: 0.0}, id="all rates are zero"),
        pytest.param({"rate": lambda step: 1e-9 * step}, id="warm-up"),
        pytest.param({"rate": lambda step: 0.1 * 0.5**step}, id="end of a decay"),
        pytest.param({"skipped": True}, id="skipped updates"),
        pytest.param({"scope": UNAPPLIED_GRADIENT, "moves": True}, id="updated by hand"),
        pytest.param({"scope": UNAPPLIED_GRADIENT, "gradient": 0.0}, id="left out, with a zero gradient"),
    ],
)
def test_look_alikes_are_quiet(options):
    assert train(**options) == []
