"""Where a run's time went, and `rankwatch status`."""

import json
import os
import pty
import select
import subprocess

import pytest

from rankwatch.schema.liveness import BriefStep, RankEnd
from rankwatch.schema.records import RankExit, RankInfo, Source, Span
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.analysis.goodput import goodput
from rankwatch_agent.store.run_folder import open_run
from rankwatch_agent.store.synthetic import write_run
from rig import Job, cli, wait_until
from rig.jobs import BIN, clean_env

S = 10**9


def attempt(number, start_s, steps, extras=None, ranks=2, host="node-a"):
    """After 10 s of start-up, steps of 1 s. `extras` is step -> (what rank 0 spends time on, how long)."""
    records = []
    for rank in range(ranks):
        source, now_s = Source("run", number, rank, "node-a"), start_s + 10
        records.append(
            (source, RankInfo(instance_id=f"{number}-{rank}", host=host, pid=1, process_start_ns=start_s * S))
        )
        for step in steps:
            name, extra_s = (extras or {}).get(step, (None, 0))
            seconds = {name: float(extra_s)} if name and rank == 0 else {}
            end_s = now_s + 1 + extra_s
            records.append(
                (source, StepRecord(step=step, start_ns=now_s * S, end_ns=end_s * S, seconds=seconds))
            )
            now_s = end_s
    return records


def test_every_second_of_a_run_that_failed_and_resumed_is_accounted_for(tmp_path):
    extras = {0: ("compile", 30), 20: ("data", 7), 40: ("save", 11), 50: ("evaluation", 13), 55: (None, 17)}
    first, second = attempt(0, 0, range(58), extras), attempt(1, 200, range(41, 100))
    unsent = [BriefStep(step, (88 + step) * S, (89 + step) * S) for step in range(56, 60)]
    killed = RankEnd(cause="signal", time_ns=153 * S, step=60, last_progress_ns=148 * S, last_steps=unsent)
    first.append((first[0][0], killed))
    for rank in range(2):
        source = Source("run", 1, rank, "node-a")
        second += [
            (source, Span(name="checkpoint.load", start_ns=202 * S, end_ns=205 * S)),
            (source, Span(name="checkpoint.save", start_ns=269 * S, end_ns=273 * S)),
            (source, RankExit(time_ns=275 * S, steps=59)),
        ]
    write_run(tmp_path, first)
    result = goodput(open_run(write_run(tmp_path, second, attempt=1)))

    assert result.seconds == {
        "productive": 100,
        "start_up": 10 + 7 + 2,
        "compilation": 30,
        "input": 7,
        "checkpoints": 11 + 3 + 4,
        "evaluation": 13,
        "stalls": 17 + 5,
        "repeated": 19,
        "down": 47,
        "unattributed": 0,
    }
    assert (result.wall_s, result.repeated_steps, result.fraction) == (275, 19, pytest.approx(100 / 275))


def test_a_count_that_starts_again_is_not_a_restart(tmp_path):
    result = goodput(open_run(write_run(tmp_path, attempt(0, 0, [*range(10), *range(5)]))))

    assert (result.seconds["productive"], result.repeated_steps) == (15, 0)


def test_a_run_without_steps_has_no_goodput_and_still_a_status(tmp_path):
    write_run(tmp_path, attempt(0, 0, []))
    shown = cli("status", tmp_path)

    assert goodput(open_run(tmp_path)) is None
    assert (shown.returncode, shown.stdout.splitlines()[0]) == (0, f"Run {tmp_path.name} (ended): 2 lost")


def test_of_many_ranks_the_one_that_failed_is_shown_and_names_stay_text(tmp_path):
    records = attempt(0, 0, range(3), ranks=200, host="[red]\x1b[2J")
    failed = RankEnd(cause="exception", detail="KeyError: 'x'", time_ns=14 * S, step=3, last_progress_ns=0)
    shown = cli("status", write_run(tmp_path, [*records, (Source("run", 0, 150, "node-a"), failed)])).stdout

    assert "\x1b" not in shown
    assert [r"150", r"[red]\x1b[2J", "failed", "2", "1.00", "s"] in [
        line.split() for line in shown.splitlines()
    ]
    assert "184 more ranks" in shown and "rank 150: KeyError: 'x'" in shown


def test_on_a_terminal_it_follows_a_live_job_to_its_end(tmp_path):
    script = """
        import os, time
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(10):
            while step == 4 and not os.path.exists("go"):
                time.sleep(0.05)
            train_step(called, optimizer, *batch(step))
    """
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text.encode() in screen

    with Job(tmp_path, script, env={"RANKWATCH_HANG_SECONDS": 1}) as job:
        wait_until(lambda: list(job.runs.glob("*/*.state")), "the agent")
        view = subprocess.Popen(
            [BIN / "rankwatch", "status", job.runs], stdout=theirs, env=clean_env(TERM="xterm")
        )
        try:
            wait_until(lambda: shows("(live): 1 paused") and shows("warning hang"), "the pause on the screen")
            (tmp_path / "go").touch()
            job.wait()
            wait_until(lambda: shows("(ended): 1 exited") and view.poll() is not None, "the end of the view")
        finally:
            view.kill()
            os.close(ours), os.close(theirs)

    status = json.loads(cli("status", job.runs, "--json").stdout)
    assert view.wait() == 1
    assert [(rank["rank"], rank["state"], rank["step"]) for rank in status["ranks"]] == [(0, "exited", 9)]
    assert [finding["kind"] for finding in status["findings"]] == ["hang"]
    assert status["goodput"]["seconds"]["stalls"] > 1
