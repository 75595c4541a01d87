"""Reads a process's placement from its launchers' variables. It asks no service."""

import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Mapping

from rankwatch.identity.placement import Placement
from rankwatch.schema.records import Attribute

SINGLE = "single"

_COORDINATES = ("rank", "world_size", "local_rank", "local_world_size", "node_rank")
_ATTRIBUTES = {
    "slurm.job.id": "SLURM_JOB_ID",
    "slurm.job.name": "SLURM_JOB_NAME",
    "slurm.job.account": "SLURM_JOB_ACCOUNT",
    "slurm.job.partition": "SLURM_JOB_PARTITION",
    "slurm.step.id": "SLURM_STEP_ID",
    "slurm.cluster.name": "SLURM_CLUSTER_NAME",
    "slurm.array.job.id": "SLURM_ARRAY_JOB_ID",
    "slurm.array.task.id": "SLURM_ARRAY_TASK_ID",
    "aws.batch.job.id": "AWS_BATCH_JOB_ID",
    "aws.batch.job.queue": "AWS_BATCH_JQ_NAME",
    "ray.job.id": "RAY_JOB_ID",
}
# SLURM numbers the batch script and an interactive shell from here up; srun's tasks have lower steps.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class _Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def text(self, *names: str) -> str | None:
        """The first that is set."""
        return next(filter(None, (self._environ.get(name, "").strip() for name in names)), None)

    def number(self, *names: str) -> int | None:
        values = (self.text(name) or "" for name in names)
        return next((int(value) for value in values if re.fullmatch("[0-9]{1,10}", value)), None)


def launcher_placement(environ: Mapping[str, str]) -> Placement:
    """From the innermost launcher. With none, the process is the only rank of its job."""
    variables = _Variables(environ)
    innermost_first = (_torchrun, _open_mpi, _pmi, _slurm, _aws_batch, _kubernetes)
    layers = [layer for read in innermost_first if (layer := read(variables))]
    placement = layers[0] if layers else _alone()
    for outer in layers[1:]:
        # One that counts the same processes, as srun does for a script that exports RANK, can fill gaps.
        if outer.source != SINGLE and agrees(placement, outer.rank, outer.world_size):
            gaps = {name: getattr(outer, name) for name in _COORDINATES if getattr(placement, name) is None}
            placement = dataclasses.replace(placement, **gaps)
    job = next((layer.job for layer in layers if layer.job), None)
    if _was_spawned() and not _torchrun(variables):
        # The variables describe the task that started this worker, and are the same for its siblings.
        job = None
        if placement.source != SINGLE:
            placement = dataclasses.replace(placement, rank=None, local_rank=None)
    attributes: dict[str, Attribute] = {
        key: value for key, name in _ATTRIBUTES.items() if (value := variables.text(name))
    }
    restarts = sum(layer.restarts for layer in layers)
    return dataclasses.replace(placement, job=job, restarts=restarts, attributes=attributes)


def agrees(placement: Placement, rank: int | None, world_size: int | None) -> bool:
    """Whether both know at least one of the two numbers, and neither contradicts the other."""
    pairs = [
        pair for pair in ((placement.rank, rank), (placement.world_size, world_size)) if None not in pair
    ]
    return bool(pairs) and all(ours == theirs for ours, theirs in pairs)


def _alone(job: str | None = None, restarts: int = 0) -> Placement:
    return Placement(
        SINGLE, rank=0, world_size=1, local_rank=0, local_world_size=1, job=job, restarts=restarts
    )


def _was_spawned() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _torchrun(variables: _Variables) -> Placement | None:
    """DeepSpeed's and Lightning's launchers, Kubeflow and Ray Train set the same variables."""
    if variables.number("RANK", "WORLD_SIZE", "LOCAL_RANK") is None:
        return None
    job = variables.text("TORCHELASTIC_RUN_ID")
    return Placement(
        source="torchrun" if job else "ray" if variables.text("RAY_JOB_ID") else "environment",
        rank=variables.number("RANK"),
        world_size=variables.number("WORLD_SIZE"),
        local_rank=variables.number("LOCAL_RANK"),
        local_world_size=variables.number("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
        node_rank=variables.number("GROUP_RANK", "NODE_RANK", "CROSS_RANK"),
        # torchrun sets the word "none" unless it was given --rdzv-id.
        job=None if job == "none" else job,
        restarts=variables.number("TORCHELASTIC_RESTART_COUNT") or 0,
    )


def _open_mpi(variables: _Variables) -> Placement | None:
    if (rank := variables.number("OMPI_COMM_WORLD_RANK")) is None:
        return None
    # OMPI_COMM_WORLD_NODE_RANK is a rank within the node, and not the node's number.
    return Placement(
        source="open_mpi",
        rank=rank,
        world_size=variables.number("OMPI_COMM_WORLD_SIZE"),
        local_rank=variables.number("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_world_size=variables.number("OMPI_COMM_WORLD_LOCAL_SIZE"),
    )


def _pmi(variables: _Variables) -> Placement | None:
    """MPICH, Intel MPI, MVAPICH and PMIx."""
    if (rank := variables.number("PMI_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK")) is None:
        return None
    return Placement(
        source="pmi",
        rank=rank,
        world_size=variables.number("PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
        local_rank=variables.number("MPI_LOCALRANKID", "PMI_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
        local_world_size=variables.number("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    )


def _slurm(variables: _Variables) -> Placement | None:
    rank, step = variables.number("SLURM_PROCID"), variables.number("SLURM_STEP_ID", "SLURM_STEPID")
    if rank is None:
        return None
    job_id, restarts = (
        variables.text("SLURM_JOB_ID", "SLURM_JOBID"),
        variables.number("SLURM_RESTART_COUNT") or 0,
    )
    # A shell's and a batch script's variables count the job's tasks, though only one process is running.
    if variables.text("SLURM_PTY_PORT") or (step or 0) >= _FIRST_SPECIAL_STEP:
        return None
    if step is None and variables.text("ENVIRONMENT") == "BATCH":
        return _alone(job_id and f"slurm-{job_id}-{_command_digest()}", restarts)
    node = variables.number("SLURM_NODEID")
    world_size = variables.number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    per_node = variables.text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    on_one_node = variables.number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == 1
    return Placement(
        source="slurm",
        rank=rank,
        world_size=world_size,
        local_rank=variables.number("SLURM_LOCALID"),
        local_world_size=world_size if on_one_node else _tasks_on_node(per_node or "", node or 0),
        node_rank=node,
        job=job_id and f"slurm-{job_id}" + (f".{step}" if step else ""),
        restarts=restarts,
    )


def _tasks_on_node(per_node: str, node: int) -> int | None:
    """From SLURM's notation: "8(x3),4" is eight tasks on each of three nodes, and four on the last."""
    runs = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", per_node)
    for tasks, repeats in runs:
        node -= int(repeats or 1)
        if node < 0 or len(runs) == 1:
            return int(tasks)
    return None


def _aws_batch(variables: _Variables) -> Placement | None:
    if (job_id := variables.text("AWS_BATCH_JOB_ID")) is None:
        return None
    # Each node of a multi-node job has "#" and its index after the job's id.
    job = f"aws-batch-{job_id.partition('#')[0].replace(':', '.')}-{_command_digest()}"
    restarts = max((variables.number("AWS_BATCH_JOB_ATTEMPT") or 1) - 1, 0)
    if (node := variables.number("AWS_BATCH_JOB_NODE_INDEX")) is None:
        return _alone(job, restarts)
    nodes = variables.number("AWS_BATCH_JOB_NUM_NODES")
    return Placement("aws_batch", node, nodes, 0, 1, node_rank=node, job=job, restarts=restarts)


def _kubernetes(variables: _Variables) -> Placement | None:
    """A pod of an indexed Job knows its index, but not how many pods there are."""
    if (index := variables.number("JOB_COMPLETION_INDEX")) is None:
        return None
    return Placement("kubernetes", rank=index, local_rank=0, local_world_size=1, node_rank=index)


def _command_digest() -> str:
    """Tells apart the trainings that one script of a scheduler runs."""
    words = [word for word in sys.argv if not re.match("--local[-_]rank=", word)]
    return hashlib.blake2b(os.fsencode("\0".join(words)), digest_size=3).hexdigest()
