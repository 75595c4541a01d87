"""What real jobs export through a gateway and through a long-lived agent, over mutual TLS."""

import trustme

from rankwatch.schema.findings import FINDING_EVENT, FINDINGS
from rankwatch.schema.telemetry import ENVIRONMENT_EVENT, SUSPECT_HOST, SUSPECT_NODE
from rankwatch_agent.enrich.resources import scalar_attributes
from rankwatch_agent.store.run_folder import open_run
from rig import run_job
from rig.certificates import tls_variables
from rig.peers import AgentProcess, stored_items

# Only the gateway's vote sees it: each node has one rank.
DIVERGE = """
    import socket
    from rig.training import *

    socket.gethostname = lambda: f"n{RANK}"
    model, called, optimizer = set_up()
    for step in range(6):
        optimizer.zero_grad()
        inputs, targets = batch(step)
        nn.functional.mse_loss(called(inputs), targets).backward()
        if (step, RANK) == (3, 2):
            optimizer.param_groups[0]["lr"] *= 2
        optimizer.step()
    finish()
"""


def test_the_gateway_names_the_other_node_and_one_node_exports_the_environment(tmp_path):
    env = {**tls_variables(tmp_path, trustme.CA()), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    nodes = {rank: {"NODE_NAME": f"machine-{rank}"} for rank in range(3)}
    job = run_job(tmp_path, DIVERGE, ranks=3, nodes=3, env=env, rank_env=nodes)

    logs = stored_items(job.run, "logs")
    ((resource, event),) = [
        (resource, attributes)
        for resource, log in logs
        for attributes in [scalar_attributes(log.attributes)]
        if log.event_name == FINDING_EVENT and attributes["rankwatch.finding.kind"] == "replica_divergence"
    ]
    suspect = {SUSPECT_HOST: "n2", SUSPECT_NODE: "machine-2"}
    assert (resource["host.name"], resource["k8s.node.name"], resource["dl.rank"]) == ("n2", "machine-2", 2)
    assert suspect.items() <= event.items()
    counts = [
        point.as_double
        for _, metric in stored_items(job.run, "metrics")
        if metric.name == FINDINGS.name
        for point in metric.sum.data_points
        if {**suspect, "kind": "replica_divergence"}.items() <= scalar_attributes(point.attributes).items()
    ]
    assert (counts[0], counts[-1]) == (0, 1)
    assert sum(log.event_name == ENVIRONMENT_EVENT for _, log in logs) == 1


def test_a_name_that_is_launched_again_through_a_long_lived_agent_is_a_new_attempt(tmp_path, keep):
    tls = tls_variables(tmp_path, trustme.CA())
    agent = keep(AgentProcess(tmp_path, env=tls))
    env = {**tls, "RANKWATCH_AGENT": f"https://127.0.0.1:{agent.port}", "RANKWATCH_RUN_ID": "again"}
    # Exit waits only a moment for the agent, and each call returns after a round of sending.
    script = """
        import rankwatch.startup
        rankwatch.step()
        for _ in range(2):
            rankwatch.startup.session().await_findings(timeout_s=100)
    """
    for launch in range(3):
        run_job(tmp_path / f"job-{launch}", script, env=env, torch=False)
        # The first release left no claim.
        for claim in agent.runs.glob("again/.attempt-0"):
            claim.unlink()

    spans = stored_items(open_run(agent.runs), "traces")
    assert [resource["rankwatch.run.attempt"] for resource, _ in spans] == [0, 1, 2]
    assert len({span.span_id for _, span in spans}) == 3
