"""Readings of this machine, and of GPUs through NVIDIA's own binding on a stand-in for its library."""

import ctypes
import os
import subprocess
from pathlib import Path

import psutil
import pynvml
import pytest

from rankwatch.schema.hardware import GpuHealth, GpuUnwatched, Headroom, RankGpu
from rankwatch.schema.liveness import RankEnd
from rankwatch.schema.records import RankInfo, Reading, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.settings.load import load_settings
from rankwatch_agent.node.watcher import WatchContext
from rankwatch_agent.node.watchers import gpus, host
from rankwatch_agent.node.watchers.gpus import Gpus
from rig.simulated_job import SimulatedJob

GIB = 2**30
INFO = RankInfo(instance_id="a", host="n0", pid=os.getpid(), process_start_ns=0)


def source(rank):
    return Source("run", 0, rank, "n0")


def context(folder):
    return WatchContext(load_settings({}), source(None), folder)


def values(found, rank):
    return {
        (record.metric, *list(record.attributes.values())[-1:]): record.value
        for origin, record in found
        if isinstance(record, Reading) and origin.rank == rank
    }


class Node:
    """Rank 0 is on GPU 1, by the driver's list of processes, and rank 1 says that it is on GPU 2."""

    def __init__(self, library, folder):
        self._library = library
        self._job = SimulatedJob(2)
        self.set(pid=os.getpid(), xid=0, uncorrected=2, throttles=0, lost=0)
        self.watcher = Gpus(context(folder))
        self.watcher.observe(source(0), INFO)
        self.watcher.observe(source(1), RankGpu(uuid="GPU-2"))

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_ulonglong.in_dll(self._library, name).value = value

    def findings_after(self, **variables):
        self.set(**variables)
        for origin, record in self.watcher.poll():
            self._job.tell({origin.rank: record})
        return [(found.severity, found.ranks, found.evidence["events"]) for found in self._job.wait(10)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nvml") / "fake.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("fake_nvml.c")], check=True
    )
    return ctypes.CDLL(str(path))


@pytest.fixture
def node(library, tmp_path, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(gpus, "_READING_S", 0)
    return Node(library, tmp_path)


def test_each_gpus_readings_go_to_the_rank_on_it(node):
    node.set(throttles=pynvml.nvmlClocksEventReasonSwPowerCap)
    found = list(node.watcher.finish())

    assert values(found, rank=0) == {
        ("hw.gpu.utilization", "gpu"): 0.87,
        ("hw.gpu.memory.usage", "gpu"): 50,
        ("hw.gpu.memory.limit", "gpu"): 80,
        ("hw.power", "gpu"): 612.5,
        ("hw.temperature", "gpu"): 71,
        ("hw.errors", "corrected"): 9,
        ("hw.errors", "uncorrected"): 2,
        ("hw.errors", "xid"): 0,
        ("rankwatch.gpu.throttled", "power_cap"): 1,
        ("rankwatch.gpu.throttled", "thermal"): 0,
        ("rankwatch.gpu.throttled", "power_brake"): 0,
        ("rankwatch.gpu.throttled", "slowdown"): 0,
    }
    assert ("hw.errors", "corrected") not in values(found, rank=1)
    assert {(origin.rank, each.uuid) for origin, each in found if isinstance(each, GpuHealth)} == {
        (0, "GPU-1"),
        (1, "GPU-2"),
    }


def test_old_counts_the_power_cap_and_a_brief_throttle_stay_quiet(node):
    hot, capped = pynvml.nvmlClocksEventReasonSwThermalSlowdown, pynvml.nvmlClocksEventReasonSwPowerCap
    for throttles in (capped, capped, capped, hot, hot, 0, hot, hot):
        assert node.findings_after(throttles=throttles, xid=45) == []

    assert node.findings_after() == node.findings_after() == [("warning", [0], ["throttled"])]


def test_a_failing_gpu_is_one_finding_however_it_shows(node):
    first = node.findings_after(uncorrected=3, xid=48)

    assert first == [("critical", [0], ["uncorrected", "xid 48"])]
    assert node.findings_after(xid=79, lost=1) == first


@pytest.mark.parametrize(
    ("fault", "expected"),
    [({"lost": 1}, ("critical", [0], ["lost"])), ({"xid": 31}, ("warning", [0], ["xid 31"]))],
)
def test_a_lost_gpu_is_critical_and_a_programs_xid_is_a_warning(node, fault, expected):
    assert node.findings_after(**fault) == [expected]


def test_an_xid_is_read_between_readings_and_explains_the_crash_that_follows(node, monkeypatch):
    monkeypatch.setattr(gpus, "_READING_S", 1000)
    assert node.findings_after() == []
    assert node.findings_after(xid=79) == [("critical", [0], ["xid 79"])]

    node._job.tell({0: RankEnd(cause="signal", detail="SIGABRT", step=1, time_ns=1, last_progress_ns=1)})
    node._job.wait(20)
    (finding,) = node._job.finish()
    assert [symptom["kind"] for symptom in finding.evidence["symptoms"]] == ["rank_failure"]


def test_a_mig_device_is_watched_through_its_gpu_and_an_unknown_one_is_told_of(node):
    node.watcher.observe(source(3), RankGpu(uuid="GPU-part"))
    node.watcher.observe(source(2), RankGpu(uuid="GPU-other"))
    found = list(node.watcher.poll())

    assert (3, "GPU-2") in {(origin.rank, each.uuid) for origin, each in found if isinstance(each, GpuHealth)}
    assert (source(2), GpuUnwatched("NVML does not list GPU-other")) in found


def test_no_driver_is_told_of_only_where_a_rank_has_a_gpu(tmp_path, monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", missing)
    watcher = Gpus(context(tmp_path))
    watcher.observe(source(0), INFO)

    assert list(watcher.poll()) == []

    job = SimulatedJob(2)
    for uuid in ("GPU-1", "GPU-2"):
        watcher.observe(source(0), RankGpu(uuid=uuid))
    for origin, record in watcher.finish():
        job.tell({origin.rank: record})
    (finding,) = job.finish()
    assert (finding.severity, finding.evidence["rule"]) == ("info", "unwatched")
    assert "NVML did not start" in finding.message


def test_this_machine_and_process_are_read(tmp_path):
    watcher = host.Host(context(tmp_path))
    watcher.observe(source(0), INFO)
    found = [*watcher.poll(), *watcher.finish()]
    whole, process = values(found, rank=None), values(found, rank=0)

    assert (
        whole["system.memory.usage", "used"] + whole["system.memory.usage", "free"]
        == psutil.virtual_memory().total
    )
    assert 0 <= whole["system.cpu.utilization",] <= 1
    assert {("system.network.io", "receive"), ("system.filesystem.usage", "free")} <= whole.keys()
    assert process["process.memory.usage",] == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert {each.resource for _, each in found if isinstance(each, Headroom)} == {
        "disk",
        "memory",
        "shared memory",
    }


def test_a_read_only_image_is_not_low_on_disk(tmp_path, monkeypatch):
    full_image = os.statvfs_result((4096, 4096, 1000, 0, 0, 10, 0, 0, os.ST_RDONLY, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: full_image)
    found = host.Host(context(tmp_path)).poll()

    assert {each.resource for _, each in found if isinstance(each, Headroom)} == {"memory", "shared memory"}


@pytest.mark.parametrize(
    ("line", "folder", "files", "prefix"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), ""),
        ("4:memory:/job/step", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_a_schedulers_memory_limit_counts_and_page_cache_is_free(
    tmp_path, monkeypatch, line, folder, files, prefix
):
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    host.OWN_CGROUPS.write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / folder / "step").mkdir(parents=True)
    contents = {
        "step/memory.max": "max",
        files[0]: 1000,
        files[1]: 990,
        "memory.stat": f"{prefix}inactive_file 200",
    }
    for name, content in contents.items():
        (tmp_path / folder / name).write_text(f"{content}\n")

    assert [(each.free_bytes, each.total_bytes) for each in host.cgroup_headroom()] == [(210, 1000)]


@pytest.mark.parametrize(
    ("resource", "total", "enough", "low"),
    [
        ("disk", 100_000 * GIB, 500 * GIB, 10 * GIB),
        ("memory", 100 * GIB, 4 * GIB, 2 * GIB),
        ("shared memory", 64 << 20, 60 << 20, 1 << 20),
    ],
)
def test_low_space_is_reported_once(resource, total, enough, low):
    job = SimulatedJob(1)
    job.tell({0: StepRecord(step=0, start_ns=0, end_ns=1)})
    counts = []
    for free in (enough, low, low // 2):
        job.tell({None: Headroom(resource=resource, free_bytes=free, total_bytes=total)})
        counts.append(len(job.wait(10)))

    assert counts == [0, 1, 1]
    assert f"is low on {resource}" in job.engine.findings[0].message
