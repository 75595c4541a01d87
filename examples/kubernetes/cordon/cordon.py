#!/usr/bin/env python3
"""Cordons the node that a finding proves faulty. It needs only Python, and the rights in rbac.yaml."""

import json
import os
import socket
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import quote

ACCOUNT = Path(sys.argv[1] if sys.argv[1:] else "/var/run/secrets/kubernetes.io/serviceaccount")


def cordon(node: str, reason: str) -> None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    patch = {"spec": {"unschedulable": True}, "metadata": {"annotations": {"rankwatch/reason": reason}}}
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port}/api/v1/nodes/{quote(node, safe='')}",
        json.dumps(patch).encode(),
        {
            "Authorization": f"Bearer {(ACCOUNT / 'token').read_text().strip()}",
            "Content-Type": "application/merge-patch+json",
        },
        method="PATCH",
    )
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
    urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(request, timeout=20).close()


finding = json.load(sys.stdin)
# Empty for a tie, and for whatever a bug in the job can cause.
for suspect in finding["faulty_hosts"]:
    # A pod's host name is not its node's.
    name = os.environ.get("K8S_NODE_NAME", suspect) if suspect == socket.gethostname() else suspect
    try:
        cordon(name, f"{finding['kind']} in run {finding['run']}")
    except OSError as error:
        print(f"{name}: {error}", file=sys.stderr)
        is_final = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
        sys.exit(1 if is_final else os.EX_TEMPFAIL)
