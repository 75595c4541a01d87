"""Imports torch, then forks for each call. It never touches a device itself, so that forks can."""

import contextlib
import importlib
import os
import signal
import sys
import tempfile
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

import psutil

from rankwatch.safety.scrub import scrub_text
from rankwatch_agent.preflight.worker import Call, Outcome

_DETAIL_CHARS = 300
_EXIT_S = 10.0


class Fork:
    def __init__(self, call: Call, parent: Connection) -> None:
        self.replies, reply = Pipe(duplex=False)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._pid = os.fork()
        if self._pid == 0:
            try:
                parent.close()
                os.dup2(self._stderr.fileno(), 2)
                reply.send(_outcome_of(call))
            finally:
                os._exit(0)
        self.process = psutil.Process(self._pid)
        reply.close()

    def outcome(self, timeout_s: float) -> Outcome:
        if not self.replies.poll():
            return Outcome(fault="hung", detail=f"did not finish in {timeout_s:g} s")
        try:
            return self.replies.recv()
        except EOFError:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._pid = 0
        self._stderr.seek(0)
        last_words = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        return Outcome(fault="error", detail=_brief(": ".join([f"the test's process {ending}", *last_words])))

    def kill(self) -> None:
        """Without waiting: a process that is stuck in a driver may never go."""
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
        self.replies.close()
        self._stderr.close()


def _outcome_of(call: Call) -> Outcome:
    module, _, function = call.function.partition(".")
    try:
        return Outcome(
            getattr(importlib.import_module(f"{__package__}.{module}"), function)(**call.arguments)
        )
    except Exception as error:
        return Outcome(fault="error", detail=_brief(f"{type(error).__name__}: {error}"))


def _brief(text: str) -> str:
    return " ".join(scrub_text(text).split())[:_DETAIL_CHARS]


def _await(forks: list[Fork], parent: Connection, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    pending = {fork.replies for fork in forks}
    while pending and (left_s := deadline - time.monotonic()) > 0:
        ready = wait([parent, *pending], left_s)
        if parent in ready:
            raise EOFError
        pending.difference_update(ready)


def serve(parent: Connection) -> None:
    try:
        importlib.import_module(f"{__package__}.checks")
    except (ImportError, OSError) as error:
        parent.send(_brief(str(error)))
        return
    parent.send(None)
    with contextlib.ExitStack() as until_exit:
        while True:
            calls, timeout_s = parent.recv()
            with contextlib.ExitStack() as until_reply:
                forks = [Fork(call, parent) for call in calls]
                for fork in forks:
                    (until_exit if timeout_s is None else until_reply).callback(fork.kill)
                if timeout_s is not None:
                    _await(forks, parent, timeout_s)
                    parent.send([fork.outcome(timeout_s) for fork in forks])
            if timeout_s is not None:
                # A process keeps its GPU's memory until it is gone, and the memory test takes nearly all.
                psutil.wait_procs([fork.process for fork in forks], _EXIT_S)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve(Connection(int(sys.argv[1])))
    # Tearing torch down takes a moment and serves nothing.
    os._exit(0)
