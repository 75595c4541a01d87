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


def train_by_plan(read_every, details_every, rests=lambda step: False):
    job = SimulatedJob()
    for step in range(200):
        has_details = step < 3 or step % details_every == 0
        is_read = has_details or step % read_every == 0
        if is_read:
            job.table(WEIGHT_BEFORE, step, {"still": [step if step < 5 else 5]})
            job.table(GRADIENT, step, {"still": [1.0]})
        if has_details and rests(step):
            job.send(RestingParameters(step=step, names=["still"]))
        job.step(step, learning_rate=0.1, automatic=True, work=0b10111 if has_details else 0b111 * is_read)
    return [finding.step for finding in job.alarms()]


def test_updates_between_two_readings_count():
    assert train_by_plan(read_every=8, details_every=8) == [32]


def test_steps_without_details_do_not_say_that_a_parameter_has_stopped_resting():
    assert train_by_plan(read_every=1, details_every=64, rests=lambda step: step >= 5) == []
    assert train_by_plan(read_every=1, details_every=64) == [128]
