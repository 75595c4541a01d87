"""A job under `rankwatch run` gets each signal once, whoever it was sent to."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

import psutil
import pytest

from rig import wait_until

WRAPPER = """
import os, signal, sys
from rankwatch_agent.cli.signals import run_passing_signals
# The tests may have been started in the background, or by nohup.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.exit(run_passing_signals(sys.argv[1:], os.environ))
"""
# Prints each signal that it gets, and leaves on SIGUSR2.
JOB = """
import os, signal, sys
if sys.argv[1] == "own group":
    os.setsid()
wanted = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(int(number), flush=True)
"""


@contextlib.contextmanager
def wrapped_job(group):
    command = [sys.executable, "-c", WRAPPER, sys.executable, "-c", JOB, group]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as wrapper:
        try:
            assert wrapper.stdout.readline() == "ready\n"
            yield wrapper
            wrapper.send_signal(signal.SIGUSR2)
            assert wrapper.stdout.read() == ""
        except BaseException:
            for process in psutil.Process(wrapper.pid).children():
                process.kill()
            raise
    assert wrapper.returncode == 0


@pytest.mark.parametrize("group", ["our group", "own group"])
def test_the_job_gets_each_signal_once(group):
    with wrapped_job(group) as wrapper:
        for send, number in [
            (os.killpg, signal.SIGTERM),
            (os.kill, signal.SIGINT),
            (os.killpg, signal.SIGHUP),
            (os.kill, signal.SIGINT),
            (os.kill, signal.SIGTERM),
        ]:
            send(wrapper.pid, number)
            assert int(wrapper.stdout.readline()) == number


def test_a_signal_that_the_kernel_hands_to_another_thread_is_passed_on():
    """It does so when the main thread has yet to wake for an earlier signal."""
    with wrapped_job("our group") as wrapper:
        process = psutil.Process(wrapper.pid)
        wait_until(lambda: process.num_threads() > 1 and process.status() == psutil.STATUS_SLEEPING)
        other = next(thread.id for thread in process.threads() if thread.id != wrapper.pid)
        assert ctypes.CDLL(None).tgkill(wrapper.pid, other, signal.SIGTERM) == 0

        assert int(wrapper.stdout.readline()) == signal.SIGTERM
