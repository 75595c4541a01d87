"""TLS between ranks, agents and the gateway."""

import os
from typing import Any

from rankwatch.settings.setting import Setting, text


def _path(value: Any) -> str:
    """Whoever needs the file checks it. A bad value would give way to the default, which is no TLS."""
    return os.path.abspath(os.path.expanduser(text(value)))


TLS_CERTIFICATE: Setting[str | None] = Setting(
    "tls_certificate",
    _path,
    None,
    "PEM file. An agent or gateway serves TLS with it, and a rank or agent presents it when asked.",
)
TLS_KEY: Setting[str | None] = Setting(
    "tls_key", _path, None, "PEM file of that certificate's key, unless the same file holds both."
)
TLS_CA: Setting[str | None] = Setting(
    "tls_ca", _path, None, "PEM file of the authority that signed the agent's or gateway's certificate."
)
TLS_CLIENT_CA: Setting[str | None] = Setting(
    "tls_client_ca", _path, None, "PEM file of an authority. Senders then need a certificate that it signed."
)
