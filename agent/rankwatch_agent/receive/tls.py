"""The TLS of an agent's ports."""

import ssl
from dataclasses import dataclass

from rankwatch.settings.load import Settings
from rankwatch.settings.tls import TLS_CERTIFICATE, TLS_CLIENT_CA, TLS_KEY
from rankwatch_agent.errors import CommandError


@dataclass(frozen=True)
class ServerTls:
    context: ssl.SSLContext
    certificate: str
    key: str
    client_ca: str | None


def server_tls(settings: Settings) -> ServerTls | None:
    certificate, key, client_ca = settings[TLS_CERTIFICATE], settings[TLS_KEY], settings[TLS_CLIENT_CA]
    if not certificate:
        if key or client_ca:
            raise CommandError(
                f"{(TLS_KEY if key else TLS_CLIENT_CA).variable} needs {TLS_CERTIFICATE.variable}"
            )
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
            # A health probe has no certificate. The other routes insist on one.
            context.verify_mode = ssl.CERT_OPTIONAL
    except OSError as error:
        files = " or ".join(filter(None, (certificate, key, client_ca)))
        raise CommandError(f"cannot load {files}: {error.strerror}") from error
    return ServerTls(context, certificate, key or certificate, client_ca)
