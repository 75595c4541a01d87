"""One try of a call to the user's webhook or program."""

import base64
import contextlib
import http.client
import os
import signal
import subprocess
import tempfile
import urllib.request
from concurrent.futures import Future
from threading import Thread
from urllib.parse import unquote, urlsplit

from rankwatch.schema.link import is_loopback
from rankwatch.settings.hooks import ON_FINDING, WEBHOOK
from rankwatch_agent.forward.outcome import Outcome

POST_TIMEOUT_S = 10.0
PROGRAM_TIMEOUT_S = 60.0
_STDERR_BYTES = 200


class Webhook:
    """Its outcomes hold nothing that the server wrote, since an error page may repeat the secret URL."""

    variable = WEBHOOK.variable
    # A second message is better than none.
    may_repeat = True

    def __init__(self, url: str) -> None:
        self.target = url
        parts = urlsplit(url)
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._is_local = is_loopback(parts.hostname or "")
        self._headers = {"user-agent": "rankwatch", "content-type": "application/json"}
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def call(self, body: bytes) -> Outcome:
        # A socket's timeout covers neither a name lookup nor a server that answers a byte at a time.
        outcome: Future[Outcome] = Future()
        post = Thread(target=lambda: outcome.set_result(self._post(body)), name="post", daemon=True)
        post.start()
        post.join(POST_TIMEOUT_S)
        return outcome.result() if outcome.done() else Outcome("retry", "timed out")

    def abandon(self) -> None:
        """Its threads end with the agent."""

    def _post(self, body: bytes) -> Outcome:
        # It follows no redirect, which would drop the body.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        if not self._is_local:
            opener.add_handler(urllib.request.ProxyHandler())
        try:
            request = urllib.request.Request(self._url, body, self._headers)
            with opener.open(request, timeout=POST_TIMEOUT_S) as reply:
                status, wait = reply.status, reply.headers.get("Retry-After", "").strip()
        except OSError as error:
            return Outcome("retry", str(getattr(error, "reason", error)))
        except (http.client.HTTPException, ValueError) as error:
            return Outcome("retry", type(error).__name__)
        if status in (408, 429) or status >= 500:
            return Outcome("retry", f"HTTP {status}", retry_after_s=float(wait) if wait.isdecimal() else None)
        return Outcome("taken" if 200 <= status < 300 else "refused", f"HTTP {status}")


class Program:
    """It may act on the cluster, so it runs again only when it asks to, with status 75."""

    variable = ON_FINDING.variable
    may_repeat = False

    def __init__(self, command: tuple[str, ...]) -> None:
        self.target = repr(command)
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, body: bytes) -> Outcome:
        # Files, since a pipe would stay open for as long as anything that the program leaves running.
        try:
            with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
                stdin.write(body)
                stdin.seek(0)
                process = self._process = subprocess.Popen(
                    self._command,
                    stdin=stdin,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    start_new_session=True,
                )
                status = process.wait(PROGRAM_TIMEOUT_S)
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - _STDERR_BYTES, 0))
                said = stderr.read(_STDERR_BYTES).decode(errors="replace").strip()
        except OSError as error:
            return Outcome("refused", f"{self._command[0]}: {error.strerror}")
        except subprocess.TimeoutExpired:
            self.abandon()
            process.wait()
            return Outcome("refused", f"it was ended after {PROGRAM_TIMEOUT_S:g} s")
        detail = f"status {status}: {said}" if said else f"status {status}"
        return Outcome("taken" if status == 0 else "retry" if status == os.EX_TEMPFAIL else "refused", detail)

    def abandon(self) -> None:
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
