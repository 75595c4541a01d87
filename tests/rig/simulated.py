"""Feeds made-up records to the agent's engine, as the ranks of one job would send them."""

import numpy as np

from rankwatch.schema.records import Axis, RankInfo, Source
from rankwatch.schema.steps import StepRecord, TrainingSwitch
from rankwatch.schema.tensors import TensorInfo, TensorNames, TensorTable
from rankwatch.settings.load import load_settings
from rankwatch.tensors import measure
from rankwatch_agent.detect.engine import Engine


class SimulatedJob:
    """Data parallel, or with `stages` a pipeline of that many stages."""

    def __init__(self, ranks=1, stages=1, env=()):
        self.engine = Engine(load_settings({"RANKWATCH_STRICT": "1", **dict(env)}))
        self.ranks = ranks
        self.now_s = 0.0
        self._trainings = [0] * ranks
        self._ids = [{} for _ in range(ranks)]
        for rank in range(ranks):
            mesh = {"data": Axis(rank // stages, ranks // stages), "pipeline": Axis(rank % stages, stages)}
            info = RankInfo(
                instance_id=str(rank),
                host="node-a",
                pid=rank,
                process_start_ns=0,
                world_size=ranks,
                mesh=mesh,
            )
            self.send(info, rank)

    def send(self, record, rank=0):
        self.engine.observe(Source("run", 0, rank, "node-a", self._trainings[rank]), record, self.now_s)

    def switch(self, training, rank=None):
        """One rank, or all, go on to that training."""
        for each in range(self.ranks) if rank is None else [rank]:
            self._trainings[each] = training
            self.send(TrainingSwitch(training=training, step=0, time_ns=0), each)

    def table(self, scope, step, tensors, rank=0, versions=(), replicas=None):
        """`tensors` maps names to arrays, or to lists that become float32."""
        arrays = [
            each if isinstance(each, np.ndarray) else np.array(each, np.float32) for each in tensors.values()
        ]
        infos = [
            TensorInfo(name, each.dtype.name, each.shape, replicas)
            for name, each in zip(tensors, arrays, strict=True)
        ]
        ids = self._ids[rank]
        for info in infos:
            if info not in ids:
                self.send(TensorNames(first=len(ids), tensors=[info]), rank)
                ids[info] = len(ids)
        table = TensorTable(
            step=step,
            scope=scope,
            time_ns=0,
            packed_ids=np.array([ids[info] for info in infos], "<u4").tobytes(),
            packed_stats=measure(arrays).stats().tobytes(),
            packed_versions=np.array(versions, "<i8").tobytes(),
        )
        self.send(table, rank)

    def step(self, step, **fields):
        """Ends the step on every rank. A list gives each rank its own value."""
        for rank in range(self.ranks):
            own = {name: value[rank] if isinstance(value, list) else value for name, value in fields.items()}
            self.send(StepRecord(step=step, start_ns=0, end_ns=0, **own), rank)
        self.engine.tick(self.now_s)

    def findings(self):
        self.engine.finish(self.now_s)
        return self.engine.findings

    def alarms(self):
        return [finding for finding in self.findings() if finding.severity != "info"]


def flipped(array, element, bit):
    changed = np.array(array, np.float32)
    changed.view(np.uint32).reshape(-1)[element] ^= np.uint32(1 << bit)
    return changed


def summary(finding):
    return finding.kind, finding.severity, finding.step, finding.ranks, finding.tensor
