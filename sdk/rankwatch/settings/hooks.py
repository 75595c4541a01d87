"""The settings that tell the user's own systems of a finding."""

import os
import re
import shlex
from typing import Any
from urllib.parse import urlsplit

from rankwatch.settings.setting import Setting, text


def _url(value: Any) -> str:
    """The URL is a secret, so no message repeats any of it."""
    url = text(value)
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch("[!-~]+", url):
        raise ValueError("expected an http(s) URL in ASCII, with no spaces")
    return url


def _command(value: Any) -> tuple[str, ...]:
    if isinstance(value, list):
        words = [text(word) for word in value]
    else:
        words = [text(value)] if os.path.isfile(text(value)) else shlex.split(text(value))
    if not words or not words[0] or "\0" in "".join(words):
        raise ValueError("expected a program, and perhaps its arguments")
    return (os.path.expanduser(words[0]), *words[1:])


WEBHOOK: Setting[str | None] = Setting(
    "webhook", _url, None, "A URL, such as Slack's, that gets one JSON POST for each warning or critical."
)
ON_FINDING: Setting[tuple[str, ...]] = Setting(
    "on_finding",
    _command,
    (),
    "A program, with any arguments, that gets each warning or critical as JSON on stdin. No shell runs.",
)
