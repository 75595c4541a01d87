"""A job that starts again is a new attempt of the same run, and all its ranks agree on which."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from rankwatch.frameworks.torch.process_group import _Store
from rankwatch.identity import attempt
from rankwatch.identity.placement import Placement
from rankwatch.schema.steps import StepRecord
from rankwatch.settings.load import load_settings
from rig import run_job


@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (2, 1), (2, 2)])
def test_a_job_started_again_under_its_name_is_a_new_attempt(tmp_path, ranks, nodes):
    script = """
        from rig.training import *

        model, called, optimizer = set_up()
        for step in range(3):
            train_step(called, optimizer, *batch(step))
        import rankwatch
        rankwatch.findings()
        finish()
    """
    for _ in range(2):
        job = run_job(tmp_path, script, ranks=ranks, nodes=nodes, env={"RANKWATCH_RUN_ID": "again"})

    steps = Counter((source.attempt, source.rank) for source, _ in job.run.records(StepRecord))
    assert steps == {(attempt, rank): 3 for attempt in (0, 1) for rank in range(ranks)}


@pytest.mark.parametrize("store_outlives_restarts", [True, False])
def test_nodes_agree_though_torchrun_counted_the_restart_on_one_alone(
    tmp_path, monkeypatch, store_outlives_restarts
):
    store, agreed = _Store(dist.HashStore()), []
    for start, restarts_by_node in enumerate([(0, 0), (0, 1), (1, 1)]):
        store = store if store_outlives_restarts else _Store(dist.HashStore())
        process = SimpleNamespace(create_time=lambda born_s=100 * start: born_s)
        monkeypatch.setattr(attempt, "psutil", SimpleNamespace(Process=lambda process=process: process))
        monkeypatch.setattr(attempt, "time", SimpleNamespace(time=lambda now_s=100 * start + 10: now_s))
        for node, restarts in enumerate(restarts_by_node):
            placement = Placement("torchrun", node, 2, 0, 1, node, restarts=restarts)
            settings = load_settings({}, dir=str(tmp_path / f"disk-{node}"))
            agreed.append(attempt.agree_on_attempt("run", "run", placement, settings, store))

    assert agreed == [0, 0, 1, 1, 2, 2]
