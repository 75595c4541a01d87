"""Real training jobs for tests: one process for each rank, with torchrun's variables."""

import contextlib
import functools
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig.warm import AGENT, COMMANDS, COMPILER, SDK, TORCH, TORCH_ADAPTER, Forked, zygote_address

TESTS = Path(__file__).parents[1]
REPO = TESTS.parent
BIN = Path(sys.executable).parent
# After the parent has collected it.
KERNEL_KEEPS_EXIT_STATUS = tuple(map(int, platform.release().split(".")[:2])) >= (6, 15)

# Nothing that a test starts may look for a cloud, or take more than its share of the cores.
QUIET_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "NO_GCE_CHECK": "true",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
}


def clean_env(**extra):
    """This process's variables without rankwatch's and OpenTelemetry's. None removes one."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RANKWATCH", "OTEL_"))}
    env.update(QUIET_ENV, PYTHONPATH=str(TESTS), CUDA_VISIBLE_DEVICES="")
    env.update(extra)
    return {name: str(value) for name, value in env.items() if value is not None}


def watched_env(folder, **extra):
    return clean_env(**{"RANKWATCH": "1", "RANKWATCH_STRICT": "1", "RANKWATCH_DIR": folder / "runs", **extra})


def free_port():
    """A closed connection lingers on it for a minute, so the kernel hands it to nobody else meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def wait_until(condition, what="the condition", timeout_s=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def _starts_as_usual(env):
    """False when a variable changes how Python starts or what it imports, which a fork would not show."""
    usual = clean_env()
    names = [name for name in {*env, *usual} if name.startswith(("PYTHON", "LC_", "LANG", "LD_"))]
    return all(env.get(name) == usual.get(name) for name in names)


def cli(*arguments, env=None, cwd=None, cold=False):
    """Run the `rankwatch` command. It is forked unless it is `cold`, or its variables need a real start."""
    command, env = [str(BIN / "rankwatch"), *map(str, arguments)], env or clean_env()
    if cold or not _starts_as_usual(env):
        return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=240)
    address = zygote_address(clean_env(), sys.executable, *COMMANDS)
    request = {"argv": command, "env": env, "cwd": os.path.abspath(cwd or ".")}
    (out, to_out), (err, to_err) = os.pipe(), os.pipe()
    with open(to_out, "wb"), open(to_err, "wb"):
        process = Forked(address, request, to_out, to_err)
    readers = ThreadPoolExecutor(2)
    try:
        stdout, stderr = readers.map(_read_to_end, (out, err), timeout=240)
    except BaseException:
        _kill(process)
        raise
    finally:
        readers.shutdown(wait=False)
    return subprocess.CompletedProcess(command, process.wait(), stdout, stderr)


def _read_to_end(descriptor):
    with open(descriptor) as pipe:
        return pipe.read()


def _kill(process):
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


class Job:
    """Starts `script` (a path, or source text) on `ranks` ranks in `folder`.

    `env` adds variables (None removes one) and `rank_env` does so for single ranks. `nodes` splits the
    ranks over as many pretended nodes. With `python`, ranks start cold in that interpreter. With
    `warm=(python, *modules)`, they are forked from that interpreter with these modules imported too,
    after torch unless `torch` is false.

    A forked rank's agent is forked as well, and inherits only its variables, folder and stderr. A test of
    how the agent is started asks for `cold_agent`.
    """

    def __init__(
        self,
        folder,
        script,
        *args,
        ranks=1,
        nodes=1,
        env=None,
        rank_env=None,
        python=None,
        warm=(),
        torch=True,
        cold_agent=False,
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.runs = self.folder / "runs"
        if isinstance(script, str):
            source, script = script, self.folder / "train.py"
            script.write_text(textwrap.dedent(source))
        self._stderr = self.folder / "stderr.txt"
        self._stderr.touch()
        self.processes, self._cold_agent = [], cold_agent
        self._python, *modules = warm or [sys.executable]
        compiles = "torch.compile(" in Path(script).read_text()
        self._modules = (*(TORCH if torch else ()), *modules, *(COMPILER if compiles else ()))
        port, per_node = free_port(), -(-ranks // nodes)
        for rank in range(ranks):
            node = rank // per_node
            launch = {
                "RANK": rank,
                "WORLD_SIZE": ranks,
                "LOCAL_RANK": rank % per_node,
                "LOCAL_WORLD_SIZE": min(per_node, ranks - node * per_node),
                "GROUP_RANK": node,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            variables = {**(launch if ranks > 1 else {}), **(env or {}), **(rank_env or {}).get(rank, {})}
            argv = [str(script), *map(str, args)]
            self.processes.append(self._start(argv, watched_env(self.folder, **variables), rank, python))

    def _start(self, argv, env, rank, python):
        stdout = self.folder / f"stdout-{rank}.txt"
        stdout.write_text("")
        with stdout.open("a") as out, self._stderr.open("a") as err:
            if python is None:
                return self._fork(argv, env, out, err)
            return subprocess.Popen(
                [python, *argv], env=env, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def _fork(self, argv, env, out, err):
        zygote = functools.partial(zygote_address, clean_env(), self._python)
        request, modules = {"argv": argv, "env": env, "cwd": str(self.folder)}, self._modules
        if env.get("RANKWATCH") == "1" and _starts_as_usual(env):
            modules += SDK + (TORCH_ADAPTER if "torch" in modules else ())
            request["agents"] = None if self._cold_agent else zygote(*AGENT)
        return Forked(zygote(*modules), request, out.fileno(), err.fileno())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        for process in self.processes:
            _kill(process)
        wait_until(lambda: None not in self.exit_codes, "the killed ranks to go")

    def wait(self, check=True, timeout_s=240):
        """With `check`, a rank that fails ends the others and fails the test."""
        try:
            wait_until(
                lambda: None not in self.exit_codes or (check and any(self.exit_codes)), "the job", timeout_s
            )
        finally:
            self.kill()
        if check:
            assert not any(self.exit_codes), f"exit codes {self.exit_codes}\n{self.stderr}"
            # In strict mode an error on one of our threads shows only here.
            assert "Exception in thread rankwatch" not in self.stderr, self.stderr
            assert "Exception ignored" not in self.stderr, self.stderr
        return self

    @property
    def exit_codes(self):
        return [process.poll() for process in self.processes]

    @property
    def stderr(self):
        """Of all ranks and the agent. The agent's last lines are there once `run` has been read."""
        return self._stderr.read_text()

    def stdout(self, rank=0):
        return (self.folder / f"stdout-{rank}.txt").read_text()

    def result(self, rank=0):
        """The JSON value on the last line that the rank printed."""
        return json.loads(self.stdout(rank).splitlines()[-1])

    @functools.cached_property
    def run(self):
        """The stored run, once its agents have finished."""
        from rankwatch_agent.store.run_folder import open_run

        wait_until(lambda: not open_run(self.runs, wait=False).live, "the agents to finish")
        return open_run(self.runs)

    def findings(self):
        return self.run.findings()

    def alarms(self):
        """The warnings and criticals."""
        return [finding for finding in self.findings() if finding.severity != "info"]

    def records(self, kind, rank=0):
        return [record for source, record in self.run.records(kind) if source.rank == rank]


def run_job(folder, script, *args, check=True, **options):
    """Start a `Job` and wait for it."""
    return Job(folder, script, *args, **options).wait(check)
