"""The nodes of one preflight, and how they come to agree."""

import dataclasses
import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from rankwatch.identity.launchers import launcher_placement
from rankwatch.identity.resource import KUBERNETES_NODE, kubernetes_attributes
from rankwatch_agent.errors import CommandError
from rankwatch_agent.preflight.worker import Call, Worker

Offer = TypeVar("Offer")
Decision = TypeVar("Decision")

_DEFAULT_PORT = 29517
_MARGIN_S = 30.0


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    prefix: str

    def under(self, name: str) -> "StoreAddress":
        return dataclasses.replace(self, prefix=f"{self.prefix}/{name}")


@dataclass(frozen=True)
class Placement:
    """This process's place among those that a launcher started."""

    host: str
    node: int = 0
    nodes: int = 1
    # One process tests all of a node's devices.
    leads_node: bool = True
    store: StoreAddress | None = None
    launcher_has_store: bool = False


def find_placement(environ: Mapping[str, str]) -> Placement:
    def number(name: str, default: int) -> int:
        value = environ.get(name, "").strip() or str(default)
        if not value.isdecimal():
            raise CommandError(f"{name}: expected a whole number, not {value!r}")
        return int(value)

    # The name that a scheduler knows, and that `fleet` gives the node's runs.
    pods_node = kubernetes_attributes().get(KUBERNETES_NODE)
    host = environ.get("SLURMD_NODENAME") or str(pods_node or socket.gethostname())
    placed = launcher_placement(environ)
    # A launcher that does not say how many processes share a node starts one on each.
    per_node = placed.local_world_size or 1
    node, local_rank = divmod(placed.rank or 0, per_node)
    nodes = -(-(placed.world_size or 1) // per_node)
    counted_in = "SLURM_STEP_NUM_NODES" if placed.source == "slurm" else "GROUP_WORLD_SIZE"
    if counted_in in environ and placed.node_rank is not None:
        node, nodes, local_rank = placed.node_rank, number(counted_in, 1), placed.local_rank or 0
    if nodes <= 1:
        return Placement(host, leads_node=local_rank == 0)
    first_host = environ.get("MASTER_ADDR") or _first_host(environ.get("SLURM_STEP_NODELIST", ""))
    if not first_host:
        raise CommandError("set MASTER_ADDR to the first node's address")
    prefix = f"rankwatch/preflight/{placed.restarts}"
    store = StoreAddress(first_host, number("MASTER_PORT", _DEFAULT_PORT), prefix)
    launcher_has_store = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Placement(host, node, nodes, local_rank == 0, store, launcher_has_store)


def _first_host(node_list: str) -> str:
    """Of SLURM's notation: "gpu[07-09,12],big1" gives "gpu07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


class Cluster:
    """Node 0 decides and the others follow, so that all act on one view of who answered."""

    def __init__(self, placement: Placement, worker: Worker) -> None:
        self.placement = placement
        self._worker = worker
        self._present = list(range(placement.nodes))
        self._turn = 0
        if placement.store and placement.node == 0 and not placement.launcher_has_store:
            worker.leave_running(Call("store.host", {"address": placement.store}))

    def agree(
        self,
        offer: Offer,
        offer_type: Any,
        decide: Callable[[dict[int, Offer]], Decision],
        decision_type: Any,
        timeout_s: float,
    ) -> Decision:
        """`decide` runs on node 0, with the offers that came in time. A node that is late is out for good."""
        if not self.placement.store:
            return decide({0: offer})
        self._turn += 1
        if self.placement.node == 0:
            offers = {
                node: msgspec.msgpack.decode(body, type=offer_type) for node, body in self._gather(timeout_s)
            }
            self._present = [0, *offers]
            decision = decide({0: offer, **offers})
            self._exchange(
                {f"{self._turn}": msgspec.msgpack.encode((self._present, decision))}, [], _MARGIN_S
            )
            return decision
        put = {f"{self._turn}/{self.placement.node}": msgspec.msgpack.encode(offer)}
        # Node 0 may first use up its own time, and then wait as long for another node.
        answers = self._exchange(put, [f"{self._turn}"], 2 * timeout_s + _MARGIN_S)
        if not answers:
            raise CommandError("node 0 stopped answering")
        present, decision = msgspec.msgpack.decode(
            answers[f"{self._turn}"], type=tuple[list[int], decision_type]
        )
        if self.placement.node not in present:
            raise CommandError("the other nodes went on without this one, which was too late")
        return decision

    def leave(self) -> None:
        """The store goes with node 0, which therefore waits until the others have read the last decision."""
        if not self.placement.store:
            return
        self._turn += 1
        if self.placement.node == 0:
            self._gather(_MARGIN_S)
        else:
            self._exchange({f"{self._turn}/{self.placement.node}": b"done"}, [], _MARGIN_S)

    def _gather(self, timeout_s: float) -> list[tuple[int, bytes]]:
        nodes = {f"{self._turn}/{node}": node for node in self._present[1:]}
        return [(nodes[key], body) for key, body in self._exchange({}, list(nodes), timeout_s).items()]

    def _exchange(self, put: dict[str, bytes], get: list[str], timeout_s: float) -> dict[str, bytes]:
        store = self.placement.store
        assert store
        call = Call("store.exchange", {"address": store, "put": put, "get": get, "timeout_s": timeout_s})
        (outcome,) = self._worker.run([call], timeout_s + _MARGIN_S)
        if outcome.fault:
            raise CommandError(f"no contact with node 0 at {store.host}:{store.port}: {outcome.detail}")
        return outcome.value
