"""The course of a preflight, as each node goes through it."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rankwatch_agent.preflight import pairing
from rankwatch_agent.preflight.cluster import Cluster, Placement
from rankwatch_agent.preflight.history import History
from rankwatch_agent.preflight.local import STAGES, LocalChecks, as_check, whole_node, worst
from rankwatch_agent.preflight.pairing import Pair, Pairing
from rankwatch_agent.preflight.results import Check, Device, Report, report_of
from rankwatch_agent.preflight.speed import Reference, judged, references
from rankwatch_agent.preflight.worker import Call, Worker

# A slow time stands only if it repeats this often.
_RETRIES = 2


@dataclass(frozen=True)
class Options:
    stress_s: float
    timeout_s: float
    cpu_only: bool
    history_dir: Path
    baseline: dict[str, Reference]
    # Who else may read the history.
    group: int | None = None


class _Node(msgspec.Struct):
    host: str
    devices: list[Device]
    name: str = ""


Announce = Callable[[Report], None]


def run_preflight(placement: Placement, options: Options, own: Announce, whole: Announce) -> Report:
    """`own` is given this node's checks, and on node 0 `whole` is given everyone's. Both come before any
    node returns, since a launcher may end all nodes once one has exited with a failure.

    The result has the verdict and the failed checks.
    """
    with Worker() as worker:
        return _Procedure(Cluster(placement, worker), worker, options).run(own, whole)


class _Procedure:
    def __init__(self, cluster: Cluster, worker: Worker, options: Options) -> None:
        self._cluster = cluster
        self._placement = cluster.placement
        self._worker = worker
        self._options = options
        self._nodes: dict[int, _Node] = {}

    def run(self, announce_own: Announce, announce_whole: Announce) -> Report:
        (found,) = self._worker.run(
            [Call("checks.devices", {"cpu_only": self._options.cpu_only})], self._options.timeout_s
        )
        me = _Node(self._placement.host, found.value or [])
        self._nodes = self._cluster.agree(me, _Node, _named, dict[int, _Node], self._options.timeout_s)
        name = self._nodes[self._placement.node].name
        history = History(self._options.history_dir, name, self._options.group)
        checks = [as_check("devices", found)] if found.fault else []
        checks += self._check_node(me.devices, history)
        checks += self._check_pairs()
        own = report_of([replace(check, node=name, host=me.host) for check in checks], time.time_ns())
        history.add(own)
        announce_own(own)
        return self._conclude(own, announce_whole)

    def _check_node(self, devices: list[Device], history: History) -> list[Check]:
        options = self._options
        local = LocalChecks(self._worker, devices, options.stress_s, options.timeout_s)
        checks = local.run() if devices else []
        peers = self._cluster.agree(
            checks,
            list[Check],
            lambda offers: references((check for some in offers.values() for check in some), at_least=2),
            dict[str, Reference],
            STAGES * options.timeout_s,
        )

        def judge(check: Check) -> Check:
            against = {
                "its peers": peers.get(check.kind),
                "its history": history.reference(check),
                "the baseline": options.baseline.get(check.kind),
            }
            return judged(check, against)

        latest = {(check.name, check.device): judge(check) for check in checks}
        for _ in range(_RETRIES):
            slow = {key for key, check in latest.items() if check.fault == "slow"}
            for check in local.run({name for name, _ in slow}.__contains__):
                if (check.name, check.device) in slow or check.status == "fail":
                    latest[check.name, check.device] = judge(check)
        return list(latest.values())

    def _check_pairs(self) -> list[Check]:
        if self._placement.nodes == 1:
            return []
        plan = Pairing(
            {index: node.name for index, node in self._nodes.items() if node.devices}, self._options.baseline
        )
        pairs: list[Pair] = []

        def next_round(offers: dict[int, Check | None]) -> tuple[list[Pair], dict[int, Check]]:
            silent = Check(
                name=pairing.ALL_REDUCE, status="fail", fault="hung", detail="a node stopped answering"
            )
            plan.record({pair: worst([offers.get(node) or silent for node in pair]) for pair in pairs})
            if coming := plan.next_round(offers.keys()):
                return coming, {}
            return [], {node: plan.verdict(node) for node in offers}

        # The first wait also covers the nodes that are measuring a slow check again.
        result, timeout_s = None, _RETRIES * STAGES * self._options.timeout_s
        for turn in range(pairing.MAX_ROUNDS + 1):
            pairs, verdicts = self._cluster.agree(
                result, Check | None, next_round, tuple[list[Pair], dict[int, Check]], timeout_s
            )
            if not pairs:
                break
            mine = next((pair for pair in pairs if self._placement.node in pair), None)
            result = self._all_reduce(mine, turn) if mine else None
            timeout_s = 2 * self._options.timeout_s
        return [verdicts[self._placement.node]]

    def _all_reduce(self, pair: Pair, turn: int) -> Check:
        assert self._placement.store
        places = [(node, device) for node in pair for device in self._nodes[node].devices]
        meeting = self._placement.store.under(f"pair/{turn}/{pair[0]}")
        shared = {"size": len(places), "meeting": meeting, "timeout_s": self._options.timeout_s}
        calls = [
            Call("checks.all_reduce", {"device": device.name, "rank": rank, **shared})
            for rank, (node, device) in enumerate(places)
            if node == self._placement.node
        ]
        outcomes = self._worker.run(calls, self._options.timeout_s)
        check = worst([as_check(pairing.ALL_REDUCE, outcome) for outcome in outcomes])
        return replace(whole_node(check, [device for _, device in places]), device_id="")

    def _conclude(self, own: Report, announce: Announce) -> Report:
        def failures(offers: dict[int, list[Check]]) -> Report:
            nodes = range(self._placement.nodes)
            checks = [check for index in nodes for check in offers.get(index) or [self._absence(index)]]
            whole = report_of(checks, own.time_ns)
            announce(whole)
            return replace(whole, checks=[check for check in checks if check.status == "fail"])

        report = self._cluster.agree(own.checks, list[Check], failures, Report, self._options.timeout_s)
        self._cluster.leave()
        return report

    def _absence(self, index: int) -> Check:
        node = self._nodes.get(index)
        detail = "stopped answering" if node else f"did not join within {self._options.timeout_s:g} s"
        name, host = (node.name, node.host) if node else (f"node rank {index}", "")
        return Check(name="answers", status="fail", fault="hung", detail=detail, node=name, host=host)


def _named(nodes: dict[int, _Node]) -> dict[int, _Node]:
    hosts = Counter(node.host for node in nodes.values())
    return {
        index: replace(node, name=node.host if hosts[node.host] == 1 else f"{node.host}-{index}")
        for index, node in nodes.items()
    }
