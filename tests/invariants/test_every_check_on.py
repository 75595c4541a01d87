"""The invariants, with every monitor on and every layer replayed on every step."""

import pytest

from rankwatch.schema.records import Coverage
from rig import run_job
from rig.mock_agent import MockAgent

EVERYTHING = {"RANKWATCH_MONITORS": "all", "RANKWATCH_INTERVAL": 1, "RANKWATCH_REPLAY_PERCENT": 100}


def on_and_off(folder, script, *args, ranks=1):
    """Returns what the watched job covered, once it has shown to be the same as the unwatched one."""
    off = run_job(folder / "off", script, *args, ranks=ranks, env={"RANKWATCH": None})
    with MockAgent() as agent:
        on = run_job(
            folder / "on", script, *args, ranks=ranks, env={"RANKWATCH_AGENT": agent.address, **EVERYTHING}
        )
    assert [on.result(rank) for rank in range(ranks)] == [off.result(rank) for rank in range(ranks)]
    assert len(on.stderr.splitlines()) == len(off.stderr.splitlines()), on.stderr
    return on.result(), agent.records(Coverage)[-1]


def test_training_is_bit_identical_and_nothing_stays_on_the_model(tmp_path):
    script = """
        import copy, gc, pickle, weakref
        from torch.utils.checkpoint import checkpoint
        from rig.training import *

        class Mixed(Net):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(4, 48)
                self.noisy = nn.Sequential(
                    nn.Unflatten(1, (3, 16)), nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3),
                    nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Flatten(),
                )

            def forward(self, x):
                x = self.noisy(self.stem(x) + self.table(torch.randint(4, (len(x),))))
                x = checkpoint(self.blocks[0], x, use_reentrant=False)
                return self.head(checkpoint(self.blocks[1], x, use_reentrant=True))

        def train():
            model = Mixed()
            called = nn.parallel.DistributedDataParallel(model)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
            for step in range(6):
                optimizer.zero_grad()
                with torch.autocast("cpu", enabled=step % 2 == 0):
                    loss = called(batch(step)[0]).float().square().mean()
                assert b"rankwatch" not in pickle.dumps(copy.deepcopy(model))
                loss.backward()
                dist.all_reduce(loss.detach())
                optimizer.step()
            buffers = [each.tolist() for each in model.buffers()]
            return weights_hash(model), buffers, weakref.ref(model.head.weight)

        torch.manual_seed(0)
        dist.init_process_group("gloo")
        *trained, weight = train()
        gc.collect()
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        finish(trained=trained, freed=weight() is None, random=torch.rand(1).item(), collectives=collectives)
    """
    result, coverage = on_and_off(tmp_path, script, ranks=2)

    assert result["freed"]
    assert coverage.checked["replayed layers"] == coverage.checked["the module monitor"] == 6
    assert coverage.checked["the cc monitor"] == 6
    assert coverage.checked["recomputed outputs"] == 5


SHARDED = """
    import sys
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from rig.training import *

    torch.manual_seed(0)
    dist.init_process_group("gloo")
    model = Net()
    if sys.argv[1] == "fully_shard":
        for part in (*model.blocks, model):
            fully_shard(part)
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.AdamW(model.parameters())
    losses = [train_step(model, optimizer, *batch(step)) for step in range(4)]
    finish(losses=losses, collectives=dist.group.WORLD._get_sequence_number_for_group())
"""


@pytest.mark.parametrize("how", ["fully_shard", "FullyShardedDataParallel"])
def test_full_sharding_is_monitored_and_replayed_with_no_added_collective(tmp_path, how):
    _, coverage = on_and_off(tmp_path, SHARDED, how, ranks=2)

    checks = ["replayed layers", "the weight_grad monitor, before reduction"]
    checks += [f"the {name} monitor" for name in ("module", "weight_grad", "param", "optimizer", "cc")]
    assert {check: coverage.checked.get(check) for check in checks} == dict.fromkeys(checks, 4)


COMPILED = """
    import sys
    from rig.training import *

    graphs = []
    def backend(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    def through(module, x):
        x = module(x)
        torch._dynamo.graph_break()
        return module(x)

    class WithHelper(Net):
        helper = staticmethod(torch.compile(through, backend=backend))

        def forward(self, x):
            return self.head(self.helper(self.blocks, self.stem(x)))

    how = sys.argv[1]
    torch.manual_seed(0)
    model = called = WithHelper() if how == "helper" else Net()
    if how == "model":
        called = torch.compile(model, backend=backend, fullgraph=True)
    elif how == "blocks":
        model.blocks[0] = torch.compile(model.blocks[0], backend=backend)
        model.blocks[1].compile(backend=backend)
    elif how == "step":
        train_step = torch.compile(train_step, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        train_step(called, optimizer, *batch(step))
        with torch.no_grad():
            called(batch(step)[0])
    finish(graphs=graphs, weights=weights_hash(model))
"""


@pytest.mark.parametrize(
    ("how", "not_covered"),
    [
        ("model", "the modules inside Net"),
        ("blocks", "the modules inside blocks.1"),
        ("helper", "the activations of some modules"),
        ("step", "the module monitor"),
    ],
)
def test_the_compiler_builds_the_same_graphs_and_what_it_hides_is_reported(tmp_path, how, not_covered):
    result, coverage = on_and_off(tmp_path, COMPILED, how)

    assert result["graphs"]
    assert "compile" in coverage.skipped[not_covered]
    assert coverage.checked["the param monitor"] == coverage.checked["the weight_grad monitor"] == 4
