"""Reads the node's CPU, memory, disks and network, and what each rank's process uses."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from rankwatch.schema import hardware
from rankwatch.schema.hardware import Headroom
from rankwatch.schema.records import RankInfo, Record, Source
from rankwatch_agent.node.watcher import WatchContext, Watcher
from rankwatch_agent.otlp.counters import reading

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_SHARED_MEMORY = "/dev/shm"
# For each version of cgroups: the files with the limit and the use, and the key of the page cache in it.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("memory.max", "memory.current", "")


class Host(Watcher):
    wants = (RankInfo,)
    period_s = 10.0

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._processes: dict[Source, psutil.Process] = {}
        self._folders = {str(context.run_dir)}
        self._is_first = True

    def observe(self, source: Source, record: RankInfo) -> None:
        with contextlib.suppress(psutil.Error):
            self._processes[source] = process = psutil.Process(record.pid)
            self._folders.add(process.cwd())

    def poll(self) -> Iterator[tuple[Source, Record]]:
        for record in (*self._load(), *self._space()):
            yield self.context.source, record
        for source, process in list(self._processes.items()):
            try:
                times, resident = process.cpu_times(), process.memory_info().rss
            except psutil.Error:
                del self._processes[source]
                continue
            yield source, reading(hardware.PROCESS_CPU, times.user + times.system)
            yield source, reading(hardware.PROCESS_MEMORY, resident)

    def _load(self) -> Iterator[Record]:
        # The share since the call before, so the first one means nothing.
        busy = psutil.cpu_percent() / 100
        if not self._is_first:
            yield reading(hardware.CPU_UTILIZATION, busy)
        self._is_first = False
        # Sandboxed containers lack the files behind these.
        with contextlib.suppress(OSError, NotImplementedError):
            if disks := psutil.disk_io_counters():
                yield reading(hardware.DISK_IO, disks.read_bytes, "read")
                yield reading(hardware.DISK_IO, disks.write_bytes, "write")
        with contextlib.suppress(OSError):
            cards = [card for name, card in psutil.net_io_counters(pernic=True).items() if name != "lo"]
            yield reading(hardware.NETWORK_IO, sum(card.bytes_recv for card in cards), "receive")
            yield reading(hardware.NETWORK_IO, sum(card.bytes_sent for card in cards), "transmit")

    def _space(self) -> Iterator[Record]:
        memory = psutil.virtual_memory()
        yield reading(hardware.MEMORY_USAGE, memory.total - memory.available, "used")
        yield reading(hardware.MEMORY_USAGE, memory.available, "free")
        whole = Headroom(resource="memory", free_bytes=memory.available, total_bytes=memory.total)
        yield min([whole, *cgroup_headroom()], key=lambda headroom: headroom.free_bytes)
        for mount in sorted({*map(_mount_point, self._folders), _SHARED_MEMORY}):
            with contextlib.suppress(OSError):
                total, used, free = shutil.disk_usage(mount)
                where = os.fsencode(mount).decode(errors="replace")
                yield reading(hardware.FILESYSTEM_USAGE, used, where, "used")
                yield reading(hardware.FILESYSTEM_USAGE, free, where, "free")
                if mount == _SHARED_MEMORY:
                    yield Headroom(resource="shared memory", free_bytes=free, total_bytes=total, where=where)
                # A container's image is read-only, and always full.
                elif not os.statvfs(mount).f_flag & os.ST_RDONLY:
                    yield Headroom(resource="disk", free_bytes=free, total_bytes=total, where=where)


def cgroup_headroom() -> Iterator[Headroom]:
    """For each memory limit on this process, which SLURM and Kubernetes set on a parent of its cgroup."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, usage_file, prefix = _V1 if controllers else _V2
        place = Path(own.lstrip("/"))
        for folder in (CGROUPS / controllers / level for level in (place, *place.parents)):
            # No limit reads "max", or has no file.
            with contextlib.suppress(OSError, ValueError):
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                free = max(limit - usage + cache, 0)
                yield Headroom(resource="memory", free_bytes=free, total_bytes=limit, where="cgroup")


def _mount_point(folder: str) -> str:
    path = Path(os.path.realpath(folder))
    return str(next(level for level in (path, *path.parents) if os.path.ismount(level)))
