"""Under RANKWATCH_HALT a corrupt run stops on every rank, and leaves the good checkpoint alone."""

import hashlib

import pytest

from rankwatch.probes.halt import EXIT_STATUS
from rankwatch.schema.agent import HALTED
from rankwatch.schema.records import Event
from rankwatch.settings.halt import HALT as SETTING
from rankwatch.settings.load import load_settings
from rig import run_job

HALT = {"RANKWATCH_HALT": "critical"}

SAVING = """
    import sys
    from rig.training import *

    savers, faulty = map(json.loads, sys.argv[1:])
    model, called, optimizer = set_up()
    try:
        for step in range(7):
            train_step(called, optimizer, *batch(step))
            if (step, RANK) == (6, faulty):
                flip_bit(model.head.weight, 3, 4)
            if step in (2, 6) and RANK in savers:
                torch.save(model.state_dict(), f"{RANK}.pt")
                print(json.dumps(hashlib.sha256(open(f"{RANK}.pt", "rb").read()).hexdigest()), flush=True)
        if WORLD_SIZE > 1:
            train_step(called, optimizer, *batch(7))
    finally:
        if RANK in savers:
            torch.save(model.state_dict(), f"{RANK}.pt")
"""


def assert_stopped_and_kept_the_first_save(job, savers):
    assert job.exit_codes == [EXIT_STATUS] * len(job.exit_codes), job.stderr
    assert "Traceback" not in job.stderr
    for rank in range(len(job.exit_codes)):
        assert job.stderr.count(f"rankwatch: halting rank {rank} at step 7 after the critical") == 1
    for rank in savers:
        (first_save,) = job.stdout(rank).splitlines()
        assert hashlib.sha256((job.folder / f"{rank}.pt").read_bytes()).hexdigest() in first_save


def test_the_check_before_a_save_stops_it_and_the_peer_that_waits_in_a_collective(tmp_path):
    job = run_job(tmp_path, SAVING, [0], 0, ranks=2, env={**HALT, "RANKWATCH_INTERVAL": 1}, check=False)

    assert_stopped_and_kept_the_first_save(job, [0])
    assert "(RANKWATCH_HALT); the save was not made" in job.stderr
    assert [finding.kind for finding in job.alarms()] == ["weight_corruption"]


def test_between_checks_the_ranks_that_save_are_put_to_a_vote_across_nodes(tmp_path):
    env = {**HALT, "RANKWATCH_INTERVAL": 100}
    job = run_job(tmp_path, SAVING, [0, 1, 2], 2, ranks=3, nodes=2, env=env, check=False)

    assert_stopped_and_kept_the_first_save(job, [0, 1, 2])
    assert [(finding.kind, finding.ranks) for finding in job.alarms()] == [("replica_divergence", [2])]


def test_the_check_before_a_save_waits_for_a_device_that_is_behind(tmp_path):
    script = """
        import itertools
        import rankwatch
        from rankwatch.tensors import Measurement
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
        rankwatch.findings()
        # Stands in for a GPU, whose results are not there when they are first asked for.
        asked = itertools.count()
        Measurement.ready = lambda _: next(asked) > 10
        flip_bit(model.head.weight, 3, 4)
        torch.save(model.state_dict(), "0.pt")
    """
    job = run_job(tmp_path, script, env={**HALT, "RANKWATCH_INTERVAL": 1}, check=False)

    assert job.exit_codes == [EXIT_STATUS], job.stderr
    assert not (tmp_path / "0.pt").exists()


def test_a_healthy_job_saves_and_ends_as_usual(tmp_path):
    job = run_job(tmp_path, SAVING, [0], -1, env=HALT)

    assert len(job.stdout().splitlines()) == 2
    assert (job.alarms(), job.run.gaps(), job.stderr) == ([], [], "")


def test_averaged_weights_that_one_rank_swaps_in_for_a_save_do_not_halt(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
        for parameter in model.parameters() if RANK == 0 else ():
            parameter.data.mul_(0.5)
        dist.barrier()
        torch.save(model.state_dict(), f"{RANK}.pt")
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, env=HALT)

    assert (tmp_path / "0.pt").exists()
    assert {finding.severity for finding in job.alarms()} == {"warning"}


def test_a_job_that_never_saves_stops_at_a_step_and_a_stuck_rank_is_ended_too(tmp_path):
    script = """
        import itertools, threading
        from rankwatch.probes import halt
        from rig.training import *

        halt._LEAST_PATIENCE_S = 3 if RANK else 600
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for step in itertools.count():
            if (step, RANK) == (3, 0):
                flip_bit(model.head.weight, 3, 4)
            train_step(model, optimizer, *batch(step))
            threading.Event().wait(None if (step, RANK) == (3, 1) else 0.01)
    """
    env = {**HALT, "RANKWATCH_INTERVAL": 1, "RANKWATCH_RUN_ID": "halting"}
    job = run_job(tmp_path, script, ranks=2, env=env, check=False)

    assert job.exit_codes == [EXIT_STATUS] * 2
    assert "after the critical weight_corruption of step 3 (RANKWATCH_HALT)\n" in job.stderr
    assert (
        "rank 1 at step 4 after the critical weight_corruption of step 3 (RANKWATCH_HALT); it did"
        in job.stderr
    )


@pytest.mark.parametrize("fault", ["full", "deleted"])
def test_a_flip_stops_the_save_though_the_run_folder_fails(tmp_path, fault):
    script = """
        import glob, resource, shutil, sys
        import rankwatch
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(6):
            train_step(called, optimizer, *batch(step))
            if step == 2:
                while not glob.glob("**/*.sqlite", recursive=True):
                    rankwatch.findings()
                rankwatch.findings()
                (state,) = glob.glob("**/*.state", recursive=True)
                if sys.argv[1] == "full":
                    # No file of the agent can grow, also outside the run folder.
                    resource.prlimit(json.load(open(state))["pid"], resource.RLIMIT_FSIZE, (8192, 8192))
                else:
                    shutil.rmtree(os.path.dirname(state))
        flip_bit(model.head.weight, 3, 4)
        torch.save(model.state_dict(), "0.pt")
    """
    job = run_job(tmp_path, script, fault, env={**HALT, "RANKWATCH_INTERVAL": 1}, check=False)

    assert job.exit_codes == [EXIT_STATUS], job.stderr
    assert not (tmp_path / "0.pt").exists()
    assert "rankwatch: critical weight_corruption" in job.stderr
    assert job.stderr.count("kept in the agent's memory" if fault == "full" else "was deleted") == 1
    assert job.run.gaps()
    if fault == "deleted":
        assert [finding.kind for finding in job.alarms()] == ["weight_corruption"]
        assert HALTED in [event.name for _, event in job.run.records(Event)]


PAUSING = """
    import sys, time
    import rankwatch
    from rankwatch.probes import halt
    from rig.training import *

    halt._LEAST_PATIENCE_S = 2
    model, called, optimizer = set_up()
    pauses = iter(map(float, sys.argv[1:]))

    def pause(*_):
        if RANK == 1 and step in (3, 6):
            while len([found for found in rankwatch.findings() if found["kind"] == "hang"]) < step // 3:
                time.sleep(0.1)
            time.sleep(next(pauses))

    model.head.register_forward_hook(pause)
    for step in range(int(len(sys.argv) * 3)):
        train_step(called, optimizer, *batch(step))
    finish()
"""


def test_a_critical_hang_does_not_halt_unless_asked_to(tmp_path):
    job = run_job(tmp_path, PAUSING, 5, ranks=2, env={**HALT, "RANKWATCH_HANG_SECONDS": 1})

    assert [(finding.kind, finding.severity) for finding in job.alarms()] == [("hang", "critical")]


def test_a_hung_job_is_ended_when_asked_but_not_for_a_pause_that_passes(tmp_path):
    env = {"RANKWATCH_HALT": "Hang, critical", "RANKWATCH_HANG_SECONDS": 2}
    job = run_job(tmp_path, PAUSING, 0, 600, ranks=2, env=env, check=False)

    assert job.exit_codes == [EXIT_STATUS] * 2, job.stderr
    assert "at step 6 after the critical hang of step 6 (RANKWATCH_HALT); it has stood still" in job.stderr


HANGING = """
    import sys, threading, time
    from rankwatch.export.exporter import Exporter
    from rankwatch.probes import halt
    from rig.training import *

    halt._LEAST_PATIENCE_S = 2
    model, called, optimizer = set_up()

    def hang(*_):
        if (RANK, step) == (1, 3):
            threading.Event().wait()

    model.head.register_forward_hook(hang)
    {out_of_step}
    for step in range(6):
        train_step(called, optimizer, *batch(step))
"""
OUT_OF_STEP = {
    # As when a step is long, and the peer hangs at its start.
    "stopped a minute after its peer": """
    if RANK == 1:
        hear = halt.Halt.new_findings

        def hear_a_minute_after_stopping(self, findings):
            self._moved_s -= 60
            hear(self, findings)

        halt.Halt.new_findings = hear_a_minute_after_stopping
    """,
    "is closing when its peer leaves": """
    if RANK == 0:
        halt._PEER_WAIT_S, close = 0, Exporter.close

        def close_after_the_error(self):
            while not hasattr(sys, "last_value"):
                time.sleep(0.1)
            time.sleep(3)
            close(self)

        Exporter.close = close_after_the_error
    """,
    "has not yet seen that the time is up": """
    def only_listen(self):
        while True:
            self.recorder.await_findings(-1)
            time.sleep(0.4)

    if RANK == 0:
        halt.Halt._listen = only_listen
    """,
}


@pytest.mark.parametrize("case", OUT_OF_STEP)
def test_a_hung_job_ends_with_the_halts_status_also_on_a_rank_that(tmp_path, case):
    env = {"RANKWATCH_HALT": "critical,hang", "RANKWATCH_HANG_SECONDS": 3}
    job = run_job(tmp_path, HANGING.format(out_of_step=OUT_OF_STEP[case]), ranks=2, env=env, check=False)

    assert job.exit_codes == [EXIT_STATUS] * 2, job.stderr
    assert [(finding.kind, finding.ranks) for finding in job.alarms()] == [("hang", [1])]


def test_a_rank_whose_own_collective_is_broken_by_a_halted_peer_is_not_blamed(tmp_path):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
        if RANK == 0:
            flip_bit(model.head.weight, 3, 4)
            torch.save(model.state_dict(), "0.pt")
        dist.barrier()
    """
    job = run_job(tmp_path, script, ranks=2, env={**HALT, "RANKWATCH_INTERVAL": 1}, check=False)

    assert job.exit_codes[0] == EXIT_STATUS and job.exit_codes[1], job.stderr
    assert [(finding.kind, finding.ranks) for finding in job.alarms()] == [("weight_corruption", [0])]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((typed, ("critical",)) for typed in (" Critical", "1", "on", "critical,")),
        *((typed, ("critical", "hang")) for typed in ("critical,hang", " HANG , critical", "hang critical")),
        *((typed, False) for typed in ("off", "0")),
    ],
)
def test_the_setting_is_read_as_people_type_it(typed, meant):
    settings = load_settings({"RANKWATCH_HALT": typed})

    assert (settings[SETTING], settings.problems) == (meant, [])
