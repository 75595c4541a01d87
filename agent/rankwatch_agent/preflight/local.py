"""The checks that one node makes alone."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from rankwatch_agent.preflight.results import Check, Device
from rankwatch_agent.preflight.worker import Call, Outcome, Worker

DTYPES = ("float32", "bfloat16", "float16")
ALL_REDUCE = "all-reduce in node"
# The most deadlines that one pass over the checks can use up.
STAGES = len(DTYPES) + 4


def as_check(name: str, outcome: Outcome) -> Check:
    if outcome.fault:
        return Check(name=name, status="fail", fault=outcome.fault, detail=outcome.detail)
    return replace(outcome.value, name=name)


def worst(checks: list[Check]) -> Check:
    """Of the ranks of one all-reduce. The others hang or lose their peer when one has an error."""
    order = ("wrong", "error", "hung", "slow", None)
    return min(checks, key=lambda check: (order.index(check.fault), -(check.seconds or 0)))


def whole_node(check: Check, devices: list[Device]) -> Check:
    models = ", ".join(sorted({device.model for device in devices}))
    return replace(check, model=models, device_id=",".join(sorted(device.id for device in devices)))


class LocalChecks:
    def __init__(self, worker: Worker, devices: list[Device], stress_s: float, timeout_s: float) -> None:
        self._worker = worker
        self._devices = devices
        self._stress_s = stress_s / len(DTYPES)
        self._timeout_s = timeout_s
        self._hung: set[str] = set()

    def run(self, wanted: Callable[[str], bool] = lambda name: True) -> list[Check]:
        """Each check runs on all devices at once, which also loads the node's power and cooling."""
        stages = {
            f"matmul {dtype}": self._each("checks.matmul", dtype=dtype, seconds=self._stress_s)
            for dtype in DTYPES
        }
        stages["memory"] = self._each("checks.memory")
        stages["copy to host"] = self._each("checks.copy", target="cpu")
        if len(self._devices) > 1:
            ring = zip(self._devices, [*self._devices[1:], self._devices[0]], strict=True)
            stages["copy to peer"] = {
                device: Call("checks.copy", {"device": device.name, "target": peer.name})
                for device, peer in ring
            }
        checks = [
            check for name, calls in stages.items() if wanted(name) for check in self._stage(name, calls)
        ]
        if wanted(ALL_REDUCE):
            checks.append(whole_node(self._all_reduce(), self._devices))
        return checks

    def _each(self, function: str, **arguments: object) -> dict[Device, Call]:
        return {device: Call(function, {"device": device.name, **arguments}) for device in self._devices}

    def _stage(self, name: str, calls: dict[Device, Call]) -> list[Check]:
        usable = [
            device
            for device, call in calls.items()
            if self._hung.isdisjoint((device.name, call.arguments.get("target")))
        ]
        outcomes = self._worker.run([calls[device] for device in usable], self._timeout_s)
        checks = dict.fromkeys(calls, _after_hang(name))
        checks.update(
            (device, as_check(name, outcome)) for device, outcome in zip(usable, outcomes, strict=True)
        )
        self._hung.update(device.name for device in usable if checks[device].fault == "hung")
        return [
            replace(check, device=device.name, device_id=device.id, model=device.model)
            for device, check in checks.items()
        ]

    def _all_reduce(self) -> Check:
        names = [device.name for device in self._devices]
        if self._hung:
            return _after_hang(ALL_REDUCE)
        if names == ["cpu"]:
            names *= 2
        if len(names) < 2:
            return Check(name=ALL_REDUCE, status="not_checked", detail="the node has one GPU")
        with tempfile.TemporaryDirectory() as folder:
            shared = {"size": len(names), "meeting": str(Path(folder, "store")), "timeout_s": self._timeout_s}
            calls = [
                Call("checks.all_reduce", {"device": name, "rank": rank, **shared})
                for rank, name in enumerate(names)
            ]
            return worst(
                [as_check(ALL_REDUCE, outcome) for outcome in self._worker.run(calls, self._timeout_s)]
            )


def _after_hang(name: str) -> Check:
    return Check(name=name, status="not_checked", detail="an earlier check hung")
