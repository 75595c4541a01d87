"""Megatron's own parser reads the layout that the planner writes."""

import json
import subprocess

import pytest

from rig import REPO, clean_env, cli

READ_LAYOUT = """
import json, sys
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

layout = PipelineParallelLayerLayout(sys.argv[1], 4)
layout.validate_layer_layout(30, None)
print(json.dumps([[stage[chunk].count(LayerType.decoder) for stage in layout.layout] for chunk in range(2)]))
"""


@pytest.mark.frameworks
def test_megatron_builds_the_planned_layers():
    options = ["--stages", 4, "--micro-batches", 8, "--interleave", 2, "--json"]
    plan = json.loads(cli("balance", REPO / "examples/balance/layers.json", *options).stdout)
    command = [REPO / ".venvs/torch-frameworks/bin/python", "-c", READ_LAYOUT, plan["megatron"][3]]

    printed = subprocess.run(command, env=clean_env(), check=True, stdout=subprocess.PIPE, text=True).stdout

    assert json.loads(printed.splitlines()[-1]) == plan["layers"]
