"""Run folders of made-up jobs, written by the real store."""

import os
import time

from msgspec.structs import replace

from rankwatch.schema.records import Batch, RankExit, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch_agent.store.tables import FindingRow
from rankwatch_agent.store.writer import Store, Write

NODES = tuple(f"node-{number}" for number in range(4))


def store_run(folder, *findings, hosts=NODES, attempt=0, steps=8, exits=True, resource=None, more=()):
    """One rank on each host, which starts up for 2 s and then takes 1 s a step. Its findings name only
    ranks, as those of the first release do."""
    start_ns, write = time.time_ns() - 100 * 10**9, Write(otlp=[("logs", 3, b"")])
    for rank, host in enumerate(hosts):
        info = RankInfo(
            instance_id=str(rank),
            host=host,
            pid=rank,
            process_start_ns=start_ns,
            world_size=len(hosts),
            device="cuda:0",
            resource=resource(host) if resource else {},
        )
        ends = [start_ns + (step + 3) * 10**9 for step in range(steps)]
        records = [
            info,
            *(StepRecord(step=n, start_ns=end - 10**9, end_ns=end) for n, end in enumerate(ends)),
        ]
        records += [*more, *[RankExit(time_ns=ends[-1], steps=steps)] * exits]
        write.batches.append((Batch(Source(folder.name, attempt, rank, host), records), None))
    write.findings = [FindingRow(replace(each, hosts=[], attempt=attempt), True, 1) for each in findings]
    store = Store(folder, f"agent.{attempt}")
    store.commit(write)
    store.close()
    return folder


def age(folder, days):
    then_s = time.time() - days * 86_400
    for path in [*folder.iterdir(), folder]:
        os.utime(path, (then_s, then_s), follow_symlinks=False)
