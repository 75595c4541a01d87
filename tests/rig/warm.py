"""Starts processes with their imports done, by forking them from zygotes that all test workers share."""

import atexit
import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from rig import zygote

TORCH = ("torch", "torch._dynamo", "torch.distributed")
# What the first compiled call imports, which takes longer than compiling a small model does.
COMPILER = ("torch._dynamo.backends.debugging", "torch._inductor.compile_fx", "torch.export._trace")
# Only what every watched rank, agent or command imports anyway, so that a missing import still shows.
SDK = (
    "wrapt",
    "rankwatch.session.session",
    "rankwatch.probes.standard",
    "rankwatch.export.exporter",
)
TORCH_ADAPTER = ("rankwatch.frameworks.torch.probes.standard", "rankwatch.frameworks.torch.training")
AGENT = (
    "rankwatch_agent.serve.sidecar.life",
    "rankwatch_agent.receive.http_server",
    "rankwatch_agent.detect.detectors.*",
    "rankwatch_agent.node.watchers.*",
)
COMMANDS = ("rankwatch_agent.cli", "rankwatch_agent.store.run_folder")


def shared_folder():
    """Where the zygotes listen. They leave with the process that made it, whose children find it too."""
    if "RIG_ZYGOTES" not in os.environ:
        os.environ["RIG_ZYGOTES"] = tempfile.mkdtemp(prefix="rankwatch-rig-", suffix=f"-{os.getpid()}")
        atexit.register(shutil.rmtree, os.environ["RIG_ZYGOTES"])
    return Path(os.environ["RIG_ZYGOTES"])


def zygote_address(env, python, *modules):
    """Each zygote is forked from the one with a module less, so torch is imported once for all of them."""
    folder = shared_folder()
    address = folder / hashlib.blake2b(repr((str(python), modules)).encode(), digest_size=6).hexdigest()
    parent = modules and zygote_address(env, python, *modules[:-1])
    with open(folder / "log", "ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not address.exists():
            with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
                if parent:
                    zygote.send(parent, {"module": modules[-1]}, [listener.fileno()]).close()
                else:
                    _start_first(env, python, listener.fileno(), folder)
        # Closing alone would leave the lock with a process that was forked meanwhile.
        fcntl.flock(log, fcntl.LOCK_UN)
    return str(address)


def _start_first(env, python, listener, folder):
    command = [python, zygote.__file__, str(listener), folder.name.rpartition("-")[2]]
    with open(folder / "log", "ab") as log:
        # Python notes at its start whether a stream can seek. On a pipe it assumes nothing.
        subprocess.run(
            ["sh", "-c", '"$@" </dev/null 2>&1 | cat >&2 &', "sh", *command],
            env=env,
            pass_fds=[listener],
            stdout=subprocess.DEVNULL,
            stderr=log,
            check=True,
        )


class Forked:
    """A process from the zygote at `address`, with the part of Popen's interface that the rig uses."""

    def __init__(self, address, request, stdout, stderr):
        self.returncode = None
        try:
            with open(os.devnull) as stdin:
                self._connection = zygote.send(address, request, [stdin.fileno(), stdout, stderr])
            self._channel = self._connection.makefile("rb", buffering=0)
            self.pid = int(self._channel.readline())
        except ConnectionError as error:
            raise RuntimeError(f"a zygote failed:\n{(shared_folder() / 'log').read_text()}") from error

    def poll(self):
        if self.returncode is None:
            with contextlib.suppress(BlockingIOError):
                self._connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._connection, self._channel:
                self.returncode = int(self._channel.readline())
        return self.returncode
