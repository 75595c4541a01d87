"""What a real agent has acknowledged reaches the backend, whatever happens to either of them."""

import contextlib
import http.client
import itertools
import math
import resource
import signal
import threading

import pytest

from rankwatch.schema.records import Source
from rankwatch_agent.otlp.refusal import Refusal
from rankwatch_agent.pipeline.agent import Agent
from rankwatch_agent.store.run_folder import Run, open_run
from rig import free_port, wait_until
from rig.peers import AgentProcess, Backend, spans_body, stored_items
from rig.simulated_agent import Rank, Terminal, settings


def post(agent, rank, records):
    for request in rank.encoder.requests(records):
        assert agent.request(f"/v1/{request.signal}", request.body).status == 200


def test_kill_9_under_load_with_the_backend_down_loses_nothing_acknowledged(tmp_path, keep):
    port, acknowledged, numbers = free_port(), [], itertools.count()
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}

    def send_until_killed(agent):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for name in map(str, numbers):
                if agent.request("/v1/traces", spans_body(name, "x" * 5000)).status == 200:
                    acknowledged.append(name)

    for enough in (40, 80):
        agent = keep(AgentProcess(tmp_path, env=env))
        senders = [threading.Thread(target=send_until_killed, args=(agent,)) for _ in range(3)]
        for sender in senders:
            sender.start()
        wait_until(lambda enough=enough: len(acknowledged) >= enough)
        agent.close(signal.SIGKILL)
        for sender in senders:
            sender.join()
    backend = keep(Backend(port=port))
    keep(AgentProcess(tmp_path, env=env))

    wait_until(lambda: set(acknowledged) <= set(backend.span_names()), "every acknowledged span")


def test_a_full_disk_is_refused_and_reported_and_then_recovered_from(tmp_path, keep):
    backend = keep(Backend(lambda seen: 503))
    agent = keep(AgentProcess(tmp_path, env={"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url}))
    _, most = resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (300_000, most))
    names = [f"{number:x>30000}" for number in range(15)]

    replies = [agent.request("/v1/traces", spans_body(name)) for name in names]
    acknowledged = [name for name, reply in zip(names, replies, strict=True) if reply.status == 200]
    assert 0 < len(acknowledged) < len(names)
    assert (replies[-1].status, replies[-1].headers["Retry-After"]) == (503, "1")
    assert agent.request("/healthz").status == 503
    assert agent.total("rankwatch_agent_queued", signal="traces") == len(acknowledged)
    wait_until(lambda: "refuses data until it can write again" in agent.stderr)

    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (most, most))
    backend.answer = lambda seen: None
    assert agent.request("/v1/traces", spans_body("after")).status == 200
    assert agent.request("/healthz").status == 200
    wait_until(lambda: "after" in backend.span_names())
    assert backend.span_names() == [*acknowledged, "after"]


def test_a_refused_request_is_not_acknowledged_because_a_smaller_write_then_fits(tmp_path, keep):
    agent = keep(Agent(settings(), [], Terminal(), "node"))
    spool = agent.serve_only(Source("run", 0, None, "node"), tmp_path, has_gateway=False).spool
    spool.store.query("PRAGMA max_page_count = 50")

    result = agent.take("traces", spans_body("x" * 500_000))
    spool.own.otlp.append(("traces", 1, spans_body("small")))
    agent.turn()
    agent.attempts["run", 0].ranks_are_gone()

    assert [span.name for _, span in stored_items(Run(tmp_path), "traces")] == ["small"]
    with pytest.raises(Refusal, match="cannot write"):
        result()


def test_on_a_disk_that_stays_full_delivered_data_makes_room(tmp_path, keep):
    backend = keep(Backend())
    agent = keep(AgentProcess(tmp_path, env={"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url}))
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (300_000, 300_000))
    names = [f"{number:x>30000}" for number in range(25)]

    for body in map(spans_body, names):
        wait_until(lambda body=body: agent.request("/v1/traces", body).status == 200, "room")

    wait_until(lambda: backend.span_names() == names)
    assert agent.total("rankwatch_agent_refused_total", reason="unwritable")


def test_a_401_pauses_and_reports_and_the_next_agent_delivers_a_finished_run(tmp_path, keep):
    backend, rank = keep(Backend(lambda seen: "x-key" not in seen.headers and 401)), Rank(0, 1)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.url}
    agent = keep(AgentProcess(tmp_path, env=env))
    post(agent, rank, [*rank.introduction(), *rank.step(0, traced=True), *rank.exit()])

    wait_until(lambda: agent.total("rankwatch_agent_paused", signal="traces"), "the pause")
    wait_until(lambda: "is paused (HTTP 401" in agent.stderr)
    assert agent.total("rankwatch_agent_queued", signal="traces") == 1
    assert agent.total("rankwatch_agent_rejected_total") == 0
    agent.close(signal.SIGTERM)
    assert agent.process.returncode == 0

    keep(AgentProcess(tmp_path, env={**env, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=1"}))
    wait_until(lambda: backend.span_names() == ["train.step"], "the kept span")


def test_the_next_agent_gives_the_verdict_that_a_killed_one_owed_and_repeats_none(tmp_path, keep):
    ranks = [Rank(rank, 3) for rank in range(3)]
    agent = keep(AgentProcess(tmp_path))
    for number, rank in enumerate(ranks):
        post(agent, rank, rank.introduction() + rank.step(0) + rank.step(1, 3 if number == 1 else None))
    wait_until(lambda: "replica_divergence" in agent.stderr)
    post(agent, ranks[2], ranks[2].step(2, loss=math.nan, non_finite_local_gradient="stem"))
    agent.close(signal.SIGKILL)

    agent = keep(AgentProcess(tmp_path))
    for number, rank in enumerate(ranks):
        post(agent, rank, (rank.step(2, 3 if number == 1 else None) if number < 2 else []) + rank.exit())

    run = open_run(agent.runs, wait=False)
    wait_until(lambda: not run.live, "the agent to close the run")
    found = [(finding.kind, finding.step, finding.ranks) for finding in run.findings()]
    assert found == [("replica_divergence", 1, [1]), ("non_finite", 2, [2])]
    assert "replica_divergence" not in agent.stderr
    assert agent.total("rankwatch_findings_total", rankwatch_run_id="run") == 2
