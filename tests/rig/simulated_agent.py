"""The records of a made-up data-parallel job, and an agent in this process to take them."""

import numpy as np

from rankwatch.export.encoder import Encoder
from rankwatch.schema.records import RankExit, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import STATS, WEIGHT_BEFORE, Replicas, TensorInfo, TensorNames, TensorTable
from rankwatch.settings.load import load_settings
from rankwatch_agent.pipeline.agent import Agent
from rig import wait_until


def settings(**arguments):
    return load_settings({}, strict=True, **arguments)


class Rank:
    def __init__(self, rank, world_size, per_node=None, tensors=4, replicated=True):
        per_node = per_node or world_size
        self.source = Source("run", 0, rank, f"node-{rank // per_node}")
        self.info = RankInfo(
            instance_id=f"rank-{rank}",
            host=self.source.node,
            pid=10**9 + rank,
            process_start_ns=0,
            world_size=world_size,
            local_rank=rank % per_node,
            local_world_size=per_node,
            resource={
                "service.name": "job",
                "dl.rank": rank,
                "rankwatch.run.id": "run",
                "rankwatch.run.attempt": 0,
            },
        )
        self.encoder = Encoder(self.source, self.info)
        group = Replicas("data", world_size) if replicated else None
        self._tensors = [TensorInfo(f"layers.{at}.weight", "float32", (8,), group) for at in range(tensors)]

    def introduction(self):
        chunks = range(0, len(self._tensors), 5000)
        return [self.info, *(TensorNames(first=at, tensors=self._tensors[at : at + 5000]) for at in chunks)]

    def step(self, step, odd_tensor=None, **fields):
        """A checked step, on which `odd_tensor` differs from the other ranks'."""
        stats = np.zeros(len(self._tensors), STATS)
        stats["count"], stats["norm"], stats["fingerprint"] = 8, step + 1, step
        if odd_tensor is not None:
            stats["fingerprint"][odd_tensor] += 12345
        ids = np.arange(len(stats), dtype="<u4").tobytes()
        start_ns = (step + 1) * 10**9
        return [
            TensorTable(
                step=step, scope=WEIGHT_BEFORE, time_ns=1, packed_ids=ids, packed_stats=stats.tobytes()
            ),
            StepRecord(step=step, start_ns=start_ns, end_ns=start_ns + 10**9, checked=True, **fields),
        ]

    def exit(self):
        return [RankExit(time_ns=1, steps=0)]


class Terminal:
    belongs_to_job = True

    def __init__(self):
        self.lines = []
        self.print = self.lines.append


class LocalAgent:
    """A long-lived agent, with the test in the place of its pipeline."""

    def __init__(self, folder, destinations=(), **arguments):
        self.terminal = Terminal()
        self.agent = Agent(settings(dir=str(folder), **arguments), list(destinations), self.terminal, "agent")
        self.agent.serve_all()
        self.close = self.agent.close

    def post(self, request):
        result = self.agent.take(request.signal, request.body)
        self.agent.turn()
        return result()

    def send(self, rank, records):
        for request in rank.encoder.requests(records):
            self.post(request)

    def turn_until(self, condition):
        return wait_until(lambda: self.agent.turn() or condition())

    def finish(self):
        attempt = self.agent.attempts["run", 0]
        attempt.ranks_are_gone()
        self.turn_until(lambda: attempt.is_judged)
