"""Which ranks and steps are monitored, under which names, and changing that while the job runs."""

import json

from rankwatch.schema.monitors import SCOPES
from rankwatch.schema.records import Coverage, Event
from rankwatch.schema.tensors import TensorNames, TensorTable
from rig import run_job
from rig.mock_agent import MockAgent


def collected(agent, scope):
    """Step -> the names in that scope."""
    names = [info.name for record in agent.records(TensorNames) for info in record.tensors]
    found = {}
    for table in agent.records(TensorTable):
        if table.scope == scope:
            found.setdefault(table.step, []).extend(names[each] for each in table.ids)
    return found


def watch(folder, script, **env):
    with MockAgent() as agent:
        return agent, run_job(folder, script, env={"RANKWATCH_AGENT": agent.address, **env})


HOOKS_SEEN = """
    from rig.training import *

    model, called, optimizer = set_up()
    plain_call, plain_reduce, touched = nn.Module.__call__, vars(dist.ProcessGroup)["allreduce"], set()

    def look(*_):
        hooks = model.head.weight._backward_hooks or model.head.weight._post_accumulate_grad_hooks
        wrapped = (nn.Module.__call__, vars(dist.ProcessGroup)["allreduce"]) != (plain_call, plain_reduce)
        if hooks or wrapped:
            touched.add(step)

    model.stem.register_forward_hook(look)
    model.stem.weight.register_hook(look)
    for step in range(12):
        train_step(called, optimizer, *batch(step))
    finish(touched=sorted(touched))
"""


def test_a_step_outside_the_window_is_not_touched_at_all(tmp_path):
    window = {"RANKWATCH_START_STEP": 3, "RANKWATCH_STEP_INTERVAL": 3, "RANKWATCH_STOP_STEP": 9}
    agent, job = watch(tmp_path, HOOKS_SEEN, RANKWATCH_MONITORS="all", RANKWATCH_INTERVAL=100, **window)

    assert list(collected(agent, "module_output")) == list(collected(agent, "update_ratio")) == [3, 6]
    # The first step is a checked one.
    assert job.result()["touched"] == [0, 3, 6]


def test_a_rank_outside_the_list_collects_nothing(tmp_path):
    agent, job = watch(
        tmp_path, HOOKS_SEEN, RANKWATCH_MONITORS="all", RANKWATCH_INTERVAL=100, RANKWATCH_RANK="1,2"
    )

    assert collected(agent, "parameter_before") == {}
    assert job.result()["touched"] == [0]


def test_chunks_get_virtual_stage_prefixes_and_targets_that_match_nothing_are_reported(tmp_path):
    script = """
        import rankwatch
        from rig.training import *

        chunks = [Block(8), Block(8)]
        optimizer = torch.optim.Adam([each for chunk in chunks for each in chunk.parameters()])
        rankwatch.watch(chunks, optimizer)
        chunks[1](chunks[0](batch(0)[0])).sum().backward()
        optimizer.step()
    """
    monitors = (
        '{"module": {"targets": ["fc"]}, "param": {"targets": ["vp1.fc"]}, "optimizer": {"targets": "mlp"}}'
    )
    agent, _ = watch(tmp_path, script, RANKWATCH_MONITORS=monitors)

    assert collected(agent, "module_output") == {0: ["vp0.fc:output0", "vp1.fc:output0"]}
    assert collected(agent, "parameter_after") == {0: ["vp1.fc.weight", "vp1.fc.bias"]}
    assert "matches its targets" in agent.records(Coverage)[-1].skipped["the optimizer monitor"]


def test_a_monitor_records_only_the_scopes_that_it_is_given(tmp_path):
    wanted = {"module": "module_output_gradient", "weight_grad": "gradient_reduced", "param": "update_ratio"}
    monitors = json.dumps({name: {"scopes": [scope]} for name, scope in wanted.items()})
    agent, _ = watch(tmp_path, HOOKS_SEEN, RANKWATCH_MONITORS=monitors)

    recorded = {table.scope for table in agent.records(TensorTable)}
    assert recorded & {scope for scopes in SCOPES.values() for scope in scopes} == set(wanted.values())


def test_the_update_ratio_of_a_model_too_large_to_copy_is_estimated_and_says_so(tmp_path):
    script = """
        from rig.training import *
        from rankwatch.frameworks.torch.probes.monitors import update_ratio

        update_ratio.MAX_COPIED_ELEMENTS = 10_000
        model = nn.Linear(256, 256, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        before = model.weight.detach().clone()
        train_step(model, optimizer, torch.randn(64, 256), torch.randn(64, 256))
        finish(ratio=((model.weight - before).norm() / before.norm()).item())
    """
    agent, job = watch(tmp_path, script, RANKWATCH_MONITORS="param")

    (table,) = [table for table in agent.records(TensorTable) if table.scope == "update_ratio"]
    assert table.stats["count"][0] <= 10_000
    assert abs(table.stats["norm"][0] / job.result()["ratio"] - 1) < 0.05
    assert "one element in 7" in agent.records(Coverage)[-1].skipped["exact update ratios"]


def test_the_config_file_is_read_again_and_a_broken_one_changes_nothing(tmp_path):
    script = """
        from pathlib import Path
        from rankwatch.safety import guard
        from rankwatch import startup
        from rig import wait_until
        from rig.training import *

        model, called, optimizer = set_up()
        session = startup.session()

        def train_until(condition):
            def step():
                session.exporter.flush_soon()
                train_step(called, optimizer, *batch(0))
                return condition()
            wait_until(step)

        train_step(called, optimizer, *batch(0))
        config = Path("watch.toml").absolute()
        os.chdir("/")
        config.write_text("interval = 1000\\nmonitors = [")
        train_until(lambda: guard._warned)
        config.write_text('interval = 1\\nmonitors = "param"\\ncollect_times = 2\\nrun_id = "new"')
        train_until(lambda: session.schedule.wanted == 1)
        first = session.step.number
        train_until(lambda: session.step.number == first + 4)
        finish(first=first)
    """
    (tmp_path / "watch.toml").write_text("interval = 1000")
    agent, job = watch(tmp_path, script, RANKWATCH_CONFIG="watch.toml")

    first = job.result()["first"]
    assert list(collected(agent, "parameter_before")) == [first, first + 1]
    assert list(collected(agent, "weight_before")) == [0, first + 1, first + 2, first + 3]
    (event,) = [event for event in agent.records(Event) if event.name == "rankwatch.config.reloaded"]
    assert event.attributes == {"changed": "monitors, collect_times, interval"}
    broken, needs_restart = job.stderr.splitlines()
    assert broken.endswith("the settings stay as they were")
    assert needs_restart.endswith("a change to run_id takes effect when the job starts again")
