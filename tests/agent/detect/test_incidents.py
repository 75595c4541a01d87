"""One incident, one finding: symptoms fold into their root cause."""

from rankwatch.schema.findings import Finding
from rankwatch.schema.integrity import CanaryResult, CheckBeforeSave
from rankwatch.schema.tensors import WEIGHT_SAVED
from rankwatch_agent.detect.incidents import MAX_FINDINGS_PER_KIND, Incidents
from rankwatch_agent.detect.stamp import stamped
from rig.simulated import SimulatedJob


def found(kind, step, rank=0, severity="critical"):
    return Finding(kind=kind, severity=severity, step=step, ranks=[rank], message=f"{kind} at {step}")


def roots(*findings):
    incidents = Incidents()
    incidents.add([stamped(each, SimulatedJob().engine.job, 0, 0) for each in findings], now_s=1.0)
    return {
        (each.kind, each.step): [symptom["kind"] for symptom in each.evidence.get("symptoms", [])]
        for each in incidents.findings
    }


def test_all_that_follows_a_flip_is_its_symptom_in_whatever_order_it_comes():
    symptoms = [
        found("rank_failure", 9),
        found("spike", 7, severity="warning"),
        found("replica_divergence", 8),
        found("non_finite", 7, rank=2),
        found("recompute_mismatch", 7),
    ]

    assert roots(*symptoms, found("weight_corruption", 7)) == {
        ("weight_corruption", 7): [
            "recompute_mismatch",
            "non_finite",
            "spike",
            "replica_divergence",
            "rank_failure",
        ]
    }


def test_what_a_cause_cannot_explain_stays_a_finding_of_its_own():
    others = [
        found("non_finite", 6),
        found("spike", 400, severity="warning"),
        found("recompute_mismatch", 7, rank=1),
        found("replica_divergence", 8, rank=2),
    ]

    assert list(roots(found("weight_corruption", 7), *others).values()) == [[]] * 5


def test_a_warning_never_hides_a_critical():
    assert len(roots(found("recompute_mismatch", 7, severity="warning"), found("non_finite", 7))) == 2


def test_a_fault_on_every_step_does_not_flood():
    flood = [found("weight_corruption", step) for step in range(MAX_FINDINGS_PER_KIND + 50)]

    assert len(roots(*flood)) == MAX_FINDINGS_PER_KIND


def test_a_failed_canary_is_one_finding_and_explains_the_nan_that_follows():
    job = SimulatedJob(ranks=2)
    job.send(CanaryResult(device="cuda:0", dtype="float32"), rank=0)
    for dtype in ("bfloat16", "float32"):
        job.send(CanaryResult(device="cuda:1", dtype=dtype, wrong="element [0, 1] is 3.5"), rank=1)
    job.step(0)
    job.step(40, non_finite_local_gradient=[None, "w"])

    (finding,) = job.findings()
    assert (finding.kind, finding.ranks, finding.evidence["device"]) == ("canary", [1], "cuda:1")
    assert finding.evidence["symptoms"][0]["kind"] == "non_finite"


def test_a_rank_that_waits_to_save_gets_its_verdict_though_no_peer_reports_that_step():
    job = SimulatedJob(ranks=2)
    job.step(4)
    job.table(WEIGHT_SAVED, 5, {"w": [float("nan")]})
    job.send(CheckBeforeSave(step=5))

    assert job.engine.tick(now_s=0.1) == []
    assert [(each.kind, each.step) for each in job.engine.tick(now_s=2.0)] == [("non_finite", 5)]
