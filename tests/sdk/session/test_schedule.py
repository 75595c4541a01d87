"""The automatic interval keeps checks within the budget, on steps that all ranks share."""

import pytest

from rankwatch.session.schedule import Schedule


def train(schedule, steps, step_s, check_s, first=0, each_step=lambda step: None):
    """Returns the checked steps. `step_s` and `check_s` are numbers, or functions of the step."""
    checked = []
    for step in range(first, first + steps):
        each_step(step)
        schedule.note_step(step_s(step) if callable(step_s) else step_s)
        if schedule.is_checked(step):
            checked.append(step)
            schedule.note_check(check_s(step) if callable(check_s) else check_s)
    return checked


@pytest.mark.parametrize("budget", [0.2, 1, 5])
@pytest.mark.parametrize(("step_s", "check_s"), [(0.01, 0.001), (0.1, 0.02), (2.0, 0.5), (0.3, 0.0137)])
def test_checks_use_most_of_their_share_of_the_budget_and_no_more(step_s, check_s, budget):
    schedule = Schedule("auto", budget)
    train(schedule, 8192, step_s, check_s)
    checked = train(schedule, 8192, step_s, check_s, first=8192)
    checks_s, budget_s = len(checked) * check_s / 8192, budget / 100 * step_s
    # 0.8 ms is set aside for what every step costs, unless that would leave checks nothing.
    allowed_s = max(0.7 * budget_s - 0.0008, 0.1 * budget_s)
    assert 0.4 * allowed_s <= checks_s <= allowed_s


def test_cheap_checks_run_on_every_step():
    assert train(Schedule("auto", 1), 50, 1.0, 0.001) == list(range(50))


def test_a_fixed_interval_ignores_cost_and_other_ranks():
    schedule = Schedule(3, 1)
    schedule.job_interval = 8
    assert train(schedule, 10, 0.01, 5.0) == [0, 3, 6, 9]


def test_a_slower_rank_checks_only_steps_that_a_faster_one_checks_too():
    fast, slow = (train(Schedule("auto", 1), 2000, 0.1, check_s) for check_s in (0.003, 0.05))
    assert set(slow) < set(fast)


def test_a_rank_follows_the_longest_interval_of_the_job():
    schedule = Schedule("auto", 1)
    schedule.job_interval = 16
    assert train(schedule, 50, 1.0, 0.001) == [0, 16, 32, 48]
    assert schedule.wanted == 1


@pytest.mark.parametrize("slow_step", [0, 20])
def test_one_slow_check_hides_at_most_one_step(slow_step):
    """As when a kernel is compiled."""
    checked = train(Schedule("auto", 1), 40, 1.0, lambda step: 30.0 if step == slow_step else 0.001)
    assert len(checked) >= 39


def test_long_pauses_buy_no_more_checks():
    """A save or an evaluation is not a measure of the steps to come."""
    steady = train(Schedule("auto", 1), 1000, 0.1, 0.016)
    assert train(Schedule("auto", 1), 1000, lambda step: 600 if step % 100 == 90 else 0.1, 0.016) == steady


def test_the_interval_shrinks_again_when_steps_grow_longer():
    schedule = Schedule("auto", 1)
    train(schedule, 512, 0.01, 0.002)
    assert schedule.wanted == 256
    train(schedule, 512, 2.0, 0.002, first=512)
    assert schedule.wanted == 1


def test_a_cost_near_a_power_of_two_does_not_flip_the_interval():
    schedule, intervals = Schedule("auto", 1), []
    train(
        schedule,
        4000,
        0.1,
        lambda step: 0.0016 * (1.1 if step // 200 % 2 else 0.9),
        each_step=lambda _: intervals.append(schedule.wanted),
    )
    assert set(intervals[400:]) == {32}


def test_device_time_that_is_charged_late_and_in_lumps_counts_in_full():
    """The training thread pays next to nothing, and the export thread reports once in a hundred steps."""
    schedule, unreported, intervals = Schedule("auto", 1), [], []

    def check(step):
        unreported.append(0.00028)
        return 1e-6

    def export(step):
        intervals.append(schedule.wanted)
        while step % 100 == 0 and unreported:
            schedule.charge(unreported.pop())

    train(schedule, 5000, 0.01, check, each_step=export)
    assert set(intervals[3000:]) == {32}
