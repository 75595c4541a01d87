"""Plans faults, has a real job suffer them, and gives each episode's records to the agent's own engine."""

import copy
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.detection import mock_agent, rig
from rankwatch.schema.codec import PACKED_EVENT, unpack
from rankwatch.schema.findings import Finding
from rankwatch.schema.records import Coverage, Event, Record, Source
from rankwatch.schema.steps import StepRecord
from rankwatch.schema.tensors import TensorNames
from rankwatch.settings.load import load_settings
from rankwatch_agent.detect.engine import Engine

SCRIPT = Path(__file__).with_name("faulty_training.py")
RANKS = 3
BITS = {"float32": 32, "bfloat16": 16}
SITES = (
    "weight",
    "optimizer state",
    "recomputed activation",
    "other activation",
    "local gradient",
    "reduced gradient",
)
# Enough for the statistical detectors to have a history, and for recomputation to have agreed.
_WARM_UP_STEPS, _WARM_UP_CHECKS = 64, 6
# An episode goes on for this long after the first check that follows its fault.
_STEPS_AFTER_CHECK = 2

_Records = list[tuple[Source, Record]]


@dataclass(frozen=True)
class Fault:
    # None in an episode that has no fault, as a control.
    site: str | None
    bit: int
    rank: int
    step: int
    first_step: int
    last_step: int
    # Chooses the tensor and the element.
    draw: int


@dataclass(frozen=True)
class Result:
    dtype: str
    fault: Fault
    # The first warning or critical, and the steps from the fault until it was reported.
    alarm: Finding | None
    delay: int | None

    @property
    def names_the_rank(self) -> bool:
        return self.alarm is not None and self.alarm.ranks == [self.fault.rank]


def default_interval(folder: Path, steps: int) -> int:
    """What `auto` settles on for the campaign's model."""
    with mock_agent.MockAgent() as collector:
        job = _train(folder, collector, {"dtype": "float32", "warm_up": list(range(steps)), "faults": []}, {})
    return max(job.result(rank)["interval"] for rank in range(RANKS))


def run_campaign(
    folder: Path,
    dtype: str,
    strikes: Sequence[tuple[str | None, int]],
    interval: int,
    **env: object,
) -> list[Result]:
    """`strikes` are (site, bit). Each fault falls on a random rank, at a random place between two checks."""
    warm_up = _warm_up(interval)
    chance = random.Random(f"{dtype} {interval} {strikes}")
    faults = [_plan(site, bit, warm_up[-1], interval, chance) for site, bit in strikes]
    plan = {"dtype": dtype, "warm_up": warm_up, "faults": [asdict(fault) for fault in faults]}
    with mock_agent.MockAgent() as collector:
        job = _train(folder, collector, plan, {"RANKWATCH_INTERVAL": interval, **env})
        before, *episodes, _ = _episodes(collector)

    warmed_up = Engine(load_settings({"RANKWATCH_STRICT": "1"}))
    if alarm := next(_alarms(warmed_up, before), None):
        raise RuntimeError(f"a false alarm before any fault: {alarm[1].line()}")
    struck = [job.result(rank)["struck"] for rank in range(RANKS)]
    results = []
    for index, (fault, records) in enumerate(zip(faults, episodes, strict=True)):
        if fault.site and not struck[fault.rank][index]:
            raise RuntimeError(f"{fault} was never injected")
        step, finding = next(_alarms(copy.deepcopy(warmed_up), records), (None, None))
        results.append(Result(dtype, fault, finding, None if step is None else step - fault.step))
    return results


def _warm_up(interval: int) -> list[int]:
    """Of the steps between later checks, only the one that a check compares with is trained."""
    checks = range(0, _WARM_UP_CHECKS * interval, interval)
    return sorted({*range(_WARM_UP_STEPS), *checks, *(check - 1 for check in checks[1:])})


def _plan(site: str | None, bit: int, last_warm_step: int, interval: int, chance: random.Random) -> Fault:
    check = (last_warm_step // interval + 2) * interval
    step = check - chance.randrange(interval)
    # The vote on what a checked step's own update did comes at the next check.
    last_check = check + interval if step == check and site == "reduced gradient" else check
    return Fault(
        site,
        bit,
        chance.randrange(RANKS),
        step,
        step - 1,
        last_check + _STEPS_AFTER_CHECK,
        chance.getrandbits(40),
    )


def _train(folder: Path, collector: Any, plan: dict[str, Any], env: dict[str, object]) -> Any:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(plan))
    env = {"RANKWATCH_AGENT": collector.address, **env}
    return rig.Job(folder, SCRIPT, folder / "plan.json", ranks=RANKS, env=env).wait(timeout_s=7200)


def _episodes(collector: Any) -> list[Sequence[_Records]]:
    """For the warm-up and each episode, each rank's records. Names are known from the start."""
    parts: dict[int | None, list[_Records]] = defaultdict(lambda: [[]])
    batches = (unpack(log.body.bytes_value) for log in collector.logs() if log.event_name == PACKED_EVENT)
    # A request that timed out is sent again.
    for batch in {(batch.sender, batch.sequence): batch for batch in batches if batch.sequence}.values():
        own = parts[batch.source.rank]
        for record in batch.records:
            if isinstance(record, Coverage) and record.dropped_records:
                raise RuntimeError("records were dropped, so a miss would mean nothing")
            if isinstance(record, Event) and record.name == "episode":
                own.append([])
            elif isinstance(record, TensorNames) and len(own) > 1:
                own[0].insert(0, (batch.source, record))
            else:
                own[-1].append((batch.source, record))
    return list(zip(*parts.values(), strict=True))


def _alarms(engine: Engine, by_rank: Sequence[_Records]) -> Iterator[tuple[int, Finding]]:
    """Each with the step after which it was reported."""
    for step_of_each_rank in zip(*map(_steps, by_rank), strict=True):
        for source, record in itertools.chain(*step_of_each_rank):
            engine.observe(source, record, now_s=0.0)
        found = engine.tick(now_s=0.0)
        yield from ((engine.settled_step, finding) for finding in found if finding.severity != "info")


def _steps(records: _Records) -> Iterator[_Records]:
    start = 0
    for end, (_, record) in enumerate(records, 1):
        if isinstance(record, StepRecord):
            yield records[start:end]
            start = end
