"""Passes a signal on to a job, unless the sender reached the job too.

The job stays in our process group, so that a terminal and a SIGKILL to the group treat it as they
would without us. No system call says whether a signal was sent to us alone. So an idle process, the
witness, stands beside the job: what reached the witness has reached the job.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence

# Schedulers warn a job with these before they end it.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# No signal has this number.
_DONE = 0
# Asked for a signal's number, it answers whether it got one. It waits a quarter of a second, because
# Slurm and systemd signal a job's processes one by one.
_WITNESS = """
import os, signal, time
while asked := os.read(0, 1):
    deadline = time.monotonic() + 0.25
    while not (got := asked[0] in signal.sigpending()) and time.monotonic() < deadline:
        time.sleep(0.01)
    if got:
        time.sleep(0.05)
        signal.sigwait(asked)
    os.write(1, bytes([got]))
"""


def run_passing_signals(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Returns the command's status, as `subprocess` gives it."""
    with _start_witness(command) as witness, contextlib.ExitStack() as handlers:
        # Not by handlers: Python runs those on the main thread, which sleeps on if another took the signal.
        received, noting = os.pipe()
        for descriptor in (received, noting):
            handlers.callback(os.close, descriptor)
        os.set_blocking(noting, False)
        handlers.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(noting, warn_on_full_buffer=False))

        def listen(numbers: Iterable[int]) -> None:
            for number in numbers:
                earlier = signal.signal(number, lambda *_: None)
                handlers.callback(signal.signal, number, earlier)

        # The job inherits what `nohup` ignores, so those get their handler after its start.
        listen(number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN)
        # Descriptors stay open: MPI launchers and make talk to their children through them.
        job = subprocess.Popen(command, env=env, close_fds=False)
        listen(_PASSED_ON)
        relay = threading.Thread(target=_relay, args=(received, witness, job), daemon=True)
        relay.start()
        try:
            return job.wait()
        finally:
            os.write(noting, bytes([_DONE]))
            witness.kill()
            relay.join()


def _start_witness(command: Sequence[str]) -> subprocess.Popen[bytes]:
    # It inherits the mask, so its signals stay pending from its first instruction.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        # It carries the job's words and not our folder's name, so that `pkill -f` picks both or neither.
        return subprocess.Popen(
            [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _relay(received: int, witness: subprocess.Popen[bytes], job: subprocess.Popen[bytes]) -> None:
    waiting: list[int] = []
    while (number := waiting.pop(0) if waiting else os.read(received, 1)[0]) != _DONE:
        if number not in _PASSED_ON:
            continue
        if _witnessed(witness, number) and _shares_our_group(job):
            while select.select([received], [], [], 0)[0]:
                waiting += os.read(received, 1)
            # `timeout` signals us and then the group, which is one request to stop.
            waiting = [other for other in waiting if other != number]
        else:
            job.send_signal(number)


def _witnessed(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    with contextlib.suppress(BrokenPipeError):
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"\1"
    return False


def _shares_our_group(job: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(job.pid) == os.getpgrp()
    return False
