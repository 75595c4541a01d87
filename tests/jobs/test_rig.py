"""A forked rank has what a rank from a launcher has, where rankwatch or a script can tell."""

import socket
import sys

import pytest

from rig import cli, free_port, run_job

DESCRIBE = """
    import gc, json, os, signal, sys

    handlers = [str(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)]
    ours = [name for name in sys.modules if name.startswith("rankwatch")]
    print(os.getppid())
    print(json.dumps([handlers, ours, gc.isenabled(), sorted(os.listdir("/dev/fd")), sys.stdin.read()]))
"""


def test_forked_ranks_share_a_parent_and_start_as_a_cold_process_does(tmp_path):
    forked = run_job(tmp_path / "forked", DESCRIBE, ranks=2, env={"RANKWATCH": None})
    cold = run_job(tmp_path / "cold", DESCRIBE, env={"RANKWATCH": None}, python=sys.executable)

    assert forked.stdout(0) == forked.stdout(1)
    assert forked.result()[1:] == cold.result()[1:]
    assert forked.result()[0] == ["<built-in function default_int_handler>", *cold.result()[0][1:]]


@pytest.mark.parametrize("arguments", [["--version"], ["findings", "no-such-path"]])
def test_a_forked_command_prints_and_exits_as_a_cold_one_does(tmp_path, arguments):
    assert vars(cli(*arguments, cwd=tmp_path)) == vars(cli(*arguments, cwd=tmp_path, cold=True))


def test_a_free_port_goes_to_nobody_else_and_can_be_listened_on():
    ports = [free_port() for _ in range(500)]

    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()
