"""Run folders are private, unless RANKWATCH_GROUP names who else may read them."""

import os
import stat

import pytest

from rankwatch.settings.load import load_settings
from rankwatch_agent.analysis.fleet.prune import prune
from rankwatch_agent.preflight.history import History
from rankwatch_agent.preflight.results import report_of
from rankwatch_agent.store import sharing
from rig import run_job
from rig.stored_runs import store_run

# Another than the one that new files get, where this user has another.
GROUP = 4242 if os.getuid() == 0 else max(os.getgroups(), key=lambda group: group != os.getgid())

STEP = """
import os, torch
os.umask(0o077)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4)).sum().backward()
optimizer.step()
"""


def access(path):
    return path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)


def test_the_group_can_read_a_run_its_summary_and_the_history_and_write_to_none(tmp_path):
    earlier = store_run(tmp_path / "runs/run")
    (earlier / "batch.pt").touch(0o600)
    assert access(earlier)[1] == 0o700 and access(earlier / "agent.0.sqlite")[1] == 0o600

    job = run_job(tmp_path, STEP, env={"RANKWATCH_GROUP": GROUP, "RANKWATCH_RUN_ID": "run"})

    files = [path for path in job.run.path.glob("[!.]*") if path.name != "batch.pt"]
    assert access(job.run.path) == (GROUP, 0o2750) and access(earlier / "batch.pt")[1] == 0o600
    assert len(files) >= 3 and set(map(access, files)) == {(GROUP, 0o640)}
    list(prune(job.runs, 0, undelivered=False, dry_run=False))
    assert list(map(access, (job.runs / ".fleet").iterdir())) == [(GROUP, 0o640)]
    (history := History(tmp_path, "node", GROUP)).add(report_of([], 1))
    assert access(history.path) == (GROUP, 0o640)


def test_a_group_that_is_not_the_users_leaves_the_run_private(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "chown", refuse)

    sharing.share_folder(tmp_path / "run", 4242)

    assert access(tmp_path / "run")[1] == 0o700 and "is not shared with group 4242" in caplog.text


@pytest.mark.parametrize("name", ["no such group", "-1", "4294967295"])
def test_an_unknown_group_is_refused(name):
    assert load_settings({"RANKWATCH_GROUP": name}).problems == [
        "RANKWATCH_GROUP: expected the name or number of a Unix group"
    ]
