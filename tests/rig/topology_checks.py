"""What the tests of every way of training assert alike. Their scripts use `rig.injection`."""

from rankwatch.schema.records import FrameworkInfo, RankInfo
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorNames, TensorTable
from rankwatch_agent.analysis.saves import list_saves
from rig import run_job

STEPS = 6
FAULT_STEP = 3
EVERY_STEP = {"RANKWATCH_INTERVAL": 1}


def run_healthy(folder, script, *args, ranks=2, env=None, **options):
    """The job as a user runs it is quiet, saves intact, and ends with what it would without rankwatch."""
    env = env or {}
    job = run_job(folder / "watched", script, *args, ranks=ranks, env=env, **options)
    options.pop("python", None)
    alone = run_job(folder / "alone", script, *args, ranks=ranks, env={**env, "RANKWATCH": None}, **options)

    assert job.findings() == []
    assert "rankwatch:" not in job.stderr
    for rank in range(ranks):
        assert job.result(rank) == alone.result(rank)
        assert [record.step for record in job.records(StepRecord, rank)] == list(range(STEPS))
    return job


def run_faulty(folder, script, *args, ranks=2, **options):
    """The one finding of a job that is checked on every step."""
    job = run_job(folder / "faulty", script, *args, ranks=ranks, env=EVERY_STEP, **options)
    assert len(job.findings()) == 1, [finding.message for finding in job.findings()]
    return job, job.findings()[0]


def named(finding):
    return finding.kind, finding.ranks, finding.step, finding.tensor


def saved(job):
    """(path within the job's folder, step, verdict) of each save."""
    return [
        (save.path.removeprefix(f"{job.folder}/"), save.step, save.verdict) for save in list_saves(job.run)
    ]


def config(job, framework):
    return [info for info in job.records(FrameworkInfo) if info.name == framework][-1].config


def mesh(job, rank):
    return {name: (axis.rank, axis.size) for name, axis in job.records(RankInfo, rank)[-1].mesh.items()}


def table(job, scope, step, rank):
    """Name -> (description, statistics) of what the rank measured."""
    infos = [info for names in job.records(TensorNames, rank) for info in names.tensors]
    tables = [each for each in job.records(TensorTable, rank) if (each.scope, each.step) == (scope, step)]
    rows = [pair for each in tables for pair in zip(each.ids, each.stats, strict=True)]
    return {infos[tensor_id].name: (infos[tensor_id], stats) for tensor_id, stats in rows}


def replica_groups(job, rank):
    weights = table(job, "weight_before", 0, rank)
    return {name: info.replicas and info.replicas.name for name, (info, _) in weights.items()}


def joined_norms(job, scope, step, ranks):
    """The norm of each whole tensor, from these ranks' shards of it."""
    squares = {}
    for rank in ranks:
        for name, (_, stats) in table(job, scope, step, rank).items():
            squares[name] = squares.get(name, 0) + float(stats["norm"]) ** 2
    return {name: total**0.5 for name, total in squares.items()}
