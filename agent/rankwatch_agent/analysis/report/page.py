"""Renders a run's contents as one HTML page."""

import base64
import datetime
import hashlib
import json
import math
import re
from importlib import resources
from typing import Any

import jinja2
import yaml
from markupsafe import Markup
from rich.filesize import decimal

from rankwatch.schema.findings import strict_json
from rankwatch_agent.analysis import wording
from rankwatch_agent.analysis.goodput import LABELS
from rankwatch_agent.analysis.report.contents import Contents
from rankwatch_agent.analysis.report.parts import key_of, save_state

_SCRIPTS = ("charts.js", "curves.js", "heat_map.js", "timeline.js", "report.js")
_MAX_SAVES, _MAX_PARTS = 200, 100
# Nanoseconds above this are a moment after 1973, and not a duration.
_EARLIEST_NS = 10**17


def render(contents: Contents) -> str:
    assets = resources.files(__package__) / "assets"
    library = resources.files("plotly") / "package_data" / "plotly.min.js"
    scripts = [library.read_text("utf-8"), "".join((assets / name).read_text("utf-8") for name in _SCRIPTS)]
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(
        duration=_duration,
        size=decimal,
        as_text=_as_text,
        utc=_utc,
        readable=_readable,
        samples=_samples,
        with_code=_with_code,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    saves, offered = contents.saves, {id(way.save) for way in contents.ways_back}
    gravest_parts = sorted(contents.parts, key=lambda part: (part.tone != "clean", part.key), reverse=True)
    return templates.from_string((assets / "report.html").read_text("utf-8")).render(
        run=contents,
        wording=wording,
        key_of=key_of,
        save_state=save_state,
        saves=[save for at, save in enumerate(saves) if at >= len(saves) - _MAX_SAVES or id(save) in offered],
        parts=sorted(gravest_parts[:_MAX_PARTS], key=lambda part: part.key),
        goodput_labels=LABELS,
        style=Markup((assets / "report.css").read_text("utf-8")),
        scripts=map(Markup, scripts),
        # The browser runs these two scripts and no other, whatever a run's text holds.
        script_hashes=[
            base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts
        ],
    )


def _duration(seconds: float) -> str:
    if abs(seconds) < 1:
        return f"{seconds * 1000:.3g} ms" if abs(seconds) < 0.9995 else f"{seconds:.0f} s"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _as_text(value: Any, most_chars: int) -> str:
    """Evidence and settings: one line where that is short, else an indented outline."""
    value = strict_json(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > 100 and isinstance(value, dict | list):
        text = yaml.safe_dump(
            json.loads(text), sort_keys=False, allow_unicode=True, default_flow_style=None, width=200
        )
    return text if len(text) <= most_chars else f"{text[:most_chars]} …"


def _with_code(message: str) -> Markup:
    """Messages put commands and source lines between backquotes."""
    pieces = enumerate(re.split(r"`([^`]+)`", message))
    return Markup().join(Markup("<code>{}</code>").format(piece) if at % 2 else piece for at, piece in pieces)


def _utc(time_ns: int) -> str:
    return f"{datetime.datetime.fromtimestamp(time_ns / 1e9, datetime.timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _readable(value: Any, name: str = "") -> Any:
    """Evidence for a person: times and sizes with units, and no more digits than anybody compares."""
    if isinstance(value, dict):
        shown = {}
        for key, item in value.items():
            bare = str(key).removesuffix("_ns").removesuffix("_seconds")
            shown[key if bare in value else bare] = _readable(item, str(key))
        return shown
    if isinstance(value, list | tuple):
        return [_readable(item, name) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return value
    if name.endswith("_ns") and abs(value) < 2**63:
        return _utc(int(value)) if value > _EARLIEST_NS else _duration(value / 1e9)
    if name.endswith(("seconds", "_s")):
        return _duration(value)
    if "bytes" in name.split("_") and value >= 10_000:
        return f"{decimal(int(value))} ({value:,.0f})"
    # Nine digits tell any two float32 values apart.
    return float(f"{value:.9g}") if isinstance(value, float) else value


def _samples(samples: Any) -> str:
    def one(batch: Any) -> str:
        if not isinstance(batch, dict):
            return str(batch)
        indices = ", ".join(map(str, batch.get("indices") or ()))
        where = f"indices {indices}" if indices else f"position {batch.get('position')} in the stream"
        return f"rank {batch.get('rank')}, micro-batch {batch.get('micro_batch')}: {where}"

    return "; ".join(map(one, samples if isinstance(samples, list) else [samples]))
