"""A rank's identity: from the live process group first, then from the innermost launcher."""

import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankwatch.identity.launchers import launcher_placement
from rankwatch.identity.live_placement import placed_by_runtime
from rankwatch.schema.records import RankInfo
from rankwatch_agent.store.run_folder import open_run
from rig import run_job, watched_env


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def place(placement):
    fields = ("source", "rank", "world_size", "local_rank", "local_world_size", "node_rank")
    return tuple(getattr(placement, field) for field in fields)


SRUN = """SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_NTASKS=20 SLURM_LOCALID=1 SLURM_NODEID=1
    SLURM_STEP_TASKS_PER_NODE=8(x2),4"""
SRUN_ONE_PER_NODE = """SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=0
    SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=1(x2)"""
SBATCH = "ENVIRONMENT=BATCH SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_NODEID=0"
TORCHRUN = "TORCHELASTIC_RUN_ID=none RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8 GROUP_RANK=1"
MPIRUN = """OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1
    OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_NODE_RANK=1 PMIX_RANK=5"""
AWS = "AWS_BATCH_JOB_ID=ab-12#2 AWS_BATCH_JOB_NODE_INDEX=2 AWS_BATCH_JOB_NUM_NODES=4 AWS_BATCH_JOB_ATTEMPT=1"
ALONE = ("single", 0, 1, 0, 1, None)

CASES = {
    "nothing": ("", ALONE),
    "torchrun": (TORCHRUN, ("torchrun", 11, 16, 3, 8, 1)),
    "torchrun inside srun": (f"{SRUN_ONE_PER_NODE} {TORCHRUN}", ("torchrun", 11, 16, 3, 8, 1)),
    "torchrun inside a pod": (f"JOB_COMPLETION_INDEX=1 {TORCHRUN}", ("torchrun", 11, 16, 3, 8, 1)),
    "srun": (SRUN, ("slurm", 9, 20, 1, 8, 1)),
    "srun on a smaller last node": (f"{SRUN} SLURM_PROCID=17 SLURM_NODEID=2", ("slurm", 17, 20, 1, 4, 2)),
    "srun with fewer tasks than the job": (f"{SRUN} SLURM_STEP_NUM_TASKS=16", ("slurm", 9, 16, 1, 8, 1)),
    "srun with only WORLD_SIZE exported": (f"{SRUN} WORLD_SIZE=20", ("environment", 9, 20, 1, 8, 1)),
    "srun with PMI": (f"{SRUN} PMI_RANK=9 PMI_SIZE=20", ("pmi", 9, 20, 1, 8, 1)),
    "a batch script without srun": (SBATCH, ALONE),
    "an interactive shell": (f"{SRUN} SLURM_PTY_PORT=4000", ALONE),
    "the shell of salloc": (f"{SRUN} SLURM_STEP_ID=4294967290", ALONE),
    "mpirun": (MPIRUN, ("open_mpi", 5, 8, 1, 4, None)),
    "mpirun inside a batch script": (f"{SBATCH} {MPIRUN}", ("open_mpi", 5, 8, 1, 4, None)),
    "mpirun whose daemons srun started": (f"{SRUN_ONE_PER_NODE} {MPIRUN}", ("open_mpi", 5, 8, 1, 4, None)),
    "MPICH": ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", ("pmi", 2, 4, 0, 2, None)),
    "PMIx alone": ("PMIX_RANK=2", ("pmi", 2, None, None, None, None)),
    "DeepSpeed": (
        "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=1",
        ("environment", 3, 4, 1, 2, 1),
    ),
    "Lightning": ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", ("environment", None, 2, 1, None, 0)),
    "Kubeflow": ("KUBERNETES_SERVICE_HOST=k RANK=2 WORLD_SIZE=3", ("environment", 2, 3, None, None, None)),
    "an indexed Job": ("KUBERNETES_SERVICE_HOST=k JOB_COMPLETION_INDEX=2", ("kubernetes", 2, None, 0, 1, 2)),
    "a lone pod": ("KUBERNETES_SERVICE_HOST=k", ALONE),
    "AWS Batch": (AWS, ("aws_batch", 2, 4, 0, 1, 2)),
    "AWS Batch on one node": ("AWS_BATCH_JOB_ID=ab-12", ALONE),
    "Ray Train": (
        "RAY_JOB_ID=01000000 RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 NODE_RANK=1",
        ("ray", 3, 4, 1, 2, 1),
    ),
    "an unreadable rank": ("RANK=${RANK} WORLD_SIZE=4", ("environment", None, 4, None, None, None)),
    "-1 for not distributed": ("RANK=-1 LOCAL_RANK=-1", ALONE),
}


@pytest.mark.parametrize(("environment", "expected"), CASES.values(), ids=CASES)
def test_the_innermost_launcher_places_the_process_and_unknown_is_not_zero(environment, expected):
    assert place(launcher_placement(variables(environment))) == expected


@pytest.mark.parametrize(
    ("environment", "job", "restarts"),
    [
        (TORCHRUN, None, 0),
        (f"{SRUN} SLURM_RESTART_COUNT=2", "slurm-77", 2),
        (f"{SRUN} SLURM_STEP_ID=3", r"slurm-77\.3", 0),
        (f"{SRUN_ONE_PER_NODE} {TORCHRUN} TORCHELASTIC_RESTART_COUNT=1", "slurm-77", 1),
        (f"{SRUN_ONE_PER_NODE} {TORCHRUN} TORCHELASTIC_RUN_ID=mine", "mine", 0),
        (SBATCH, "slurm-77-[0-9a-f]{6}", 0),
        (f"{SRUN} SLURM_PTY_PORT=4000", None, 0),
        (f"{AWS} AWS_BATCH_JOB_ATTEMPT=3", "aws-batch-ab-12-[0-9a-f]{6}", 2),
    ],
)
def test_a_requeued_job_keeps_its_name(environment, job, restarts):
    placement = launcher_placement(variables(environment))

    assert re.fullmatch(job, placement.job) if job else placement.job is None
    assert placement.restarts == restarts


def test_two_trainings_in_one_batch_script_are_two_runs(monkeypatch):
    def name(*argv):
        monkeypatch.setattr("sys.argv", list(argv))
        return launcher_placement(variables(SBATCH)).job

    assert name("train.py", "--lr=1") != name("train.py", "--lr=2")
    assert name("train.py", "--local-rank=0") == name("train.py", "--local-rank=1")


@pytest.mark.parametrize(
    ("environment", "rank", "world_size", "expected"),
    [
        (TORCHRUN, 11, 16, ("torchrun", 11, 16, 3, 8, 1)),
        (SRUN_ONE_PER_NODE, 11, 16, ("process_group", 11, 16, None, None, 1)),
        (CASES["Lightning"][0], 1, 2, ("process_group", 1, 2, 1, None, 0)),
        ("", 1, 2, ("process_group", 1, 2, None, None, None)),
        ("MASTER_ADDR=localhost", 1, 2, ("process_group", 1, 2, 1, 2, None)),
    ],
)
def test_the_process_group_overrules_the_launcher(monkeypatch, environment, rank, world_size, expected):
    monkeypatch.setenv("MASTER_ADDR", variables(environment).get("MASTER_ADDR", "node-a"))

    assert place(placed_by_runtime(launcher_placement(variables(environment)), rank, world_size)) == expected


NAMES = sorted({name for text, _ in CASES.values() for name in variables(text)})


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(NAMES), st.text("019(x),#- ²a", max_size=12) | st.integers().map(str)))
def test_any_values_give_numbers_that_can_be_stored(environment):
    assert all(number is None or 0 <= number < 2**63 for number in place(launcher_placement(environment))[1:])


SPAWNING = """
    import sys
    import torch.multiprocessing
    from rig.training import *

    def work(rank):
        if sys.argv[1] == "together":
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model, _, optimizer = set_up()
        train_step(model, optimizer, *batch(0))
        finish()

    workers = 2 if sys.argv[1] == "together" else 1
    torch.multiprocessing.start_processes(work, nprocs=workers, start_method="fork")
"""
ONE_TASK = variables("SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_NNODES=1")


def test_the_workers_of_one_slurm_task_take_their_ranks_from_the_process_group(tmp_path):
    job = run_job(tmp_path, SPAWNING, "together", env=ONE_TASK)

    infos = {source.rank: info for source, info in job.run.records(RankInfo)}
    assert {rank: (info.rank_source, info.world_size) for rank, info in infos.items()} == dict.fromkeys(
        [0, 1], ("process_group", 2)
    )
    assert infos[1].resource["slurm.job.id"] == "77"
    assert job.findings() == []


def test_a_worker_outside_any_process_group_does_not_take_its_parents_rank(tmp_path):
    job = run_job(tmp_path, SPAWNING, "apart", env=ONE_TASK)

    ((source, info),) = dict(job.run.records(RankInfo)).items()
    assert source.rank is None
    assert "dl.rank" not in info.resource


def test_two_processes_that_claim_one_rank_are_flagged(tmp_path):
    script = """
        import glob, time
        from rig.training import *

        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train_step(model, optimizer, *batch(0))
        open(f"trained-{os.getpid()}", "w").close()
        while len(glob.glob("trained-*")) < 2:
            time.sleep(0.01)
        train_step(model, optimizer, *batch(1))
    """
    unset = dict.fromkeys(["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"])
    job = run_job(tmp_path, script, ranks=2, env={**unset, **ONE_TASK, "SLURM_NTASKS": 2})

    assert job.run.name == "slurm-77"
    (finding,) = job.alarms()
    assert (finding.kind, finding.ranks) == ("config_drift", [0])
    assert [process["rank_source"] for process in finding.evidence["processes"]] == ["slurm", "slurm"]


@pytest.mark.frameworks
def test_the_ranks_of_a_real_mpirun_share_a_run_without_any_process_group(tmp_path):
    script = (
        "from rig.training import *; model, _, optimizer = set_up(); train_step(model, optimizer, *batch(0))"
    )
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    # No remote shell is needed, and its own messages stay on this host.
    local = ["--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo"]
    subprocess.run([*mpirun, *local, sys.executable, "-c", script], env=watched_env(tmp_path), check=True)

    (folder,) = (tmp_path / "runs").iterdir()
    infos = {source.rank: info for source, info in open_run(folder).records(RankInfo)}
    places = {rank: (info.rank_source, info.local_rank, info.world_size) for rank, info in infos.items()}
    assert places == {0: ("open_mpi", 0, 2), 1: ("open_mpi", 1, 2)}
