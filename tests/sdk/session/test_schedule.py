"""The automatic plan keeps each kind of work within the budget, on steps that all ranks share."""

import pytest

from rankwatch.schema.steps import DETAILS, GRADIENTS, REPLAY, STATE, WEIGHTS, WORK
from rankwatch.session.plan import EVERYTHING, NOTHING
from rankwatch.session.schedule import Schedule

# Of a check's whole cost.
SHARES = {WEIGHTS: 0.1, STATE: 0.2, GRADIENTS: 0.05, DETAILS: 0.65}


def train(schedule, steps, step_s, check_s, first=0, each_step=lambda step: None, shares=SHARES):
    """Returns each kind's steps. `step_s` and `check_s` are numbers, or functions of the step."""
    planned = {work: [] for work in WORK}
    plan = schedule.plan(first)
    for step in range(first, first + steps):
        each_step(step)
        for work in WORK:
            if getattr(plan, work):
                planned[work].append(step)
                schedule.spent_s[work] += shares.get(work, 0) * (
                    check_s(step) if callable(check_s) else check_s
                )
        following = schedule.begin_next(step_s(step) if callable(step_s) else step_s, step + 1)
        schedule.note_costs(plan)
        plan = following
    return planned


@pytest.mark.parametrize("budget", [0.2, 1, 5])
@pytest.mark.parametrize(("step_s", "check_s"), [(0.01, 0.001), (0.1, 0.02), (2.0, 0.5), (0.3, 0.0137)])
def test_checks_use_most_of_their_share_of_the_budget_and_no_more(step_s, check_s, budget):
    schedule, shares = Schedule("auto", budget), {**SHARES, REPLAY: 0.1}
    train(schedule, 8192, step_s, check_s, shares=shares)
    planned = train(schedule, 8192, step_s, check_s, first=8192, shares=shares)
    checks_s = sum(len(planned[work]) * shares[work] for work in WORK) * check_s / 8192
    # What every step costs is set aside, unless that would leave checks nothing.
    budget_s = budget / 100 * step_s
    allowed_s = max(budget_s - 0.0006 - 0.0014 * step_s, 0.21 * budget_s)
    assert 0.4 * allowed_s <= checks_s <= allowed_s
    assert all(planned.values())


def test_cheap_checks_run_on_every_step():
    planned = train(Schedule("auto", 1), 50, 1.0, 0.001)
    assert planned == {work: list(range(50)) for work in WORK}


def test_dear_details_do_not_slow_the_readings():
    schedule = Schedule("auto", 1)
    planned = train(
        schedule, 2000, 0.6, 0.1, shares={WEIGHTS: 0.01, STATE: 0.017, GRADIENTS: 0.004, DETAILS: 1}
    )
    assert planned[WEIGHTS] == planned[STATE] == planned[GRADIENTS] == list(range(2000))
    assert schedule.intervals[DETAILS] > 100


def test_weights_come_before_state_and_details_come_with_gradients():
    planned = train(Schedule("auto", 1), 3000, 0.6, 0.02)
    assert planned[WEIGHTS] == list(range(3000))
    assert len(planned[STATE]) < 1600
    assert set(planned[DETAILS]) <= set(planned[GRADIENTS])


@pytest.mark.parametrize(("check_s", "share"), [(1e-5, 0.4), (0.1, 0.1)])
def test_replay_gets_what_the_readings_leave_within_its_limits(check_s, share):
    shares = {**SHARES, REPLAY: 0.05 / check_s}
    replays = train(Schedule("auto", 1), 4000, 1.0, check_s, shares=shares)[REPLAY]
    assert len(replays) * 0.05 / 4000 == pytest.approx(share / 100, rel=0.1)


def test_a_fixed_interval_does_all_or_nothing_whatever_the_cost_the_ranks_and_the_agent():
    schedule = Schedule(3, 1, lambda: 1 << 30)
    schedule.follow_job(8)
    schedule.suspect()
    assert train(schedule, 10, 0.01, 5.0) == {work: [0, 3, 6, 9] for work in WORK}
    assert (schedule.plan(12), schedule.plan(13)) == (EVERYTHING, NOTHING)


def test_a_slower_rank_checks_only_steps_that_a_faster_one_checks_too():
    fast, slow = (train(Schedule("auto", 1), 2000, 0.1, check_s)[WEIGHTS] for check_s in (0.003, 0.05))
    assert set(slow) < set(fast)


def test_a_rank_follows_the_longest_interval_of_the_job_after_the_opening():
    schedule = Schedule("auto", 1)
    schedule.follow_job(16)
    assert train(schedule, 50, 1.0, 0.001)[WEIGHTS] == [*range(16), 16, 32, 48]
    assert schedule.wanted == 1


def test_a_dear_opening_is_short():
    assert len(train(Schedule("auto", 1), 16, 1.0, 10.0)[WEIGHTS]) <= 6


def test_waits_for_a_core_do_not_shorten_a_cheap_opening():
    planned = train(Schedule("auto", 1), 16, 0.005, lambda step: 0.1 if step % 2 else 0.002)
    assert planned[WEIGHTS] == list(range(16))


@pytest.mark.parametrize("slow_step", [0, 20])
def test_one_slow_check_hides_no_step(slow_step):
    """As when a kernel is compiled."""
    planned = train(Schedule("auto", 1), 40, 1.0, lambda step: 30.0 if step == slow_step else 0.001)
    assert len(planned[WEIGHTS]) == 40


def test_long_pauses_buy_no_more_checks():
    """A save or an evaluation is not a measure of the steps to come."""
    steady = train(Schedule("auto", 1), 1000, 0.1, 0.016)
    paused = train(Schedule("auto", 1), 1000, lambda step: 600 if step % 100 == 90 else 0.1, 0.016)
    assert paused[WEIGHTS] == steady[WEIGHTS]


def test_the_interval_shrinks_again_when_steps_grow_longer():
    schedule = Schedule("auto", 1)
    train(schedule, 2048, 0.01, 0.01)
    assert schedule.wanted == 256
    train(schedule, 512, 2.0, 0.01, first=2048)
    assert schedule.wanted == 1


def test_a_cost_near_a_power_of_two_does_not_flip_the_interval():
    schedule, intervals = Schedule("auto", 1), []
    train(
        schedule,
        4000,
        0.1,
        lambda step: 0.0128 * (1.04 if step // 200 % 2 else 0.96),
        each_step=lambda _: intervals.append(schedule.wanted),
    )
    assert set(intervals[400:]) == {32}


def test_a_host_that_runs_ahead_is_planned_by_its_devices_times():
    """The host waits once in ten steps of 200 ms. The export thread reports late, and in lumps."""
    schedule, unreported = Schedule("auto", 1), []
    schedule.await_device_times()

    def check(step):
        unreported.append(step)
        return 0.0

    def export(step):
        if step % 5 == 0:
            for _ in range(5):
                schedule.note_device_step(0.2, host_is_ahead=True)
            for checked in dict.fromkeys(unreported):
                schedule.charge(WEIGHTS, checked, 0.01)
                schedule.charge(WEIGHTS, checked, 0.01)
            unreported.clear()

    train(schedule, 1000, lambda step: 0.008 if step % 10 else 1.928, check, each_step=export)
    assert schedule.wanted == 16


def test_a_host_that_has_only_queued_its_first_steps_does_not_lengthen_the_interval():
    """The job would follow that interval for seconds after the device had told better."""
    schedule, wanted = Schedule("auto", 1), []
    schedule.await_device_times()

    train(schedule, 1000, 0.004, 0.001, each_step=lambda _: wanted.append(schedule.wanted))

    assert set(wanted[:60]) == {1}
    assert wanted[-1] > 1


def test_suspicion_raises_the_plan_for_a_few_steps_that_ranks_share():
    def raised(heard_at):
        schedule = Schedule("auto", 1)
        planned = train(
            schedule, 300, 0.1, 0.05, each_step=lambda step: step == heard_at and schedule.suspect()
        )
        return {step for step in planned[DETAILS] if 200 < step < 250}

    assert raised(200) == set(range(201, 216))
    assert raised(203) == set(range(204, 216))


def test_endless_warnings_do_not_take_the_budget():
    schedule = Schedule("auto", 1)
    planned = train(schedule, 20_000, 0.1, 0.05, each_step=lambda _: schedule.suspect())
    assert len(planned[DETAILS]) < 0.02 * 20_000


def test_a_slow_agent_slows_the_plan_until_it_has_caught_up():
    backlog = [0]
    schedule = Schedule("auto", 1, lambda: backlog[0])

    def agent(step):
        backlog[0] = 8 << 20 if 100 <= step < 200 else 0

    checked = train(schedule, 1000, 1.0, 0.001, each_step=agent)[WEIGHTS]
    assert not [step for step in checked if 100 < step <= 200]
    assert checked[-300:] == list(range(700, 1000))
