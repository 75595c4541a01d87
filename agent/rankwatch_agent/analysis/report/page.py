"""Renders a run's contents as one HTML page."""

import base64
import datetime
import hashlib
import json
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
from rankwatch_agent.analysis.saves import last_good, where_to_resume


def render(contents: Contents) -> str:
    assets = resources.files(__package__) / "assets"
    library = resources.files("plotly") / "package_data" / "plotly.min.js"
    scripts = [path.read_text("utf-8") for path in (library, assets / "report.js")]
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(duration=_duration, size=decimal, as_text=_as_text, utc=_utc)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    # In a sweep, those of the training that went wrong.
    hit = {(one.attempt, one.training) for one in contents.findings[:1]}
    lines = {save.line for save in contents.saves if save.key in hit} or {training for _, training in hit}
    saves = [save for save in contents.saves if not lines or save.line in lines]
    return templates.from_string((assets / "report.html").read_text("utf-8")).render(
        run=contents,
        wording=wording,
        last_good=last_good(saves),
        where_to_resume=where_to_resume(saves),
        goodput_labels=LABELS,
        style=Markup((assets / "report.css").read_text("utf-8")),
        scripts=map(Markup, scripts),
        # The browser runs these two scripts and no other, whatever a run's text holds.
        script_hashes=[
            base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts
        ],
    )


def _duration(seconds: float) -> str:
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


def _utc(time_ns: int) -> str:
    return f"{datetime.datetime.fromtimestamp(time_ns / 1e9, datetime.timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
