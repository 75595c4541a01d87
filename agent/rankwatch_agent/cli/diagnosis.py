"""The checks behind `rankwatch doctor`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from rankwatch.link import Link, Unreachable
from rankwatch.safety.scrub import scrub_text
from rankwatch.schema.discovery import module_names
from rankwatch.settings.core import AGENT, DIR, GATEWAY, TOKEN
from rankwatch.settings.load import Settings, load_settings
from rankwatch.settings.setting import declared
from rankwatch_agent.forward.destinations import configured_destinations, warnings_about
from rankwatch_agent.forward.transports import transport_for

_TRIAL_TIMEOUT_S = 180
_ANSWER_TIMEOUT_S = 5.0


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str


def diagnose() -> list[Check]:
    settings = load_settings()
    checks = [*_trial(), _frameworks(), _settings(settings), _run_folders(settings)]
    checks += [*_agents(settings), _backend(settings)]
    return [check._replace(detail=scrub_text(check.detail)) for check in checks]


def _trial() -> Iterator[Check]:
    """In a process of its own, as a job would start."""
    command = [sys.executable, "-m", "rankwatch_agent.children.doctor"]
    env = {**os.environ, "RANKWATCH": "1", "RANKWATCH_STRICT": "0"}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_TRIAL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        yield Check("start-up", "problem", f"importing torch took more than {_TRIAL_TIMEOUT_S} s")
        return
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        yield Check("start-up", "problem", f"a trial process failed: {cause}")
        return
    seen = json.loads(done.stdout.splitlines()[-1])
    if seen["disabled"]:
        yield Check(
            "start-up", "problem", "; ".join(f"{part}: {why}" for part, why in seen["disabled"].items())
        )
    elif seen["started"]:
        yield Check("start-up", "ok", f"RANKWATCH=1 switches it on in {sys.executable}")
    elif os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        yield Check("start-up", "problem", "OTEL_SDK_DISABLED=true switches it off")
    else:
        yield Check("start-up", "problem", "rankwatch.pth did not run: install into a site-packages folder")
    slower = any("slower" in line for line in seen["kernels"])
    yield Check("kernels", "note" if slower else "ok", "; ".join(seen["kernels"]))


def _frameworks() -> Check:
    distributions = metadata.packages_distributions()
    names = {
        name for package in module_names("rankwatch.frameworks") for name in distributions.get(package, ())
    }
    found = ", ".join(f"{name} {metadata.version(name)}" for name in sorted(names))
    return Check("frameworks", "ok" if found else "note", found or "none that rankwatch watches is installed")


def _settings(settings: Settings) -> Check:
    if settings.problems:
        return Check("settings", "problem", "; ".join(settings.problems))
    # Only plain values are shown: the others can hold credentials.
    given = [
        f"{declared()[key].variable}={value}"
        if key != TOKEN.key and isinstance(value, str | int | float)
        else key
        for key, value in settings.values.items()
    ]
    return Check("settings", "ok", ", ".join(given) or "all defaults")


def _run_folders(settings: Settings) -> Check:
    parent = Path(settings[DIR]).expanduser().absolute()
    nearest = next(folder for folder in (parent, *parent.parents) if os.path.exists(folder))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Check("run folders", "ok", f"go to {parent}")
    return Check(
        "run folders", "problem", f"{nearest} is not a folder that you can write to; set {DIR.variable}"
    )


def _agents(settings: Settings) -> Iterator[Check]:
    if not settings[AGENT]:
        yield Check("agent", "ok", "the first rank on each node starts one")
    for setting in (AGENT, GATEWAY):
        if address := settings[setting]:
            try:
                status = (
                    Link(address, settings[TOKEN], settings)
                    .request("/v1/logs", b"", _ANSWER_TIMEOUT_S)
                    .status
                )
            except Unreachable as error:
                yield Check(setting.key, "problem", f"{address} does not answer: {error}")
                continue
            hint = f"; check {TOKEN.variable}" if status in (401, 403) else ""
            yield Check(
                setting.key, "ok" if status < 300 else "problem", f"{address} answers HTTP {status}{hint}"
            )


def _backend(settings: Settings) -> Check:
    destinations, problems = configured_destinations(settings)
    if not destinations and not problems:
        return Check("backend", "note", "none is set, so nothing leaves the job's nodes")
    # An empty request is valid OTLP, and stores nothing.
    outcomes = [(destination, transport_for(destination).send(b"")) for destination in destinations]
    problems += dict.fromkeys(f"{to.name}: {outcome}" for to, outcome in outcomes if outcome.kind != "taken")
    if problems:
        return Check("backend", "problem", "; ".join(problems))
    warnings = warnings_about(destinations)
    answers = dict.fromkeys(f"{to.name} answers ({to.protocol})" for to in destinations)
    return Check("backend", "note" if warnings else "ok", "; ".join([*answers, *warnings]))
