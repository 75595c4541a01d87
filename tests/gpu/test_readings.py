"""What is read from a real GPU and its driver: times, health, and the commands that test it."""

import json

from gpu.jobs import FOR_COMMANDS, NEEDS_GPU, VISIBLE, needs_real, run_on_gpu
from rankwatch.schema.hardware import GpuHealth, RankGpu
from rankwatch.schema.integrity import CanaryResult
from rankwatch.schema.layers import LayerProfile
from rankwatch.schema.records import Reading
from rankwatch.schema.steps import StepRecord
from rig import cli
from rig.jobs import clean_env

pytestmark = NEEDS_GPU

SLOW_BLOCK = """
    model, called, optimizer = set_up()
    forward = model.blocks[1].forward
    model.blocks[1].forward = lambda x: busy(0.1) or forward(x)
    for step in range(10):
        train_step(called, optimizer, *batch(step)).item()
"""


def test_phases_take_the_gpus_time_and_not_the_hosts(tmp_path):
    """The host spends the step waiting in `item`, between steps."""
    seconds = run_on_gpu(tmp_path, SLOW_BLOCK).records(StepRecord)[5].seconds

    assert seconds["forward"] >= 0.1 > seconds["data"]


def test_the_layer_profile_takes_the_gpus_time(tmp_path):
    job = run_on_gpu(tmp_path, SLOW_BLOCK, env={"RANKWATCH_PROFILE": 1})

    quick, slow = job.records(LayerProfile)[-1].chunks[0].body
    assert slow.forward_s >= 0.1 > quick.forward_s


@needs_real("NVML")
def test_the_rank_is_tied_to_its_gpu_whose_health_is_read(tmp_path):
    job = run_on_gpu(tmp_path, SLOW_BLOCK)

    assert {health.uuid for health in job.records(GpuHealth)} == {job.records(RankGpu)[0].uuid}
    readings = {reading.metric: reading.value for reading in job.records(Reading)}
    assert 0 < readings["hw.gpu.memory.usage"] < readings["hw.gpu.memory.limit"]
    assert 0 < readings["hw.temperature"] < 110
    assert 0 < readings["hw.power"] < 2000
    assert {(each.dtype, each.wrong) for each in job.records(CanaryResult)} == {
        (dtype, None) for dtype in ("float32", "bfloat16", "float16")
    }


def test_doctor_reports_the_triton_kernel(tmp_path):
    done = cli("doctor", env=clean_env(**VISIBLE, **FOR_COMMANDS), cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "the Triton kernel, which passed its check" in " ".join(done.stdout.split())


@needs_real("caching allocator")
def test_preflight_passes_on_a_healthy_gpu(tmp_path):
    done = cli("preflight", "--json", env=clean_env(**VISIBLE), cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    passed = {
        check["name"]
        for check in json.loads(done.stdout)["checks"]
        if (check["device"], check["status"]) == ("cuda:0", "pass")
    }
    assert passed >= {"matmul float32", "matmul bfloat16", "matmul float16", "memory", "copy to host"}
