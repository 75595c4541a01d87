"""Jobs in the environments of JAX, TensorFlow and MindSpore, and what their tests ask of a run."""

from collections import defaultdict

from rankwatch.schema.checkpoints import CheckpointChecked
from rankwatch.schema.records import Coverage, Event, FrameworkInfo
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorNames, TensorTable
from rig.jobs import REPO, TESTS, run_job

OFF = {"RANKWATCH": None}
EVERY_STEP = {"RANKWATCH_INTERVAL": 1}
# Turns any finite float32 into a NaN when ORed in.
NAN_BITS = 0x7FC00000


def run_in(environment, folder, script, *args, imported=None, **options):
    """`script` is source text, or names a file in tests/frameworks/scripts.

    With `imported`, ranks are forked with these modules imported. A framework's healthy job starts cold,
    as a user's does, so that rankwatch sees the framework being imported.
    """
    path = TESTS / "frameworks" / "scripts" / script if script.endswith(".py") else script
    python = REPO / ".venvs" / environment / "bin" / "python"
    start = {"warm": (python, *imported), "torch": False} if imported else {"python": python}
    return run_job(folder, path, *args, **start, **options)


def damage(values, operator, mask):
    """Flips ("^") or sets ("|") bits in element 5 of a float32 array."""
    words = values.reshape(-1).view("uint32")
    words[5] = words[5] ^ int(mask) if operator == "^" else words[5] | int(mask)


def assert_quiet(job):
    assert job.alarms() == []
    assert [line for line in job.stderr.splitlines() if line.startswith("rankwatch:")] == []
    assert job.records(Coverage)[-1].disabled == {}


def config_of(job, framework, rank=0):
    return [info.config for info in job.records(FrameworkInfo, rank) if info.name == framework][-1]


def save_verdicts(job):
    """By the name of the file or folder."""
    checked = [record for _, record in job.run.records(CheckpointChecked) if record.operation == "save"]
    return {record.path.rpartition("/")[2]: record.verdict for record in checked}


def tensor_infos(job, rank=0):
    records = job.records(TensorNames, rank)
    return {record.first + at: info for record in records for at, info in enumerate(record.tensors)}


def measured(job, step, rank=0):
    """Scope -> name -> statistics."""
    infos, found = tensor_infos(job, rank), defaultdict(dict)
    for table in job.records(TensorTable, rank):
        if table.step == step:
            names = (infos[tensor_id].name for tensor_id in table.ids)
            found[table.scope].update(zip(names, table.stats, strict=True))
    return found


def steps_by_style(job):
    """The steps up to each event, with which a script closes one way of training."""
    steps, found = job.records(StepRecord), {}
    for event in job.records(Event):
        found[event.name] = [record for record in steps if record.step < event.step]
        steps = steps[len(found[event.name]) :]
    return found
