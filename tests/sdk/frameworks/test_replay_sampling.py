"""Replay's choice of calls, and its look at the job's other threads."""

import queue
import threading
from collections import Counter

import pytest

from rankwatch.frameworks.torch.idle_threads import _waits, call_if_others_wait
from rankwatch.frameworks.torch.probes.repeats.sampling import Sampler

COSTS_S = {"cheap": 0.001, "dear": 0.05}


def run_steps(plan, steps, calls=12):
    sampler, taken = Sampler(), Counter()
    for _ in range(steps):
        plan(sampler, sum(COSTS_S[name] * count for (name, _), count in taken.items()))
        for call in range(calls):
            for name, cost_s in COSTS_S.items():
                kind = sampler.kind(name, cost_s, has_blocks=False)
                kind.calls += 1
                taken[name, call] += kind.whole.takes_call()
    return taken


def test_each_kind_gets_the_same_time_and_every_call_its_turn():
    steps = iter(range(1000))
    taken = run_steps(lambda sampler, spent_s: sampler.take_time(0.004 * next(steps) - spent_s), 1000)

    assert all(taken.values())
    for name, cost_s in COSTS_S.items():
        assert sum(taken[name, call] for call in range(12)) * cost_s == pytest.approx(2, rel=0.05)


def test_a_share_passes_over_no_call_whatever_its_period():
    taken = run_steps(lambda sampler, _: sampler.take_share(0.25), 200)

    assert all(45 <= count <= 55 for count in taken.values())


@pytest.mark.parametrize(
    ("line", "waits"),
    [
        ("time.sleep(self.period)", True),
        ("item = items.get(block=True)", True),
        ("torch.mm(a, b)", False),
        ("layer(items.get())", False),
        ("items.get() @ weight", False),
    ],
)
def test_only_a_line_that_does_nothing_but_wait_counts_as_waiting(line, waits):
    code = compile(line, "job.py", "exec")

    assert _waits(code, len(code.co_code) - 2) is waits


def test_nothing_is_called_while_another_thread_works():
    calls, stop, started = [], [], queue.SimpleQueue()

    def work():
        started.put(None)
        while not stop:
            pass

    worker = threading.Thread(target=work)
    worker.start()
    started.get()
    calls.append("kept")
    try:
        assert not call_if_others_wait(calls.clear)
    finally:
        stop.append(True)
        worker.join()
    assert calls == ["kept"]
