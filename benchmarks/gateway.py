"""A real gateway under the digests of simulated nodes, with every step checked."""

import asyncio
import functools
import random
import tempfile
import time
from typing import NamedTuple

import aiohttp
import msgspec

from benchmarks._servers import agent_command, cpu_seconds, free_port, on_one_core
from benchmarks.harness import at_most, print_table
from rankwatch.schema.records import RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import (
    GRADIENT,
    WEIGHT_AFTER,
    WEIGHT_BEFORE,
    ReplicaReport,
    Replicas,
    TensorInfo,
)
from rankwatch_agent.cluster.messages import DIGEST_PATH, Digest, DigestReply, abridged
from rankwatch_agent.cluster.uplink import Digester
from rankwatch_agent.detect.layouts import key_of
from rankwatch_agent.receive.http_server import MSGPACK

RANKS_PER_NODE = 8
TENSORS = [
    TensorInfo(f"layers.{at // 9}.part_{at % 9}.weight", "bfloat16", (4096, 4096)) for at in range(300)
]
# The first step brings the introductions, and is not timed. On the last, one rank differs.
STEPS = 7
STEP_S = 2.0
LAYOUT = key_of(TENSORS)
NORMS = bytes(8 * len(TENSORS))


class Sent(NamedTuple):
    digest: Digest
    body: bytes


@functools.cache
def fingerprints(step: int, scope: str) -> bytes:
    return random.Random(2 * step + (scope == GRADIENT)).randbytes(32 * len(TENSORS))


def digests_of(node: int, world_size: int) -> list[Sent]:
    name, group = f"node-{node}", Replicas("data", world_size)
    digester, sent = Digester(Source("benchmark", 0, None, name)), []
    sources = [Source("benchmark", 0, node * RANKS_PER_NODE + at, name) for at in range(RANKS_PER_NODE)]
    for step in range(STEPS):
        for source in sources:
            rank = source.rank or 0
            if step == 0:
                info = RankInfo(
                    instance_id=str(rank), host=name, pid=rank, process_start_ns=0, world_size=world_size
                )
                digester.observe(source, info)
            for scope in (WEIGHT_AFTER, WEIGHT_BEFORE, GRADIENT):
                own = fingerprints(step, scope)
                is_odd = (step, rank, scope) == (STEPS - 1, world_size - 1, WEIGHT_BEFORE)
                report = ReplicaReport(
                    step=step,
                    scope=scope,
                    replicas=group,
                    ranks=[rank],
                    tensors=TENSORS,
                    layout=LAYOUT,
                    packed_fingerprints=bytes(32) + own[32:] if is_odd else own,
                    packed_norms=NORMS if scope == GRADIENT else b"",
                )
                digester.observe(source, report)
            digester.observe(source, step_record(step))
        digest = digester.take(step, finished=False)
        sent.append(Sent(digest, msgspec.msgpack.encode(abridged(digest))))
    return sent


def step_record(step: int) -> StepRecord:
    return StepRecord(
        step=step,
        start_ns=step * 2 * 10**9,
        end_ns=(step + 1) * 2 * 10**9,
        phases=[("data", 0, 10**7), ("forward", 10**7, 3 * 10**8)],
        seconds={"data": 0.01, "forward": 0.3, "backward": 0.6, "optimizer": 0.09},
        loss=random.gauss(2, 0.05),
        gradient_norm=1.0,
        local_gradient_norm=random.gauss(1, 0.05),
        local_seconds=random.gauss(0.9, 0.005),
        checked=True,
    )


async def post(session: aiohttp.ClientSession, sent: Sent, delay_s: float = 0.0) -> DigestReply:
    await asyncio.sleep(delay_s)
    reply = await exchange(session, sent.body)
    if reply.missing:
        return await exchange(session, msgspec.msgpack.encode(abridged(sent.digest, reply.missing)))
    return reply


async def exchange(session: aiohttp.ClientSession, body: bytes) -> DigestReply:
    async with session.post(DIGEST_PATH, data=body, headers={"Content-Type": MSGPACK}) as response:
        response.raise_for_status()
        return msgspec.msgpack.decode(await response.read(), type=DigestReply)


async def measure(world_size: int) -> list[str]:
    nodes = [digests_of(node, world_size) for node in range(world_size // RANKS_PER_NODE)]
    port = free_port()
    with (
        tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-") as folder,
        on_one_core(agent_command(folder, "--http", f"127.0.0.1:{port}"), port) as gateway,
    ):
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            await asyncio.gather(
                *(post(session, sent[0], STEP_S * at / len(nodes)) for at, sent in enumerate(nodes))
            )
            started_s, cpu_s = time.monotonic(), cpu_seconds(gateway)

            async def be_node(number: int) -> None:
                """The nodes' seconds begin at different moments, as real nodes' do."""
                for step in range(1, STEPS):
                    due_s = started_s + STEP_S * (step - 1 + (number + 1) / len(nodes))
                    await post(session, nodes[number][step], due_s - time.monotonic())

            await asyncio.gather(*map(be_node, range(len(nodes))))
            while (reply := await post(session, nodes[0][-1], 0.005)).settled_step < STEPS - 1:
                pass
            lag_s = time.monotonic() - started_s - STEP_S * (STEPS - 1)
            cpu_s = (cpu_seconds(gateway) - cpu_s) / (STEPS - 1)
            megabytes = gateway.memory_info().rss >> 20
    if (found := [(one.kind, one.ranks) for one in reply.findings]) != [
        ("replica_divergence", [world_size - 1])
    ]:
        raise RuntimeError(f"the gateway found {found}")
    per_rank = f"{cpu_s / world_size * 1e6:.0f}"
    size = f"{len(nodes[0][1].body) / 1000:.1f}"
    return [
        f"{world_size:,}",
        size,
        f"{cpu_s:.3f}",
        per_rank,
        f"{lag_s:.2f}",
        str(megabytes),
        f"verdict {at_most(lag_s, STEP_S)}",
    ]


def main() -> None:
    print_table(
        f"One core; {RANKS_PER_NODE} ranks a node, {len(TENSORS)} replicated tensors, steps of {STEP_S:g} s",
        ["Ranks", "Digest kB", "CPU s per step", "CPU µs per rank", "Verdict after s", "MB", "Target"],
        [asyncio.run(measure(world_size)) for world_size in (1024, 4096, 16384)],
    )


if __name__ == "__main__":
    main()
