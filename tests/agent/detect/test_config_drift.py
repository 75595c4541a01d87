"""config_drift on simulated ranks."""

import pytest

from rankwatch.schema.environment import Environment
from rankwatch.schema.records import FrameworkInfo, RankInfo, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.settings.load import Settings
from rankwatch_agent.detect.detectors.config_drift import ConfigDrift
from rankwatch_agent.detect.detectors.duplicate_ranks import DuplicateRanks
from rankwatch_agent.detect.job import Job


def observe(detector, rank, record):
    source = Source("run", 0, rank, "node")
    detector.job.update(source, record)
    return list(detector.observe(source, record)) if isinstance(record, detector.wants) else []


def drift(ranks, record_of):
    detector = ConfigDrift(Job(Settings()))
    for rank in range(ranks):
        observe(detector, rank, record_of(rank))
    return list(detector.finish())


@pytest.mark.parametrize(
    ("section", "name"),
    [
        ("system", "driver"),
        ("packages", "torch"),
        ("libraries", "nccl"),
        ("flags", "cudnn.allow_tf32"),
        ("optimizer", "lr"),
        ("arguments", "batch-size"),
        ("file c.yaml", "model.dropout"),
        ("code", "commit"),
        ("variables", "NCCL_PROTO"),
    ],
)
def test_the_minority_is_named(section, name):
    (finding,) = drift(4, lambda rank: Environment(sections={section: {name: 7 + (rank == 2)}}))
    assert (finding.kind, finding.severity, finding.ranks) == ("config_drift", "warning", [2])
    assert "is 8 on rank 2 but 7 on ranks 0, 1, 3" in finding.message


def test_without_a_majority_all_are_suspects():
    (finding,) = drift(2, lambda rank: FrameworkInfo(name="torch", version=f"2.{rank}"))
    assert finding.ranks == [0, 1]


def test_what_is_per_rank_or_harmless_stays_quiet():
    def record(rank):
        odd = rank == 1
        sections = {
            "variables": {"CUDA_VISIBLE_DEVICES": odd, "NCCL_IB_HCA": odd, "NCCL_NEW_PER_RANK_THING": rank},
            "flags": {"seed": rank, "threads": odd},
            "arguments": {"local_rank": rank, "shard": odd, "lr": "1e-3" if odd else 0.001},
            "packages": {"tqdm": odd},
            "system": {"kernel": odd, "cpu": odd},
            "model": {"parameters": odd},
        }
        sections["variables"] |= {"CUDA_LAUNCH_BLOCKING": "0", "KMP_INIT_AT_FORK": "FALSE"} if odd else {}
        sections["variables"] |= {"NCCL_HOSTID": rank // 2, "CUDA_MPS_PIPE_DIRECTORY": rank // 2}
        return Environment(sections=sections)

    assert drift(4, record) == []


def test_one_stale_node_among_thousands_is_one_finding_after_all_have_spoken():
    detector = ConfigDrift(Job(Settings()))
    found = []
    for rank in range(4096):
        stale = rank < 8
        sections = {"libraries": {"nccl": str(stale), "cuda": str(stale)}, "flags": {"seed": rank}}
        observe(detector, rank, Environment(sections=sections))
        found += detector.tick(rank / 100)
    assert found == []

    (finding,) = detector.tick(100)
    assert (finding.ranks, set(finding.evidence["settings"])) == (list(range(8)), {"nccl", "cuda"})
    assert list(detector.finish()) == []


@pytest.mark.parametrize(
    ("host", "starts", "duplicate"),
    [("a", [20, 30], False), ("a", [5], True), ("b", [5, 15, 25], False), ("b", [5, 10, 15], True)],
)
def test_a_restart_is_not_a_duplicate(host, starts, duplicate):
    """Not even on a host whose clock is behind."""
    records = [
        RankInfo(instance_id="first", host="a", pid=1, process_start_ns=0),
        StepRecord(step=0, start_ns=0, end_ns=10),
        RankInfo(instance_id="second", host=host, pid=2, process_start_ns=0),
        *(StepRecord(step=1, start_ns=start, end_ns=start + 10) for start in starts),
    ]
    detector = DuplicateRanks(Job(Settings()))
    assert len([finding for record in records for finding in observe(detector, 0, record)]) == duplicate
