"""Whatever a job does to its tensors, each table is of those that it holds at that moment."""

import textwrap

import pytest

from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import GRADIENT, STATE_BEFORE, WEIGHT_BEFORE
from rig import run_job
from rig.other_frameworks import measured

# Each change comes before a step of its own, after one in which the catalogue was in use.
CHANGES = {
    "a parameter replaced": "swap(model[0], nn.Parameter(torch.randn(8, 8)), registered=True)",
    "a parameter replaced unseen": "swap(model[0], nn.Parameter(torch.randn(8, 8)), registered=False)",
    "other memory": "model[0].weight.data = torch.randn(8, 8)",
    "a transposed layout": "model[0].weight.data = torch.randn(8, 8).T",
    "loaded state": "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "state thrown away": "optimizer.state.pop(model[0].bias)",
    "a frozen layer": "model[0].bias.requires_grad_(False)",
    "a thawed layer": "model[0].bias.requires_grad_(True)",
    "a smaller tensor": "model.spare.data = torch.ones(3)",
    "a new layer": "optimizer.add_param_group({'params': model.append(nn.Linear(8, 8))[-1].parameters()})",
    "a lazy layer": "model.append(nn.LazyLinear(8))",
    "a cast": "model.double(); optimizer.load_state_dict(optimizer.state_dict())",
}

SCRIPT = """
    import copy, gc, weakref
    from rig.training import *
    from rankwatch import tensor_stats
    from rankwatch.tensors import catalogue

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.spare = nn.Parameter(torch.ones(1 << 20))
    optimizer = torch.optim.AdamW(model.parameters())

    def swap(layer, new, registered):
        held = optimizer.param_groups[0]["params"]
        at = next(at for at, each in enumerate(held) if each is layer.weight)
        optimizer.state.pop(held[at])
        held[at] = new
        setattr(layer, "weight", new) if registered else layer._parameters.update(weight=new)

    listings, read = [], catalogue.read
    catalogue.read = lambda watched: listings.append(len(expected)) or read(watched)
    expected = []

    def norm(tensor):
        return tensor.detach().double().norm().item()

    def step():
        model.zero_grad()
        inputs = torch.randn(4, 8, dtype=model[0].weight.dtype)
        # The slice is a new module on every step, as in Hugging Face's models.
        for layer in nn.ModuleList(model)[:]:
            inputs = layer(inputs)
        inputs.square().mean().backward()
        named = dict(model.named_parameters())
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        applied = {name: each.grad for name, each in named.items()
                   if each.grad is not None and id(each) in held}
        state = {f"{name}:{key}": value for name, each in named.items()
                 for key, value in optimizer.state.get(each, {}).items()}
        tables = (named, applied, state)
        expected.append([{name: norm(each) for name, each in table.items()} for table in tables])
        optimizer.step()

    for change in ["", "", *CHANGES.values()]:
        exec(change)
        step()
        step()
    # FSDP frees memory like this, and leaves the shape as it was.
    model.spare.untyped_storage().resize_(0)
    model[0](torch.randn(4, 8).double()).sum().backward()
    optimizer.step()
    alive = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    finish(expected=expected, listings=listings, freed=alive() is None)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    script = f"CHANGES = {CHANGES!r}\n{textwrap.dedent(SCRIPT)}"
    return run_job(tmp_path_factory.mktemp("job"), script, env={"RANKWATCH_INTERVAL": 1})


@pytest.mark.parametrize("change", CHANGES)
def test_tables_follow(job, change):
    first = 4 + 2 * list(CHANGES).index(change)
    for step in (first, first + 1):
        tables = measured(job, step)
        for scope, expected in zip(
            (WEIGHT_BEFORE, GRADIENT, STATE_BEFORE), job.result()["expected"][step], strict=True
        ):
            assert {name: row["norm"] for name, row in tables[scope].items()} == pytest.approx(expected)


def test_freed_memory_is_left_out_and_no_change_is_an_alarm(job):
    last = job.records(StepRecord)[-1].step
    assert measured(job, last - 1)[WEIGHT_BEFORE].keys() - measured(job, last)[WEIGHT_BEFORE].keys() == {
        "spare"
    }
    assert [found for found in job.alarms() if found.severity == "critical"] == []


def test_a_step_without_changes_lists_nothing_and_nothing_is_kept_alive(job):
    assert not {2, 3, 4} & set(job.result()["listings"])
    assert job.result()["freed"]
