"""A rank's side of its node's agent: finding it, starting it and leaving data for it.

They meet in a private folder on the node. The agent holds a lock on the folder for as long as it lives, and
each rank keeps a file in it, so the agent cannot remove the folder without noticing a rank.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import secrets
import socket
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import psutil

from rankwatch.identity.placement import Identity, Rendezvous
from rankwatch.safety import guard
from rankwatch.safety.scratch import private_folder
from rankwatch.schema import agent as names
from rankwatch.schema.agent import GatewayAddress, Presence, SidecarOrder, replace_file, store_name
from rankwatch.schema.link import host_and_port, is_loopback
from rankwatch.settings.core import DIR, GATEWAY, TOKEN
from rankwatch.settings.load import CONFIG_VARIABLE, Settings
from rankwatch.settings.tls import TLS_CERTIFICATE

# The working directory is taken off the path: a user's own `queue.py` must not stand in for Python's.
_LAUNCH = (
    "import sys; sys.path[:] = filter(None, sys.path); import rankwatch_agent.serve.sidecar as s; s.main()"
)
# An interpreter on a busy shared file system can take this long to start and take the lock.
_START_S = 20.0
# An agent that keeps dying is started again at once this often, and after that once in `_START_S`.
_QUICK_STARTS = 5
# Below the ports that the kernel hands out, which the job is busy taking, and Kubernetes' node ports.
_GATEWAY_PORTS = range(20_000, 29_000)


class Sidecar:
    def __init__(self, identity: Identity, settings: Settings) -> None:
        self._identity = identity
        self._settings = settings
        self._run_dir = _run_folder(identity, settings)
        self._store_name = store_name(identity.node, identity.attempt)
        place = os.fsencode(self._run_dir / self._store_name)
        self._folder = private_folder() / hashlib.blake2b(place, digest_size=8).hexdigest()
        self.socket_path = self._folder / names.SOCKET_FILE
        self._registration = f"{names.RANK_PREFIX}{os.getpid()}-{names.birth(psutil.Process())}"
        self._left = itertools.count()
        self._starts = 0
        self._started_s = 0.0

    def ensure_running(self) -> None:
        """Registers this process, and starts an agent unless one is running or on its way."""
        try:
            self._register()
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._start_unless_starting()
            finally:
                # Closing alone would leave the lock with a data worker that was forked meanwhile.
                fcntl.flock(folder, fcntl.LOCK_UN)
                os.close(folder)
        except BlockingIOError:
            pass
        except OSError as error:
            guard.warn_once(f"the agent cannot be started, so nothing is judged; training goes on ({error})")

    def leave_behind(self, signal: str, body: bytes) -> None:
        name = f"{names.LEFT_PREFIX}{os.getpid()}-{next(self._left):06}.{signal}"
        try:
            replace_file(self._folder / name, body)
        except OSError as error:
            guard.warn_once(f"the last records did not reach the agent ({error.strerror})")

    def find_gateway(self, rendezvous: Rendezvous) -> bool:
        """Rank 0 announces its own agent; the others pass that on to theirs. False: ask again later."""
        path, key = self._folder / names.GATEWAY_FILE, f"rankwatch/gateway/{self._identity.attempt}"
        if self._settings[GATEWAY]:
            return True
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if self._identity.placement.rank == 0:
                address = self._own_gateway()
                replace_file(path, msgspec.json.encode(msgspec.structs.replace(address, is_here=True)))
                rendezvous.write(key, msgspec.json.encode(address).decode())
            elif not path.exists() and (announced := rendezvous.read(key)) and not path.exists():
                address = msgspec.json.decode(announced, type=GatewayAddress)
                replace_file(path, msgspec.json.encode(GatewayAddress(address.url, address.token)))
        return path.exists()

    def _own_gateway(self) -> GatewayAddress:
        host = os.environ.get("MASTER_ADDR", "").strip("[] ") or socket.gethostname()
        scheme = "https" if self._settings[TLS_CERTIFICATE] else "http"
        url = f"{scheme}://{host_and_port(host, secrets.choice(_GATEWAY_PORTS))}"
        # A port that is taken raises, and the next call draws another.
        with gateway_socket(url) as trial, contextlib.suppress(OSError):
            # Closing alone would leave the port with a data worker that was forked meanwhile.
            trial.shutdown(socket.SHUT_RDWR)
        # Anyone who reaches the job's store can read it, so the user's own token stays out.
        return GatewayAddress(url, "" if self._settings[TOKEN] else secrets.token_urlsafe(24))

    def _register(self) -> None:
        # An agent that is leaving may remove the folder between the two calls, but only once.
        for _ in range(2):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                (self._folder / self._registration).touch(0o600)
                return

    def _start_unless_starting(self) -> None:
        marker = self._folder / names.STARTING_FILE
        if marker.exists() and time.time() - marker.stat().st_mtime < _START_S:
            return
        if self._starts >= _QUICK_STARTS and time.monotonic() - self._started_s < _START_S:
            return
        self._starts, self._started_s = self._starts + 1, time.monotonic()
        order = SidecarOrder(self._identity.source, str(self._run_dir), self._identity.placement.spans_nodes)
        replace_file(marker, msgspec.json.encode(order))
        # From here on, commands on the run wait for the agent.
        with contextlib.suppress(OSError):
            presence = self._run_dir / f"{self._store_name}{names.PRESENCE_SUFFIX}"
            replace_file(presence, msgspec.json.encode(Presence("starting")))
        _spawn_detached([sys.executable, "-c", _LAUNCH, str(self._folder)], self._agent_environment())

    def _agent_environment(self) -> dict[str, str]:
        environment = {**os.environ, "RANKWATCH": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        # Under opentelemetry-instrument, the agent would otherwise trace its own requests.
        paths = environment.get("PYTHONPATH", "").split(os.pathsep)
        kept = (path for path in paths if not path.endswith("auto_instrumentation"))
        environment["PYTHONPATH"] = os.pathsep.join(kept)
        if self._settings.config_path:
            environment[CONFIG_VARIABLE] = str(self._settings.config_path)
        return environment


def gateway_socket(url: str) -> socket.socket:
    """On every interface, unless the job itself meets on loopback: a host's own name often resolves there."""
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or 0
    if is_loopback(host):
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _run_folder(identity: Identity, settings: Settings) -> Path:
    """A job that cannot write where it was told to is still judged."""
    wanted = Path(settings[DIR]).expanduser().absolute() / identity.run
    try:
        wanted.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(wanted, os.W_OK):
            return wanted
        cause = "Permission denied"
    except OSError as error:
        cause = str(error.strerror)
    instead = private_folder() / "runs" / identity.run
    instead.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not identity.placement.local_rank:
        guard.warn_once(f"cannot write to {wanted} ({cause}), so the run is kept in {instead}")
    return instead


def _spawn_detached(command: list[str], environment: dict[str, str]) -> None:
    """The shell leaves at once, so the agent is not the rank's child, nor in its process group.

    Not `subprocess`: it waits on a pipe, which a data worker forked at that moment would hold open.
    """
    pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", '"$@" </dev/null >/dev/null &', "sh", *command],
        environment,
        setpgroup=0,
        setsigmask=(),
    )
    # A script that ignores SIGCHLD has no child to wait for.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
