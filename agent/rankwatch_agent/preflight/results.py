"""What preflight finds. `Report` is also the format of `--json`, of a baseline and of the history."""

from typing import Literal

import msgspec

FORMAT_VERSION = 1

Status = Literal["pass", "fail", "not_checked"]


class Device(msgspec.Struct, frozen=True):
    # As torch names it on its node.
    name: str
    # A GPU's UUID, which follows it to another slot.
    id: str
    model: str


class Check(msgspec.Struct, kw_only=True):
    name: str = ""
    status: Status
    detail: str
    node: str = ""
    host: str = ""
    device: str = ""
    device_id: str = ""
    model: str = ""
    # Times are comparable only where this, the name and the model are equal.
    workload: str = ""
    # The best time of the timed operation, and how far above it the median lay.
    seconds: float | None = None
    noise_seconds: float = 0.0
    # "wrong": the arithmetic or a copy gave other bits than it must.
    fault: Literal["wrong", "slow", "hung", "error"] | None = None
    # The references that the time was judged against.
    compared_with: list[str] = []

    @property
    def kind(self) -> str:
        return f"{self.name} | {self.model} | {self.workload}"

    @property
    def subject(self) -> str:
        return f"{self.node} {self.device}".strip()


class Report(msgspec.Struct, kw_only=True):
    format: int
    verdict: Status
    time_ns: int = 0
    # The hosts with a failed check.
    exclude: list[str] = []
    checks: list[Check]


def report_of(checks: list[Check], time_ns: int) -> Report:
    exclude = sorted({check.host for check in checks if check.status == "fail" and check.host})
    statuses = {check.status for check in checks}
    verdict: Status = "fail" if "fail" in statuses else "pass" if "pass" in statuses else "not_checked"
    return Report(format=FORMAT_VERSION, verdict=verdict, time_ns=time_ns, exclude=exclude, checks=checks)
