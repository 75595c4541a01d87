"""Each training is judged apart, and every finding is completed in the same way."""

import math
import random

import pytest

from rankwatch.schema.findings import Finding
from rankwatch.schema.hardware import RankGpu
from rankwatch.schema.integrity import CheckBeforeSave, Limits
from rankwatch.schema.records import FrameworkInfo
from rankwatch.schema.steps import StepRecord
from rankwatch.settings.ignore import IGNORE
from rankwatch_agent.detect.engine import MAX_TRAININGS
from rankwatch_agent.detect.incidents import Incidents
from rankwatch_agent.detect.stamp import stamped
from rig.simulated import SimulatedJob, flipped


def test_of_four_trials_only_the_one_with_a_huge_rate_gets_a_verdict_and_at_its_own_step():
    job, noise = SimulatedJob(ranks=2), random.Random(0)
    job.send(FrameworkInfo(name="transformers", version="5"))
    job.send(RankGpu(uuid="GPU-b"), rank=1)
    for trial in range(4):
        job.switch(trial)
        for step in range(200):
            loss = 0.1 + 5 * 0.95**step + noise.gauss(0, 0.002)
            job.step(step, loss=[loss, math.nan if trial == 2 and step >= 6 else loss], gradient_norm=loss)

    (finding,) = job.findings()
    assert (finding.kind, finding.training, finding.step, finding.ranks) == ("non_finite", 2, 6, [1])
    assert (finding.hosts, finding.devices) == (["node-a"], ["GPU-b"])
    assert finding.message.startswith("rank 1 (node-a), step 6 of training 2 (the Trainer's step 7), ")


def test_a_rank_that_switches_first_neither_settles_the_old_training_nor_inherits_its_verdicts():
    job = SimulatedJob(ranks=2)
    job.step(98)
    job.send(StepRecord(step=99, start_ns=0, end_ns=0, loss=math.nan))
    job.switch(1, rank=0)
    job.send(StepRecord(step=0, start_ns=0, end_ns=0))
    assert (job.engine.tick(0), job.engine.settled_step) == ([], -1)

    job.send(StepRecord(step=99, start_ns=0, end_ns=0, loss=math.nan), rank=1)
    job.switch(1, rank=1)
    job.send(CheckBeforeSave(step=1))
    assert [(one.training, one.step, one.ranks) for one in job.engine.tick(1)] == [(0, 99, [0, 1])]
    assert job.engine.settled_step == 1


def test_a_long_sweep_keeps_few_trainings_and_every_verdict_and_the_user_s_limits():
    job, trials = SimulatedJob(), 3 * MAX_TRAININGS
    job.send(Limits(gradient_norm=1.0))
    for trial in range(trials):
        job.switch(trial)
        job.send(StepRecord(step=0, start_ns=0, end_ns=0, gradient_norm=2.0))

    assert [one.training for one in job.findings()] == list(range(trials))
    assert len(job.engine._trainings) == MAX_TRAININGS


def test_an_ignored_kind_is_info_and_hides_no_other():
    job = SimulatedJob(env={"RANKWATCH_IGNORE": "Hang,  WEIGHT_CORRUPTION optimizer_state.adam_bound"})
    job.table("weight_after", 0, {"w": [1, 2]})
    job.step(0)
    job.table("weight_before", 1, {"w": flipped([1, 2], 0, 3)})
    job.table("state_before", 1, {"w:exp_avg_sq": [-1, 1]})
    job.step(1)

    assert [(one.kind, one.severity) for one in job.findings()] == [
        ("weight_corruption", "info"),
        ("optimizer_state", "critical"),
    ]


def test_one_rule_can_be_ignored_and_an_unknown_kind_is_named():
    job = SimulatedJob(env={"RANKWATCH_IGNORE": "optimizer_state.negative_second_moment"})
    job.table("state_before", 0, {"w:exp_avg_sq": [-1, 1]})

    assert [one.severity for one in job.findings()] == ["info"]
    with pytest.raises(ValueError, match=r"not 'spikes'; the kinds are .*spike"):
        IGNORE.parse(["hang", "spikes"])


def test_a_finding_with_a_key_is_replaced_and_keeps_its_time_and_symptoms():
    job, incidents = SimulatedJob().engine.job, Incidents()

    def issue(now_s, kind, severity, key="", **evidence):
        finding = Finding(kind=kind, severity=severity, message="", step=1, evidence=evidence, id=key)
        return incidents.add([stamped(finding, job, 0, 0)], now_s)

    issue(1, "recompute_mismatch", "warning", "device", count=1)
    (first,) = issue(2, "spike", "warning")
    (grown,) = issue(3, "recompute_mismatch", "warning", "device", count=2)
    assert issue(4, "recompute_mismatch", "warning", "device", count=2) == []
    (risen,) = issue(5, "recompute_mismatch", "critical", "device", count=3)
    assert issue(6, "recompute_mismatch", "warning", "device", count=1) == []

    assert incidents.findings == [risen]
    assert (risen.time_ns, risen.evidence) == (10**9, {"count": 3, "symptoms": first.evidence["symptoms"]})
    assert grown.supersedes(first) and risen.supersedes(grown) and not first.supersedes(grown)
    assert risen.is_news(grown) and not grown.is_news(first)
