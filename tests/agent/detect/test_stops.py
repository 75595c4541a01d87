"""Ends that somebody asked for are nobody's fault."""

import pytest

from rankwatch.probes.halt import EXIT_STATUS
from rankwatch.schema.liveness import RankEnd, RankSignal
from rankwatch.schema.records import Event, RankExit
from rig.simulated_job import SimulatedJob


def end(cause, detail="", at_s=2, **fields):
    return RankEnd(cause=cause, detail=detail, time_ns=int(at_s * 1e9), step=7, last_progress_ns=0, **fields)


TOLD, CLEANED_UP = RankSignal("SIGTERM", 10**9, 7), RankSignal("SIGTERM", 3 * 10**9, 7, True)
LEFT, HALTED = RankExit(time_ns=1, steps=7), Event("rankwatch.halted", 10**9)
LOST, KILLED = end("exception", "DistNetworkError"), end("signal", "SIGKILL", 30)
STOPPED = [("info", [])]
CASES = {
    "handlers": ([[TOLD, LEFT]] * 2, STOPPED),
    "one leaves first": ([[TOLD, LEFT], [TOLD, LOST]], STOPPED),
    "then SIGKILL": ([[TOLD, KILLED]] * 2, STOPPED),
    "handlers raise or exit": ([[TOLD, end("exception", "Preempted")], [TOLD, end("exit", "1")]], STOPPED),
    "nodes apart": ([[end("signal", "SIGHUP", 1)], [end("signal", "SIGHUP", 4)]], STOPPED),
    "the save fails": ([[TOLD, LEFT], [TOLD, end("exception", "OSError: full")]], [("critical", [1])]),
    "the save runs out of memory": (
        [[TOLD, LEFT], [TOLD, end("signal", "SIGKILL", out_of_memory=True)]],
        [("critical", [1])],
    ),
    "one alone": ([[CLEANED_UP, KILLED], [TOLD, end("signal", "SIGTERM")]], [("critical", [1])]),
    "one exits": ([[CLEANED_UP, KILLED], [LEFT]], [("warning", [1])]),
    "halt": ([[HALTED, LEFT], [LOST], [end("signal", "SIGABRT")], [KILLED]], []),
    "halt by status": ([[end("exit", str(EXIT_STATUS), 1)], [LOST]], []),
    "a crash before a halt": ([[HALTED, LEFT], [end("signal", "SIGSEGV", 0.5)]], [("critical", [1])]),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_named(case):
    ranks, expected = CASES[case]
    job = SimulatedJob(len(ranks))
    for rank, records in enumerate(ranks):
        for record in records:
            job.tell({rank: record})
        job.wait(0.3)
    job.wait(20)
    job.wait(20)

    assert [(found.severity, found.ranks) for found in job.finish()] == expected
