"""Two results of one computation must agree, once that computation has shown that it is repeatable."""

import numpy as np
import pytest

from rankwatch.schema.integrity import Comparison, Outcome, Repeats
from rankwatch.tensors import measure
from rig.simulated import SimulatedJob, flipped, summary

VALUES = np.linspace(1, 2, 500, dtype=np.float32)
NOISY = VALUES * np.float32(1.000001)
MODULES = ("norm", "fc", "act")


def check(job, step, differing=None, kind="recomputation"):
    """`differing` maps modules to their first result; the second is always VALUES."""
    comparisons = [Comparison(name, "output0", "float32", name) for name in MODULES]
    for comparison in comparisons:
        if comparison.module in (differing or {}):
            comparison.differing = tuple(
                map(Outcome.of, measure([differing[comparison.module], VALUES]).stats())
            )
    job.send(Repeats(step=step, check=kind, comparisons=comparisons))
    job.step(step)


def calibrated():
    job = SimulatedJob()
    for step in range(3):
        check(job, step)
    return job


def test_a_flip_is_critical_and_names_the_first_module_not_those_after_it():
    job = calibrated()
    check(job, 3, {"fc": flipped(VALUES, 9, 20), "act": NOISY})

    (finding,) = job.findings()
    assert summary(finding) == ("recompute_mismatch", "critical", 3, [0], "fc")
    assert (finding.evidence["element"], finding.evidence["bit"]) == (9, 20)


@pytest.mark.parametrize(
    "first", [NOISY, flipped(VALUES, 9, 0), VALUES[:-1]], ids=["noise", "last place", "size"]
)
def test_what_nondeterminism_could_explain_is_only_a_warning(first):
    job = calibrated()
    check(job, 3, {"fc": first})

    assert [each.severity for each in job.findings()] == ["warning"]


def test_one_bit_of_a_scalar_is_only_a_warning():
    job = calibrated()
    outcomes = tuple(map(Outcome.of, measure([VALUES[:1], flipped(VALUES[:1], 0, 3)]).stats()))
    job.send(
        Repeats(
            step=3,
            check="recomputation",
            comparisons=[Comparison("fc", "output0", "float32", "fc", outcomes)],
        )
    )

    assert [each.severity for each in job.findings()] == ["warning"]


def test_a_nan_in_one_result_only_is_critical():
    job = calibrated()
    check(job, 3, {"fc": np.full_like(VALUES, np.nan)})

    assert [each.severity for each in job.findings()] == ["critical"]


def test_a_module_that_differs_from_the_start_never_alarms_and_hides_no_other():
    job = SimulatedJob()
    for step in range(50):
        check(job, step, {"norm": NOISY} if step % 4 == 0 else {})
    assert job.engine.findings == []

    check(job, 50, {"norm": NOISY, "act": flipped(VALUES, 0, 9)})
    assert [each.tensor for each in job.findings()] == ["act"]


def test_a_difference_that_follows_an_unrepeatable_module_is_its_consequence():
    job = SimulatedJob()
    for step in range(5):
        check(job, step, {"norm": NOISY})
    check(job, 5, {"norm": NOISY, "fc": NOISY})

    assert job.findings() == []


def test_a_kernel_that_is_nondeterministic_now_and_then_warns_once():
    job = SimulatedJob()
    for step in range(2000):
        check(job, step, {"fc": NOISY} if step % 20 == 19 else {})

    (finding,) = job.findings()
    assert [each["step"] for each in finding.evidence["differences"]] == [19, 39]


def test_one_fault_that_both_checks_see_is_one_finding():
    job = SimulatedJob()
    for step in range(4):
        for kind in ("recomputation", "replay"):
            check(job, step, {"fc": flipped(VALUES, 1, 9)} if step == 3 else {}, kind)

    assert len(job.findings()) == 1
