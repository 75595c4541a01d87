"""The probes leave a job's signals to the job."""

from rankwatch.schema.liveness import RankPause
from rankwatch_agent.store.run_folder import open_run
from rig import Job, run_job, wait_until


def test_a_signal_that_arrives_during_a_collection_still_raises_in_the_users_code(tmp_path):
    """A callback in Python would be where the handler runs, and `gc` would swallow its exception."""
    script = """
        import ctypes, functools, gc, os, signal, weakref
        from rig.training import *

        model, called, optimizer = set_up()
        train_step(called, optimizer, *batch(0))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.collect()
        cycle = type("Cycle", (), {})()
        cycle.itself = cycle
        watch = weakref.ref(cycle, functools.partial(next, map(ctypes.CDLL(None).kill, [os.getpid()], [2])))
        try:
            del cycle
            gc.collect()
            train_step(called, optimizer, *batch(1))
        except KeyboardInterrupt:
            finish(interrupted=True)
    """
    assert run_job(tmp_path, script).result() == {"interrupted": True}


def test_a_rank_with_its_own_sigurg_handler_is_never_signalled(tmp_path):
    """Some schedulers announce a preemption with it."""
    script = """
        import ctypes, signal
        import rankwatch
        from rig.training import *

        model, called, optimizer = set_up()
        train_step(called, optimizer, *batch(0))
        rankwatch.findings()
        signal.signal(signal.SIGURG, lambda *_: print("signalled", flush=True))
        rankwatch.findings()
        rankwatch.findings()
        ctypes.PyDLL(None).pause()
    """
    with Job(tmp_path, script, env={"RANKWATCH_HANG_SECONDS": 1}) as job:
        wait_until(lambda: list(job.runs.glob("*/*.state")), "the agent")
        run = open_run(job.runs, wait=False)

        def silent_pauses():
            return sum(pause.state == "silent" for _, pause in run.records(RankPause))

        wait_until(lambda: silent_pauses() >= 2 or job.stdout(), "the agent to give up on an answer")
        assert (job.exit_codes, job.stdout()) == ([None], "")
