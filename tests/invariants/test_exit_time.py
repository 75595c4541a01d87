"""Exit takes at most 2 s longer. A loaded machine stretches any clock, so the waits asked for are summed."""

from rig import run_job
from rig.mock_agent import MockAgent

EVERYTHING_STALLS = """
    import atexit, json, math, socket, sys, threading, time
    from rankwatch import startup
    from rankwatch.environment import launch
    from rankwatch.export.queue import Deferred
    from rig import wait_until
    from rig.training import *

    waits, never, stuck = [], threading.Event(), threading.Event()
    # Registered before ours, so it runs after it.
    atexit.register(lambda: print(json.dumps(waits), flush=True))

    def note(owner, name, seconds):
        original = getattr(owner, name)

        def noted(*args, **kwargs):
            if threading.current_thread() is threading.main_thread():
                asked = seconds(*args, **kwargs)
                waits.append([name, math.inf if asked is None else asked])
            return original(*args, **kwargs)

        setattr(owner, name, noted)

    launch.machine_sections = never.wait
    model, _, optimizer = set_up()
    train_step(model, optimizer, *batch(0))
    session = startup.session()
    # Unlike a lock, it waits through a Condition, where the wait can be seen.
    session.exporter._encoding = threading.Semaphore()
    wait_until(lambda: session.identity)

    def device_is_ready():
        if sys.argv[1] == "device call" and threading.current_thread() is not threading.main_thread():
            stuck.set()
            never.wait()
        return False

    session.queue.put(Deferred(device_is_ready, list))
    if sys.argv[1] == "device call":
        stuck.wait()
    note(threading.Thread, "join", lambda _, timeout=None: timeout)
    note(threading.Condition, "wait", lambda _, timeout=None: timeout)
    note(time, "sleep", lambda seconds: seconds)
    for name in ("connect", "sendall", "recv", "recv_into"):
        note(socket.socket, name, lambda self, *_: self.gettimeout())
"""


def waits_at_exit(folder, stall, behaviour):
    with MockAgent(behaviour) as agent:
        return run_job(folder, EVERYTHING_STALLS, stall, env={"RANKWATCH_AGENT": agent.address}).result()


def test_a_stalled_agent_a_result_that_never_comes_and_a_slow_environment(tmp_path):
    waits = waits_at_exit(tmp_path, "device result", "silent")

    assert [name for name, _ in waits[:2]] == ["join", "join"]
    assert sum(seconds for _, seconds in waits) <= 2


def test_an_export_thread_that_is_stuck_in_a_call_to_the_device(tmp_path):
    waits = waits_at_exit(tmp_path, "device call", 200)

    assert [name for name, _ in waits[:3]] == ["join", "join", "wait"]
    assert sum(seconds for _, seconds in waits) <= 2
