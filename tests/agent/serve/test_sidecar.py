"""A job's own agent: one for each job, out of the job's way, replaced when it dies, and gone at the end."""

import os
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import psutil

from rankwatch.schema.agent import RANK_PREFIX, birth
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.serve.sidecar.node_folder import NodeFolder
from rankwatch_agent.store.presence import is_running, read_presence
from rankwatch_agent.store.run_folder import open_run
from rig import REPO, Job, cli, free_port, run_job, wait_until, watched_env
from rig.peers import Backend

# Trains ten steps, waits for a file named "go" if there is an argument, then flips a bit and trains on.
GATED = """
    import os, sys, time
    from rig.training import *

    model, called, optimizer = set_up()
    for step in range(20):
        while step == 10 and sys.argv[1:] and not os.path.exists("go"):
            time.sleep(0.02)
        if step == 12 and RANK == WORLD_SIZE - 1:
            flip_bit(model.head.weight, 3, 1)
        train_step(called, optimizer, *batch(step))
    finish()
"""
EVERY_STEP = {"RANKWATCH_INTERVAL": 1}


def agent_pid(job):
    def watching():
        found = [read_presence(path) for path in job.runs.glob("*/*.sqlite")]
        return next((presence.pid for presence in found if presence.phase == "watching"), None)

    return wait_until(watching, "the agent")


def printed(job):
    return [line.split()[1:3] for line in job.stderr.splitlines() if line.startswith("rankwatch:")]


def test_an_agent_that_is_killed_is_replaced_and_no_step_is_lost(tmp_path):
    with Job(tmp_path, GATED, "wait", ranks=2, env=EVERY_STEP, cold_agent=True) as job:
        first = agent_pid(job)
        wait_until(
            lambda: len(list(open_run(job.runs, wait=False).records(StepRecord))) >= 18, "the first steps"
        )
        agent = psutil.Process(first)
        folder = Path(agent.cmdline()[-1])
        assert os.getsid(first) not in [os.getsid(rank.pid) for rank in job.processes]
        assert agent.ppid() not in [rank.pid for rank in job.processes]
        assert agent.net_connections("inet") == []
        assert (folder.stat().st_mode | next(job.runs.iterdir()).stat().st_mode) & 0o077 == 0
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: not is_running(first))
        second = agent_pid(job)
        (tmp_path / "go").touch()
        job.wait()

    for rank in range(2):
        assert [record.step for record in job.records(StepRecord, rank)] == list(range(20))
    assert [(one.kind, one.step, one.ranks) for one in job.alarms()] == [("weight_corruption", 12, [1])]
    assert printed(job) == [["critical", "weight_corruption:"]]
    wait_until(lambda: not is_running(second), "the agent to leave")
    assert not folder.exists()


def test_the_job_s_pipes_close_while_its_agent_still_waits_for_the_backend(tmp_path, keep):
    """The job uses no framework, and has a module that would stand in for one of Python's in the agent."""
    answering = threading.Event()
    backend = keep(Backend(lambda seen: answering.wait(200) and None))
    (tmp_path / "asyncio.py").write_text("raise SystemExit")
    script = "import rankwatch; rankwatch.log(loss=float('nan')); rankwatch.step()"
    env = watched_env(
        tmp_path,
        OTEL_EXPORTER_OTLP_ENDPOINT=backend.url,
        OTEL_EXPORTER_OTLP_TIMEOUT=200_000,
        RANKWATCH_DRAIN_SECONDS=200,
    )

    subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=tmp_path, capture_output=True, check=True, timeout=150
    )

    run = open_run(tmp_path / "runs")
    assert run.live and backend.taken == []
    answering.set()
    wait_until(lambda: not run.live, "the agent to leave")
    assert backend.span_names() == ["train.step"]


def test_training_ends_while_the_backend_answers_503_and_flush_delivers_later(tmp_path, keep):
    backend = keep(Backend(lambda seen: 503))
    env = {**EVERY_STEP, "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url, "RANKWATCH_DRAIN_SECONDS": 0.1}
    job = run_job(tmp_path, GATED, env=env)
    assert len(job.alarms()) == 1 and backend.seen

    backend.answer = lambda seen: None
    assert cli("flush", job.runs, "--to", backend.url).returncode == 0
    assert backend.span_names().count("train.step") == 20


def test_on_a_full_disk_training_goes_on_and_its_faults_are_still_printed(tmp_path):
    with Job(tmp_path, GATED, "wait", env=EVERY_STEP) as job:
        agent = psutil.Process(agent_pid(job))
        limits = agent.rlimit(psutil.RLIMIT_FSIZE)
        agent.rlimit(psutil.RLIMIT_FSIZE, (4000, limits[1]))
        (tmp_path / "go").touch()
        job.wait()
    wait_until(lambda: not is_running(agent.pid), "the agent to leave")

    assert ["critical", "weight_corruption:"] in printed(job)
    assert job.stderr.count("Judging goes on, and findings and saves are kept in") == 1
    assert job.run.gaps()


def test_a_run_that_is_started_again_under_its_name_reports_its_own_findings(tmp_path):
    env = {**EVERY_STEP, "RANKWATCH_RUN_ID": "again", "RANKWATCH_DIR": tmp_path / "first" / "runs"}
    first = run_job(tmp_path / "first", GATED, env=env)
    assert first.alarms()

    second = run_job(tmp_path / "second", GATED, env=env)
    wait_until(lambda: not first.run.live)
    assert printed(second) == [["critical", "weight_corruption:"]]


def test_an_agent_that_cannot_listen_says_so_once_and_judges_what_the_ranks_leave(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "aiohttp.py").write_text("raise ImportError('built for another Python')")
    env = {"PYTHONPATH": f"{tmp_path / 'broken'}:{REPO / 'tests'}"}
    with Job(tmp_path, GATED, "wait", env={**env, **EVERY_STEP}) as job:
        wait_until(lambda: "cannot listen" in job.stderr)
        (tmp_path / "go").touch()
        job.wait()

    wait_until(lambda: not job.run.live)
    warning, finding = job.stderr.splitlines()
    assert "built for another Python" in warning and "when they exit" in warning
    assert finding.startswith("rankwatch: critical weight_corruption")


def test_a_job_s_own_agent_can_be_scraped(tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def page():
        try:
            return (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"http://{address}/metrics")
                .read()
            )
        except OSError:
            return b""

    with Job(tmp_path, GATED, "wait", env={"RANKWATCH_HTTP": address}) as job:
        wait_until(lambda: b'rankwatch_tensor_norm{dl_rank="0"' in page(), "tensor metrics")
        (tmp_path / "go").touch()
        job.wait()


def test_a_rank_is_not_gone_until_its_last_thread_is(tmp_path):
    """Until then its page is locked, and an agent that finished would never learn how it ended."""
    script = """
import ctypes, os, threading
threading.Thread(target=lambda: os._exit(len(os.read(0, 1)))).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as rank:
        process = psutil.Process(rank.pid)
        (tmp_path / f"{RANK_PREFIX}{rank.pid}-{birth(process)}").touch()
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE, "the main thread to go")
        assert NodeFolder(tmp_path).has_ranks()

        rank.stdin.close()
        os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOWAIT)
        assert not NodeFolder(tmp_path).has_ranks()


def test_a_worker_that_is_forked_while_the_gateways_port_is_tried_does_not_keep_it(tmp_path):
    script = """
        import os
        from rankwatch.export import sidecar
        from rig.training import *

        def inherited(url, listening=sidecar.gateway_socket):
            # A fork holds a copy of the descriptor just like this one.
            os.dup((server := listening(url)).fileno())
            return server

        sidecar.gateway_socket = inherited
        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
        finish()
    """
    job = run_job(tmp_path, script, ranks=2, nodes=2)

    assert job.findings() == []
    assert "not compared across nodes" not in job.stderr
