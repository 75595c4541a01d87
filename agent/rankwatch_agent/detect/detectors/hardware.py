"""New errors of a GPU, lasting throttles, and a node that is running out of space."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from rankwatch.schema.findings import Finding, Severity
from rankwatch.schema.hardware import GpuHealth, GpuUnwatched, Headroom
from rankwatch.schema.records import Source
from rankwatch_agent.detect.detector import Detector
from rankwatch_agent.detect.job import Job, known

_GIB = 2**30
_DRAIN = "Take the node out of service, and resume from a checkpoint saved before this."
_WATCH = "Test the node with `rankwatch preflight` after this job."

# Those that mean a failed device. Others, such as 13, 31 and 43, usually follow a bug in a kernel.
_FATAL_XIDS = {
    48: "double-bit ECC error",
    64: "row remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    94: "contained ECC error",
    95: "uncontained ECC error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
}
# The driver cleaning up after a process that was killed.
_HARMLESS_XID = 45
# Running at the power cap is what a busy GPU does.
_THROTTLES = {"thermal": "heat", "power_brake": "the power supply's brake", "slowdown": "a hardware slowdown"}
_THROTTLED_READINGS = 3

# Resource -> (low below this share, and below these bytes too; advice).
_LOW = {
    "disk": (0.02, 20 * _GIB, "The next checkpoint may not fit: free some space."),
    "memory": (0.03, 8 * _GIB, "The kernel may kill a rank: look for a leak, or use fewer data workers."),
    "shared memory": (0.1, _GIB, "Data workers may die of a bus error: enlarge it, as with --shm-size."),
}


class _Event(NamedTuple):
    # Each is reported once for a GPU.
    name: str
    severity: Severity
    what: str
    advice: str


class Hardware(Detector):
    wants = (GpuHealth, GpuUnwatched, Headroom)
    spans_trainings = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._first: dict[str, GpuHealth] = {}
        self._throttled: Counter[str] = Counter()
        self._reported: set[Hashable] = set()

    def observe(self, source: Source, record: GpuHealth | GpuUnwatched | Headroom) -> Iterator[Finding]:
        if isinstance(record, GpuUnwatched):
            return self._unwatched(source, record)
        return self._space(source, record) if isinstance(record, Headroom) else self._gpu(source, record)

    def _step(self) -> int:
        """A finding without one would be taken for the cause of a failure days later."""
        return max((latest.step for latest in self.job.latest.values()), default=0)

    def _unwatched(self, source: Source, gpu: GpuUnwatched) -> Iterator[Finding]:
        if (source.node, "unwatched") not in self._reported:
            self._reported.add((source.node, "unwatched"))
            yield Finding(
                kind="hardware",
                severity="info",
                step=self._step(),
                message=(
                    f"XID events, ECC errors and throttling are not watched on {source.node}: {gpu.reason}."
                    " In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES."
                ),
                evidence={"rule": "unwatched", "node": source.node, "reason": gpu.reason},
            )

    def _gpu(self, source: Source, gpu: GpuHealth) -> Iterator[Finding]:
        events = [event for event in self._events(gpu) if (gpu.uuid, event.name) not in self._reported]
        self._reported.update((gpu.uuid, event.name) for event in events)
        # One fault shows in several ways, and a failed GPU goes on to show more.
        if not events or (gpu.uuid, "failed") in self._reported:
            return
        worst = max(events, key=lambda event: ("info", "warning", "critical").index(event.severity))
        if worst.severity == "critical":
            self._reported.add((gpu.uuid, "failed"))
        latest = self.job.latest.get(source.rank)
        whats = ", and ".join(dict.fromkeys(event.what for event in events))
        who = self.job.describe([source.rank])
        yield Finding(
            kind="hardware",
            severity=worst.severity,
            step=latest.step if latest else None,
            ranks=known(source.rank),
            message=f"{who}, GPU {gpu.index} ({gpu.uuid}) {whats}. {worst.advice}",
            evidence={
                "gpu": gpu.uuid,
                "model": gpu.model,
                "events": sorted({event.name for event in events}),
            },
        )

    def _events(self, gpu: GpuHealth) -> Iterator[_Event]:
        first = self._first.setdefault(gpu.uuid, gpu)
        if gpu.lost:
            yield _Event("lost", "critical", "can no longer be reached", _DRAIN)
        for xid in gpu.xids:
            if xid in _FATAL_XIDS:
                yield _Event(f"xid {xid}", "critical", f"reported XID {xid} ({_FATAL_XIDS[xid]})", _DRAIN)
            elif xid != _HARMLESS_XID:
                advice = "It can come from the program or the device: look it up in NVIDIA's XID catalogue."
                yield _Event(f"xid {xid}", "warning", f"reported XID {xid}", advice)
        if count := _rise(first.uncorrected_errors, gpu.uncorrected_errors):
            yield _Event("uncorrected", "critical", f"has new uncorrected ECC errors ({count})", _DRAIN)
        if gpu.remap_failed and not first.remap_failed:
            yield _Event("remap failed", "critical", "could not remap a bad memory row", _DRAIN)
        if count := _rise(first.remapped_rows, gpu.remapped_rows):
            yield _Event("remapped", "warning", f"has newly remapped memory rows ({count})", _WATCH)
        if count := _rise(first.corrected_errors, gpu.corrected_errors):
            yield _Event(
                "corrected", "info", f"has new corrected ECC errors ({count})", "No data was harmed."
            )
        causes = [cause for name, cause in _THROTTLES.items() if name in gpu.throttles]
        self._throttled[gpu.uuid] = self._throttled[gpu.uuid] + 1 if causes else 0
        if self._throttled[gpu.uuid] >= _THROTTLED_READINGS:
            advice = "It slows the whole job: check the node's cooling and power."
            yield _Event("throttled", "warning", f"is throttled by {causes[0]}", advice)

    def _space(self, source: Source, space: Headroom) -> Iterator[Finding]:
        share, most_bytes, advice = _LOW[space.resource]
        low_bytes = min(share * space.total_bytes, most_bytes)
        key = (source.node, space.resource, space.where)
        if space.free_bytes > 2 * low_bytes:
            self._reported.discard(key)
        elif space.free_bytes < low_bytes and key not in self._reported:
            self._reported.add(key)
            where = f" ({space.where})" if space.where else ""
            yield Finding(
                kind="hardware",
                severity="warning",
                step=self._step(),
                message=(
                    f"{source.node} is low on {space.resource}{where}: {space.free_bytes / 2**20:,.0f} MiB"
                    f" of {space.total_bytes / 2**20:,.0f} MiB is free. {advice}"
                ),
                evidence={
                    "node": source.node,
                    "resource": space.resource,
                    "free_bytes": space.free_bytes,
                    "total_bytes": space.total_bytes,
                },
            )


def _rise(before: int | None, now: int | None) -> int:
    return 0 if before is None or now is None else max(now - before, 0)
