"""The webhook and the program hear of each incident once, and nothing that they do reaches the judging."""

import json
import shlex
import socket
import ssl
import subprocess
import sys
import threading

import psutil
import pytest
import trustme
from msgspec.structs import replace

from rankwatch.schema.records import Source
from rankwatch.settings.hooks import ON_FINDING, WEBHOOK
from rankwatch.settings.load import load_settings
from rankwatch_agent.forward import hooks, notify, outbox
from rankwatch_agent.forward.blame import weight
from rankwatch_agent.forward.notify import Notifier
from rig import REPO, clean_env, run_job, wait_until
from rig.hooks import Receiver, finding
from rig.peers import Backend

NODE_0, NODE_1 = Source("run", 0, None, "node-0"), Source("run", 0, None, "node-1")


@pytest.fixture
def start(tmp_path):
    (tmp_path / "run").mkdir()
    return lambda **arguments: Notifier(load_settings({}, dir=str(tmp_path), **arguments))


def tell(notifier, *findings, source=NODE_0):
    for each in findings:
        notifier.announce(source, each)
    notifier.close()


def test_an_incident_is_one_call_and_one_more_when_it_turns_critical(start, keep):
    receiver, first = keep(Receiver()), finding("hang", "info")
    warning = replace(first, severity="warning")
    with_symptom = replace(warning, evidence={"symptoms": [{"kind": "spike"}]})

    tell(start(webhook=receiver.url), first, warning, with_symptom, replace(first, severity="critical"))
    tell(start(webhook=receiver.url), with_symptom, replace(warning, time_ns=warning.time_ns + 10**9))

    assert [body["severity"] for body in receiver.taken] == ["warning", "critical"]


def test_nodes_that_judge_one_incident_apart_call_once_but_two_faulty_nodes_twice(start, keep):
    receiver = keep(Receiver())
    for step, source in enumerate((NODE_0, NODE_1), 7):
        own = {"step": step, "hosts": [source.node]}
        tell(start(webhook=receiver.url), finding("non_finite", **own), finding(**own), source=source)

    assert [(body["kind"], body["faulty_hosts"]) for body in receiver.taken] == [
        ("non_finite", []),
        ("weight_corruption", ["node-0"]),
        ("weight_corruption", ["node-1"]),
    ]


def test_the_same_flip_on_two_nodes_is_the_jobs_doing_and_drains_neither(start, keep):
    receiver = keep(Receiver())
    notifiers = {source: start(webhook=receiver.url) for source in (NODE_0, NODE_1)}
    for rank, (source, notifier) in enumerate(notifiers.items()):
        notifier.announce(source, finding(ranks=[rank], hosts=[source.node], tensor="w"))
    for notifier in notifiers.values():
        notifier.close()

    assert [body["faulty_hosts"] for body in receiver.taken] == [[]]


def test_a_call_that_an_agent_could_not_make_is_made_once_by_the_next(start, keep):
    receiver = keep(Receiver(503))
    first = start(webhook=receiver.url, drain_seconds=0.01)
    first.announce(NODE_0, finding())
    wait_until(lambda: receiver.seen)
    first.close()

    receiver.answer = 200
    for successor in [start(webhook=receiver.url), start(webhook=receiver.url)]:
        successor.close()

    assert len(receiver.taken) == 1


@pytest.mark.parametrize(("statuses", "tries"), [((500, 429, 200), 3), ((404,), 1), ((302,), 1)])
def test_only_a_passing_failure_is_retried_and_no_message_has_the_url(start, keep, caplog, statuses, tries):
    receiver = keep(Receiver(iter(statuses).__next__))

    tell(start(webhook=receiver.url.replace("//", "//me:pa%40ss@")), finding())

    assert len(receiver.seen) == tries
    assert receiver.seen[0].headers["Authorization"] == "Basic bWU6cGFAc3M="
    assert (f"failed on a finding (HTTP {statuses[0]})" in caplog.text) == (tries == 1)
    assert "s3cr3t" not in caplog.text


def test_a_webhook_that_never_answers_is_given_up_and_holds_up_nothing(start, keep, caplog, monkeypatch):
    monkeypatch.setattr(outbox, "DEADLINE_S", 0.0)
    monkeypatch.setattr(hooks, "POST_TIMEOUT_S", 0.2)
    released = threading.Event()
    receiver = keep(Receiver(lambda: released.wait() and 503))

    tell(start(webhook=receiver.url, on_finding="sh -c 'exit 3'"), finding())
    released.set()

    assert "WEBHOOK failed on a finding (timed out)" in caplog.text
    assert "ON_FINDING failed on a finding (status 3)" in caplog.text


def test_a_flood_is_cut_and_counted_and_hides_no_other_kind(start, keep):
    receiver = keep(Receiver())

    tell(start(webhook=receiver.url), *(finding("spike", "warning", 20 * n) for n in range(100)), finding())

    assert [body["kind"] for body in receiver.taken] == ["spike"] * notify.MAX_CALLS + ["weight_corruption"]
    assert receiver.taken[-1]["left_out"] == 100 - notify.MAX_CALLS


def test_users_text_stays_text_in_slack_and_for_the_program(start, keep, tmp_path):
    receiver, message = keep(Receiver()), f"<!channel> & $(touch {tmp_path}/ran)\n" + "x" * 5000
    told = finding(message=message, evidence={"norm": float("nan")})

    tell(start(webhook=receiver.url, on_finding=f"tee {tmp_path}/got;"), told)

    (body,) = receiver.taken
    assert body == json.loads((tmp_path / "got;").read_text())
    assert body.items() >= told.to_json().items()
    assert body["text"].startswith("&lt;!channel&gt; &amp; $(touch")
    sections = [block["text"] for block in body["blocks"]]
    assert all(one["type"] == "plain_text" and len(one["text"]) <= 3000 for one in sections)
    assert not (tmp_path / "ran").exists()


def test_a_program_runs_again_only_if_it_asks_and_is_ended_with_its_children(start, tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "PROGRAM_TIMEOUT_S", 1.0)
    script = 'cd "$0"; [ -e once ] || { touch once; exit 75; }; sleep 600 & echo $! >>child; wait'

    tell(start(on_finding=["sh", "-c", script, str(tmp_path)]), finding())

    (child,) = map(int, (tmp_path / "child").read_text().split())
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")


@pytest.mark.parametrize("url", ["hooks.example/s3cr3t", "http://host:s3cr3t/", "http://host/s3cr3t x"])
def test_a_bad_url_is_refused_without_being_repeated(url):
    settings = load_settings({WEBHOOK.variable: url})

    assert settings[WEBHOOK] is None
    assert settings.problems == ["RANKWATCH_WEBHOOK: expected an http(s) URL in ASCII, with no spaces"]


def test_a_programs_path_may_have_spaces_and_a_missing_one_is_said_at_once(tmp_path, start, caplog):
    (path := tmp_path / "my hook").touch()
    assert load_settings({}, on_finding=str(path))[ON_FINDING] == (str(path),)
    assert load_settings({}, on_finding=f"{shlex.quote(str(path))} -v")[ON_FINDING] == (str(path), "-v")

    start(on_finding=str(path)).close()

    assert "is not a program that can be run" in caplog.text


VOTE = {"majority": True, "element": 5, "tensor_count": 1}
SLOW = {"pattern": "steady", "cause": "compute"}


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (finding(), "proof"),
        (finding("canary", ranks=()), "proof"),
        (finding("recompute_mismatch"), "proof"),
        (finding("replica_divergence", evidence=VOTE), "proof"),
        (finding("hardware", evidence={"gpu": "GPU-1", "events": ["xid 79"]}), "proof"),
        (finding("hardware", "warning", evidence={"gpu": "GPU-1", "events": ["throttled"]}), "hint"),
        (finding("straggler", "warning", ranks=(0, 1), evidence=SLOW), "hint"),
        (finding("replica_divergence", evidence={**VOTE, "element": 0}), "hint"),
        (finding(severity="info"), None),
        (finding("recompute_mismatch", "warning"), None),
        (finding("replica_divergence", ranks=(0, 1), evidence={**VOTE, "majority": False}), None),
        (finding("replica_divergence", evidence={"majority": True, "tensor_count": 1}), None),
        (finding("replica_divergence", evidence={**VOTE, "tensor_count": 9}), None),
        (finding("replica_divergence", evidence={**VOTE, "from_start": True}), None),
        (finding("hardware", "warning", evidence={"gpu": "GPU-1", "events": ["xid 13"]}), None),
        (finding("hardware", "warning", evidence={"resource": "disk"}), None),
        (finding("straggler", "warning", evidence={**SLOW, "cause": "input"}), None),
        (finding("straggler", "warning", hosts=("a", "b"), evidence=SLOW), None),
        *((finding(kind), None) for kind in ("non_finite", "hang", "rank_failure", "checkpoint")),
    ],
)
def test_only_what_no_job_can_cause_is_held_against_a_node(found, expected):
    assert weight(found) == expected


def test_the_cordon_example_patches_the_pods_node_and_no_other(tmp_path, keep):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("token\n")
    api = keep(Receiver(iter([200, 503, 403]).__next__, tls))
    env = clean_env(KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=api.port, K8S_NODE_NAME="n7")

    def cordon(*hosts):
        told = json.dumps({"kind": "canary", "run": "run", "faulty_hosts": hosts})
        command = [sys.executable, REPO / "examples/kubernetes/cordon/cordon.py", tmp_path]
        return subprocess.run(command, input=told, env=env, text=True, capture_output=True).returncode

    assert [cordon(), cordon(socket.gethostname()), cordon("n8"), cordon("n8")] == [0, 0, 75, 1]
    assert [(seen.command, seen.path) for seen in api.seen[:2]] == [
        ("PATCH", "/api/v1/nodes/n7"),
        ("PATCH", "/api/v1/nodes/n8"),
    ]
    assert api.taken[0]["spec"] == {"unschedulable": True}


NAN_ON_TWO_NODES = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    optimizer.zero_grad()
    model(torch.full((2, 8), float("nan") if (step, dist.get_rank()) == (3, 1) else 1.0)).sum().backward()
    optimizer.step()
dist.barrier()
"""


def test_a_backend_that_refuses_from_the_start_is_one_call_for_the_job(tmp_path, keep):
    receiver, backend = keep(Receiver()), keep(Backend(lambda _: 401))
    env = {WEBHOOK.variable: receiver.url, "OTEL_EXPORTER_OTLP_ENDPOINT": backend.url}

    job = run_job(tmp_path, NAN_ON_TWO_NODES, ranks=2, nodes=2, env=env)

    wait_until(lambda: not job.run.live, "the agents to end")
    (body,) = [body for body in receiver.taken if body["kind"] != "non_finite"]
    assert (body["kind"], body["severity"], body["faulty_hosts"]) == ("forwarding_paused", "warning", [])
    assert backend.url.removeprefix("http://") in body["text"]


def test_a_real_job_on_two_nodes_calls_each_hook_once_and_stores_no_url(tmp_path, keep):
    receiver = keep(Receiver())
    env = {WEBHOOK.variable: receiver.url, ON_FINDING.variable: f"tee -a {tmp_path}/got"}

    job = run_job(tmp_path, NAN_ON_TWO_NODES, ranks=2, nodes=2, env=env)

    (alarm,), (body,) = job.alarms(), receiver.taken
    assert (body["kind"], body["text"], body["run"]) == ("non_finite", alarm.message, job.run.name)
    assert json.loads((tmp_path / "got").read_text()) == body
    assert "s3cr3t" not in job.stderr + repr(list(job.run.records()))
    assert not any(b"s3cr3t" in path.read_bytes() for path in job.run.path.iterdir())
