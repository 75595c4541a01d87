"""Which monitors collect, on which ranks and steps. The keys are those of msprobe's monitor_v2 file."""

import difflib
import fnmatch
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rankwatch.schema.monitors import CC, OPTIMIZER, PARAM, SCOPES, WEIGHT_GRAD
from rankwatch.schema.tensors import STATISTICS
from rankwatch.settings.setting import Setting, positive_integer, switch, text, whole_number

_COMMON_KEYS = ("enabled", "targets", "ops", "scopes")
_OWN_KEYS = {
    WEIGHT_GRAD: ("monitor_mbs_grad",),
    PARAM: ("param_distribution",),
    OPTIMIZER: ("mv_distribution",),
    CC: ("cc_codeline", "module_ranks"),
}
# msprobe needs these to count micro-batches and zeros, or to record what is always recorded here.
_NEEDLESS_KEYS = ("eps", "micro_batch_number", "grad_acc_steps", "cc_pre_hook", "cc_log_only")


@dataclass(frozen=True)
class Monitor:
    targets: tuple[str, ...] = ()
    statistics: tuple[str, ...] = STATISTICS
    per_micro_batch: bool = False
    # Empty means all of the monitor's.
    scopes: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()

    def matches(self, name: str) -> bool:
        """A target is part of the name, or a shell pattern for all of it. No targets means everything."""
        return not self.targets or any(
            target in name or fnmatch.fnmatchcase(name, target) for target in self.targets
        )


def _items(value: Any) -> list[Any]:
    """A list, one value, or text with commas."""
    if isinstance(value, str):
        return [word for part in value.strip().split(",") if (word := part.strip())]
    return value if isinstance(value, list) else [] if value is None else [value]


def _known(written: Any, known: Collection[str], what: str) -> str:
    word = str(written).strip().lower().replace("-", "_")
    if word not in known:
        (nearest,) = difflib.get_close_matches(word, known, n=1, cutoff=0)
        raise ValueError(f"unknown {what} {written!r}; the nearest known one is {nearest!r}")
    return word


def _whole_number(value: Any) -> int:
    if (number := whole_number(value)) is None or number < 0:
        raise ValueError("expected a whole number, 0 or more")
    return number


def _ranks(value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(_whole_number, _items(value.strip(" []") if isinstance(value, str) else value)))
    except ValueError:
        raise ValueError("expected a rank, or a list of ranks") from None


def _monitor(name: str, written: Any) -> Monitor | None:
    if not isinstance(written, dict):
        return Monitor() if written is None or switch(written) else None
    known = (*_COMMON_KEYS, *_OWN_KEYS.get(name, ()), *_NEEDLESS_KEYS)
    options = {_known(key, known, "key"): value for key, value in written.items() if value is not None}
    # msprobe writes a call site as "train.py[23]".
    sites = [re.sub(r"\[(\d+)\]$", r":\1", text(site)) for site in _items(options.get("cc_codeline"))]
    monitor = Monitor(
        targets=(*map(text, _items(options.get("targets"))), *(site.rpartition("/")[2] for site in sites)),
        statistics=tuple(_known(op, STATISTICS, "op") for op in _items(options.get("ops"))) or STATISTICS,
        per_micro_batch=switch(options.get("monitor_mbs_grad", False)),
        scopes=tuple(_known(scope, SCOPES[name], "scope") for scope in _items(options.get("scopes"))),
        ranks=_ranks(options.get("module_ranks")),
    )
    switches = ("enabled", "param_distribution", "mv_distribution")
    return monitor if all(switch(options.get(key, True)) for key in switches) else None


def _monitors(value: Any) -> dict[str, Monitor]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if not isinstance(value, dict):
        names = [text(name) for name in _items(value)]
        value = dict.fromkeys(SCOPES if [name.lower() for name in names] == ["all"] else names)
    monitors = {}
    for written, options in value.items():
        name = _known(written, SCOPES, "monitor")
        try:
            if monitor := _monitor(name, options):
                monitors[name] = monitor
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return monitors


MONITORS: Setting[dict[str, Monitor]] = Setting(
    "monitors",
    _monitors,
    {},
    "Layer monitors to switch on: `all`, or some of `module`, `weight_grad`, `param`, `optimizer` and `cc`. "
    "In the file, or as JSON, each takes `enabled`, `targets`, `ops` and `scopes`.",
)
MONITORED_RANKS: Setting[tuple[int, ...]] = Setting(
    "rank", _ranks, (), "The ranks on which monitors collect. By default all."
)
START_STEP = Setting("start_step", _whole_number, 0, "The first step on which monitors collect.")
STOP_STEP: Setting[int | None] = Setting(
    "stop_step", _whole_number, None, "Monitors collect only on steps before this one."
)
STEP_INTERVAL = Setting("step_interval", positive_integer, 1, "Monitors collect on each Nth step.")
COLLECT_TIMES: Setting[int | None] = Setting(
    "collect_times", positive_integer, None, "Monitors stop after collecting on this many steps."
)
OUTPUT_DIR: Setting[str | None] = Setting(
    "output_dir", text, None, "A folder to which the monitors' figures are written as CSV while the job runs."
)
STEPS_PER_FILE: Setting[int | None] = Setting(
    "step_count_per_record", positive_integer, None, "Steps in one CSV file. By default all are in one."
)
