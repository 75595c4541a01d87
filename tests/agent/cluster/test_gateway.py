"""Ranks on several nodes are compared at the gateway, and no node depends on it."""

import math

import msgspec
import pytest

from rankwatch.schema.agent import AgentGaps
from rankwatch.schema.records import Source
from rankwatch_agent.cluster.gateway import Gateway
from rankwatch_agent.cluster.messages import DIGEST_PATH, Digest, abridged, in_full
from rankwatch_agent.cluster.uplink import Digester
from rankwatch_agent.detect.engine import GRACE_S, Engine
from rankwatch_agent.store.run_folder import Run, open_run
from rig import Job, run_job, wait_until
from rig.peers import AgentProcess
from rig.simulated_agent import LocalAgent, Rank, settings

FAULT = """
    import os, sys, time
    from rig.training import *

    model, called, optimizer = set_up()
    for step in range(12):
        inputs, targets = batch(step)
        if (step, RANK) == (5, WORLD_SIZE - 1):
            if sys.argv[1] == "flip":
                flip_bit(model.blocks[1].fc.weight, 1234, 9)
            else:
                inputs[0, 0] = float("nan")
        train_step(called, optimizer, inputs, targets)
    while "wait" in sys.argv and not os.path.exists("go"):
        time.sleep(0.02)
    finish()
"""


def summary(findings):
    return [(finding.kind, finding.step, finding.ranks) for finding in findings]


def lines(job):
    return [line for line in job.stderr.splitlines() if line.startswith("rankwatch:")]


def test_with_no_settings_the_gateway_names_a_rank_that_diverges_on_the_second_node(tmp_path):
    """The rank is alone on its node, so only the gateway can outvote it."""
    env = {"RANKWATCH_INTERVAL": 4, "MASTER_ADDR": "127.0.0.2"}
    job = run_job(tmp_path, FAULT, "flip", ranks=3, nodes=2, env=env)

    assert summary(job.alarms()) == [("replica_divergence", 8, [2])]
    assert job.alarms()[0].evidence["ranks_compared"] == 3
    assert [summary(row.finding for row in store.findings()) for store in job.run.stores()] == [
        summary(job.alarms())
    ] * 2
    assert list(job.run.records(AgentGaps)) == []


def test_a_flip_that_its_node_locates_is_one_finding_with_the_gateway_s_vote_as_symptom(tmp_path):
    job = run_job(tmp_path, FAULT, "flip", ranks=3, nodes=2, env={"RANKWATCH_INTERVAL": 1})

    (finding,) = job.alarms()
    assert summary([finding]) == [("weight_corruption", 5, [2])]
    assert [symptom["kind"] for symptom in finding.evidence["symptoms"]] == ["replica_divergence"]
    assert lines(job) == [finding.line()]


def test_a_gateway_from_the_settings_names_the_origin_of_a_nan_that_every_node_sees(tmp_path, keep):
    token = {"RANKWATCH_TOKEN": "shared"}
    gateway = keep(AgentProcess(tmp_path / "gateway", env=token))
    job = run_job(tmp_path, FAULT, "nan", ranks=2, nodes=2, env={**token, "RANKWATCH_GATEWAY": gateway.url})

    assert summary(job.alarms()) == [("non_finite", 5, [1])]
    assert summary(open_run(gateway.runs).findings()) == summary(job.alarms())
    assert gateway.total("rankwatch_findings_total") == 1
    assert gateway.request(DIGEST_PATH, b"junk").status == 400
    assert gateway.request(DIGEST_PATH, b"junk", Authorization="Bearer other").status == 401


def test_without_its_gateway_a_node_still_votes_among_its_own_ranks_and_says_what_it_missed(tmp_path, keep):
    gateway = keep(AgentProcess(tmp_path / "gateway", env={"RANKWATCH_TOKEN": "not ours"}))
    env = {"RANKWATCH_GATEWAY": gateway.url, "RANKWATCH_INTERVAL": 4}
    with Job(tmp_path, FAULT, "flip", ranks=3, env=env) as job:
        wait_until(lambda: gateway.total("rankwatch_agent_refused_total"), "the node to call")
        gateway.close()
        job.wait()

    assert summary(job.alarms()) == [("replica_divergence", 8, [2])]
    assert lines(job)[-1] == job.alarms()[0].line()
    assert "gateway was not reached" in str(list(job.run.records(AgentGaps)))


def test_an_agent_that_finds_no_gateway_but_has_every_rank_misses_nothing(tmp_path, keep):
    local = keep(LocalAgent(tmp_path))
    local.agent.serve_only(Source("run", 0, None, "node-0"), tmp_path / "run", has_gateway=True)
    for number in range(3):
        rank = Rank(number, 3)
        local.send(rank, rank.introduction() + rank.step(0, 1 if number == 2 else None))
    local.finish()

    run = Run(tmp_path / "run")
    assert summary(run.findings()) == [("replica_divergence", 0, [2])]
    assert list(run.records(AgentGaps)) == []


class Node:
    """A node's agent without its threads: the test carries the digests and keeps the time."""

    def __init__(self, number, world_size, per_node=2):
        self.ranks = [Rank(number * per_node + at, world_size, per_node) for at in range(per_node)]
        self.source = Source("run", 0, None, self.ranks[0].source.node)
        self.restart()

    def restart(self):
        self.engine, self.digester = Engine(settings(), role="node"), Digester(self.source)
        for rank in self.ranks:
            self._observe(rank, rank.introduction())

    def _observe(self, rank, records):
        for record in records:
            for each in (record, *self.engine.observe(rank.source, record, 0)):
                self.digester.observe(rank.source, each)

    def digest(self, steps, odd_rank=None, **fields):
        for step in steps:
            for rank in self.ranks:
                self._observe(
                    rank, rank.step(step, 1, **fields) if rank.source.rank == odd_rank else rank.step(step)
                )
        assert self.engine.tick(0) == []
        digest = self.digester.take(self.engine.settled_step, finished=False)
        return msgspec.msgpack.decode(msgspec.msgpack.encode(digest), type=Digest)


@pytest.fixture
def gateway():
    return Gateway(settings(), 0, [])


def judge(gateway, now_s, *digests):
    for digest in digests:
        gateway.take(digest, now_s)
    return summary(gateway.tick(now_s))


def test_ranks_that_agree_share_one_vote_and_one_node_exports_their_tensors(gateway):
    digests = [Node(number, 16, per_node=8).digest([0], odd_rank=11) for number in range(2)]

    assert [[vote.ranks for vote in digest.votes] for digest in digests] == [
        [list(range(8))],
        [[8, 9, 10, 12, 13, 14, 15], [11]],
    ]
    assert [len(gateway.take(digest, 0).speaks_for) for digest in digests] == [1, 0]


def test_the_gateway_asks_one_node_for_names_and_one_for_each_version_of_the_fingerprints(gateway):
    asked = []
    for digest in (Node(number, 6).digest([0], odd_rank=5) for number in range(3)):
        asked.append(gateway.take(abridged(digest), 1).missing)
        assert gateway.take(abridged(digest, asked[-1]), 1).missing == []

    assert list(map(len, asked)) == [2, 0, 1]
    assert [(one.ranks, one.tensor) for one in gateway.tick(1)] == [([5], "layers.1.weight")]


def test_votes_in_full_as_the_first_release_sent_them_are_still_counted(gateway):
    digests = [in_full(Node(number, 4).digest([0], odd_rank=3)) for number in range(2)]
    for vote in (vote for digest in digests for vote in digest.votes):
        vote.content = b""

    assert judge(gateway, 1, *digests) == [("replica_divergence", 0, [3])]


def test_the_gateway_judges_each_training_apart_while_the_nodes_switch_in_turn(gateway):
    nodes = [Node(number, 4) for number in range(2)]
    assert judge(gateway, 1, *(node.digest(range(9)) for node in nodes)) == []
    for rank in (rank for node in nodes for rank in node.ranks):
        rank.source = msgspec.structs.replace(rank.source, training=1)

    reply = gateway.take(nodes[0].digest([0]), 2)
    assert (reply.training, reply.settled_step, gateway.tick(2)) == (1, -1, [])
    assert judge(gateway, 3, nodes[1].digest([0], odd_rank=3)) == [("replica_divergence", 0, [3])]
    assert (gateway.engine.findings[0].training, gateway.engine.settled_step) == (1, 0)


def test_the_vote_waits_for_a_late_node_whose_ranks_decide_it(gateway):
    first, late = Node(0, 4), Node(1, 4)

    assert judge(gateway, 1, first.digest([0], odd_rank=1)) == []
    assert judge(gateway, GRACE_S, late.digest([0])) == [("replica_divergence", 0, [1])]


def test_a_missing_node_delays_the_vote_and_is_compared_when_it_comes_after_all(gateway):
    nodes = [Node(number, 6) for number in range(3)]
    on_time = [node.digest(range(3), odd_rank=1) for node in nodes[:2]]

    assert judge(gateway, 1, *on_time) == []
    assert judge(gateway, GRACE_S + 2) == [("replica_divergence", 0, [1])]
    assert judge(gateway, GRACE_S + 3, nodes[2].digest(range(3), odd_rank=5)) == [
        ("replica_divergence", 0, [1, 5])
    ]


def test_a_node_that_restarts_and_repeats_itself_causes_no_finding_and_is_still_judged(gateway):
    nodes = [Node(number, 4) for number in range(2)]
    digests = [node.digest(range(3)) for node in nodes]
    assert judge(gateway, 1, *digests, *digests) == []

    nodes[1].restart()
    assert judge(gateway, 2, nodes[1].digest(range(4)), nodes[0].digest([3])) == []
    later = [node.digest([4], odd_rank=3, loss=math.nan, non_finite_local_gradient="stem") for node in nodes]
    assert judge(gateway, 3, *later) == [("non_finite", 4, [3])]


def test_a_gateway_that_restarts_asks_for_introductions_and_repeats_no_finding(gateway):
    nodes = [Node(number, 4) for number in range(2)]
    (name,) = {gateway.take(node.digest([0], odd_rank=3), 1).gateway for node in nodes}
    successor = Gateway(settings(), 0, gateway.tick(1))
    digests = [node.digest([1], odd_rank=3) for node in nodes]

    assert successor.take(msgspec.structs.replace(digests[0], known_gateway=name), 2).gateway != name
    assert successor.engine.job.latest == {}
    assert judge(successor, 3, *(node.digester.introduction() for node in nodes), *digests) == []
    assert (successor.engine.settled_step, len(successor.engine.findings)) == (1, 1)


def test_a_node_s_own_verdict_on_its_ranks_counts_only_if_the_gateway_gave_none():
    def node_with_a_verdict():
        node = Node(0, 6, per_node=3)
        node.digest([0], odd_rank=2)
        return node.engine.provisional

    unanswered, answered = node_with_a_verdict(), node_with_a_verdict()
    unanswered.discard(gateway_step=-1, gateway_finished=False, now_s=60)
    answered.discard(gateway_step=0, gateway_finished=False, now_s=60)

    released = unanswered.release([])
    assert summary(released) == [("replica_divergence", 0, [2])]
    assert answered.release([]) == node_with_a_verdict().release(released) == []
