"""A process that has imported some modules, and forks on request a process that starts with them.

A request is a line of JSON that comes with open files. It asks for a script, for a job's agent, or for
another zygote with one more module. `rig.warm` is the other side.

A forked script takes the request's variables, and runs the `.pth` line that start-up would have run. After a
script that ended well, and its exit handlers, it leaves without unloading torch, which takes longer than most
scripts do. RIG_WHOLE_SHUTDOWN=1 asks for the usual shutdown then too.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path


def send(address, request, descriptors):
    """The connection gives the new process's id, and later its exit status, each on a line."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"\n"], descriptors)
    connection.sendall(json.dumps(request).encode() + b"\n")
    return connection


def serve(listener, owner):
    """Returns a request and its files in each forked process, and never in the server.

    The ranks of a job have it as their one parent, as they would a launcher, after which they name their run.
    """
    # A forked process then neither copies nor, at exit, walks the objects of the imports.
    gc.freeze()
    running = {}
    while os.path.exists(listener.getsockname()) and is_running(owner):
        listener.settimeout(0.02 if running else 1)
        # Nobody came, or whoever did is not listening.
        with contextlib.suppress(TimeoutError, ConnectionError, json.JSONDecodeError):
            connection, _ = listener.accept()
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
            with connection.makefile("rb") as channel:
                request = json.loads(channel.readline())
            if not (pid := os.fork()):
                for each in (listener, connection, *running.values()):
                    each.close()
                return request, descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            if "module" not in request:
                running[pid] = connection
                connection.sendall(b"%d\n" % pid)
        report_exits(running)
    os._exit(0)


def report_exits(running):
    for pid in list(running):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with running.pop(pid) as connection, contextlib.suppress(ConnectionError):
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))


def is_running(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def load(name):
    """`package.*` stands for the modules directly inside the package."""
    module = importlib.import_module(name.removesuffix(".*"))
    for inner in pkgutil.iter_modules(module.__path__, name[:-1]) if name.endswith(".*") else ():
        importlib.import_module(inner.name)


def become(request, descriptors):
    gc.enable()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.argv = request["argv"]
    # What was read from the variables on import.
    time.tzset()
    tempfile.tempdir = None
    if guard := sys.modules.get("rankwatch.safety.guard"):
        guard.set_strict(os.environ.get("RANKWATCH_STRICT") == "1")


def fork_agents(address):
    """Has the zygote at `address` start this rank's agent, with the rank's own command and variables."""
    from rankwatch.export import sidecar

    def spawn(command, environment):
        _, option, code, *arguments = command
        request = {"code": code, "argv": [option, *arguments], "env": environment, "cwd": os.getcwd()}
        with open(os.devnull, "r+b") as null:
            send(address, request, [null.fileno(), null.fileno(), 2]).close()

    assert callable(sidecar._spawn_detached)
    sidecar._spawn_detached = spawn


def run_script():
    # The shell that put the first zygote in the background had it ignore these, as an agent's shell does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    sys.path[:0] = [str(Path(sys.argv[0]).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    ended_well = []
    # Registered first, so it runs last.
    atexit.register(lambda: ended_well and leave())
    exec(next(found for folder in sys.path for found in Path(folder).glob("rankwatch.pth")).read_text())
    runpy.run_path(sys.argv[0], run_name="__main__")
    if not os.environ.get("RIG_WHOLE_SHUTDOWN"):
        ended_well.append(True)


def leave():
    # It ends the script's child processes, and was registered by torch's import, so its turn has not come.
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing._exit_function()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def main(listener, owner):
    sys.path.pop(0)
    gc.disable()
    request, descriptors = serve(socket.socket(fileno=listener), owner)
    while "module" in request:
        # A process that needs the module meets the error again, and shows it where the test looks.
        with contextlib.suppress(Exception):
            load(request["module"])
        request, descriptors = serve(socket.socket(fileno=descriptors[0]), owner)
    become(request, descriptors)
    if request.get("agents"):
        fork_agents(request["agents"])
    if "code" in request:
        exec(request["code"], {})
    else:
        run_script()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
