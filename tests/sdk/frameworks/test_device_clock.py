"""Phase times from device events, in a real job on a pretended device whose clock the script moves."""

import pytest

from rankwatch.schema.steps import StepRecord
from rig.jobs import run_job

SCRIPT = """
    import threading, types
    import torch
    from rig.training import batch, set_up
    from rankwatch import startup
    from rankwatch.frameworks.torch import device_clock

    device = types.SimpleNamespace(type="pretended", now_ms=0, caught_up=False, capturing=False, questions=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            assert not device.capturing
            self.ms, device.questions = device.now_ms, 0

        def query(self):
            # The training thread may ask whether the device is behind, and must not wait for it.
            device.questions += threading.current_thread() is threading.main_thread()
            assert device.questions < 30 or device.caught_up
            return device.caught_up

        def elapsed_time(self, end):
            assert device.caught_up
            return end.ms - self.ms

    def work(ms):
        device.now_ms += ms

    class Optimizer(torch.optim.SGD):
        def step(self):
            work(200)

    torch.pretended = types.SimpleNamespace(Event=Event)
    device_clock.capturing = lambda: device.capturing
    model, _, idle_optimizer = set_up()
    optimizer = Optimizer(model.parameters())
    model.stem.register_forward_hook(lambda *_: work(300))
    model.head.weight.register_hook(lambda _: work(500))
    device_clock.device_clock(startup.session()).follow(device)
    for step in range(5):
        work(100)
        for micro_batch in range(2):
            device.capturing = (step, micro_batch) == (3, 1)
            model(batch(step)[0]).sum().backward()
            device.capturing = False
        optimizer.step()
    device.caught_up = True
"""


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("job"), SCRIPT).records(StepRecord)


@pytest.mark.parametrize("number", [0, 1, 2, 4])
def test_times_are_the_devices_and_are_read_late(steps, number):
    """The idle optimizer makes step 0 end late, after the phases of step 1 have been recorded."""
    step = steps[number]
    # The first step begins with its first phase.
    data_ms = 100 if number else 0
    expected = {"data": data_ms / 1000, "forward": 0.6, "backward": 1.0, "optimizer": 0.2}
    assert {name: step.seconds[name] for name in expected} == pytest.approx(expected)
    assert step.end_ns - step.start_ns == (data_ms + 1800) * 10**6
    assert [(name, (end - start) // 10**6) for name, start, end in step.phases] == [
        ("data", data_ms),
        *[("forward", 300), ("backward", 500)] * 2,
        ("optimizer", 200),
    ]


def test_the_time_to_the_local_gradient_is_the_devices(steps):
    assert steps[2].local_seconds == pytest.approx(1.7)


def test_a_step_with_a_graph_capture_keeps_the_hosts_times(steps):
    assert steps[3].seconds["optimizer"] != pytest.approx(0.2)
    assert steps[3].end_ns == steps[4].start_ns
