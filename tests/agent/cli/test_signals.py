"""A job under `rankwatch run` gets each signal once, whoever it was sent to."""

import os
import signal
import subprocess
import sys

import pytest

WRAPPER = """
import os, sys
from rankwatch_agent.cli.signals import run_passing_signals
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


@pytest.mark.parametrize("group", ["our group", "own group"])
def test_the_job_gets_each_signal_once(group):
    command = [sys.executable, "-c", WRAPPER, sys.executable, "-c", JOB, group]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as wrapper:
        assert wrapper.stdout.readline() == "ready\n"
        for send, number in [
            (os.killpg, signal.SIGTERM),
            (os.kill, signal.SIGINT),
            (os.killpg, signal.SIGHUP),
            (os.kill, signal.SIGINT),
            (os.kill, signal.SIGTERM),
        ]:
            send(wrapper.pid, number)
            assert int(wrapper.stdout.readline()) == number
        wrapper.send_signal(signal.SIGUSR2)

        assert wrapper.stdout.read() == ""
    assert wrapper.returncode == 0
