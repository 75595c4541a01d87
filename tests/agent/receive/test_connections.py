"""Who may connect to an agent, and how many."""

import contextlib
import http.client
import resource
import socket
import ssl

import grpc
import pytest
import trustme

from rankwatch_agent.otlp.signals import PROTOBUF, SHAPES
from rig import clean_env, cli, peers
from rig.certificates import tls_variables
from rig.peers import AgentProcess, spans_body


def status_of(port, path, context):
    with contextlib.closing(
        http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=60)
    ) as to:
        body = spans_body("one") if path.startswith("/v1") else None
        to.request("POST" if body else "GET", path, body, {"Content-Type": PROTOBUF})
        return to.getresponse().status


def export(address, credentials):
    with grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(f"/{SHAPES['traces'].service}/Export")(spans_body("one"), timeout=60)


def test_mutual_tls_admits_only_the_authority_s_senders_and_anyone_s_health_probe(tmp_path, keep):
    authority = trustme.CA()
    agent = keep(AgentProcess(tmp_path, "--grpc", "127.0.0.1:0", env=tls_variables(tmp_path, authority)))
    known, stranger = authority.issue_cert("rank"), trustme.CA().issue_cert("rank")

    def over_http(certificate=None):
        context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        if certificate:
            certificate.configure_cert(context)
        return context

    def over_grpc(certificate=None):
        pems = (certificate.private_key_pem, certificate.cert_chain_pems[0]) if certificate else ()
        return grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *(pem.bytes() for pem in pems))

    assert "with mutual TLS" in agent.stderr
    assert status_of(agent.port, "/v1/traces", over_http(known)) == 200
    assert export(agent.grpc_address, over_grpc(known)) == b""
    statuses = [status_of(agent.port, path, over_http()) for path in ("/v1/traces", "/metrics", "/healthz")]
    assert statuses == [401, 401, 200]
    with pytest.raises(OSError):
        status_of(agent.port, "/v1/traces", over_http(stranger))
    with pytest.raises((OSError, http.client.HTTPException)):
        agent.request("/healthz")
    for certificate in (None, stranger):
        with pytest.raises(grpc.RpcError):
            export(agent.grpc_address, over_grpc(certificate))


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("CERTIFICATE", "cannot load /no/such.pem"), ("CLIENT_CA", "needs RANKWATCH_TLS_CERT")],
)
def test_an_agent_never_falls_back_to_plain_text(tmp_path, variable, cause):
    env = clean_env(**{f"RANKWATCH_TLS_{variable}": "/no/such.pem"})
    done = cli("agent", "--dir", tmp_path, "--http", "127.0.0.1:0", env=env)

    assert done.returncode == 2 and cause in done.stderr


def test_idle_connections_past_the_limit_on_files_lock_nobody_out(tmp_path, keep, monkeypatch):
    limited = tmp_path / "rankwatch"
    limited.write_text(f'#!/bin/sh\nulimit -n 256\nexec "{peers.BIN}/rankwatch" "$@"\n')
    limited.chmod(0o700)
    monkeypatch.setattr(peers, "BIN", tmp_path)
    agent = keep(AgentProcess(tmp_path, "--grpc", "127.0.0.1:0"))
    assert resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE) == (256, 256)

    with contextlib.ExitStack() as idle:
        for port in (int(agent.grpc_address.rpartition(":")[2]), agent.port):
            for _ in range(300):
                idle.enter_context(socket.create_connection(("127.0.0.1", port)))

        assert agent.request("/healthz").status == 200
        assert agent.request("/v1/traces", spans_body("one")).status == 200
