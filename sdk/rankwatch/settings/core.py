"""The settings of a watched job."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from rankwatch.settings.setting import Setting, auto_or, positive_integer, positive_number, switch, text


def run_name(value: Any) -> str:
    name = text(value)
    # It becomes a folder's name.
    if not re.fullmatch(r"\w[\w.+=@-]{0,127}", name):
        raise ValueError(
            "expected up to 128 letters, digits and . _ + = @ -, starting with a letter or digit"
        )
    return name


def http_address(value: Any) -> str:
    address = text(value).rstrip("/")
    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected HOST:PORT or an http(s) URL of an OTLP/HTTP port")
    return parts.geturl()


DIR = Setting("dir", text, "./rankwatch-runs", "Parent of the run folders.")
RUN_ID: Setting[str | None] = Setting(
    "run_id", run_name, None, "The run's name. By default it comes from the launcher, or is generated."
)
INTERVAL: Setting[int | Literal["auto"]] = Setting(
    "interval",
    auto_or(positive_integer),
    "auto",
    "Run every check on each Nth step. `auto` keeps to the budget.",
)
BUDGET = Setting("budget", positive_number, 1.0, "Percent of step time that watching may cost.")
AGENT: Setting[str | None] = Setting(
    "agent", http_address, None, "OTLP/HTTP address of an agent or Collector that is already running."
)
GATEWAY: Setting[str | None] = Setting(
    "gateway", http_address, None, "OTLP/HTTP address of the gateway that compares ranks across nodes."
)
TOKEN: Setting[str | None] = Setting("token", text, None, "Bearer token of the agent and the gateway.")
STRICT = Setting("strict", switch, False, "Raise rankwatch's own errors into the job. For tests.")
