#!/usr/bin/env python3
"""Drains the node that a finding proves faulty. The job's user must be allowed to, as an operator is.

export RANKWATCH_ON_FINDING=$PWD/examples/slurm/drain.py
"""

import json
import os
import subprocess
import sys

finding = json.load(sys.stdin)
reason = f"rankwatch: {finding['kind']} in run {finding['run']}"
# Empty for a tie, and for whatever a bug in the job can cause.
for host in finding["faulty_hosts"]:
    # SLURM may know the host by another name, and knows it without its domain.
    short = host.partition(".")[0]
    aliases = subprocess.run(["scontrol", "show", "aliases", short], capture_output=True, text=True)
    node = ",".join(aliases.stdout.split()) or short
    update = ["scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}"]
    done = subprocess.run(update, capture_output=True, text=True)
    if done.returncode:
        sys.stderr.write(done.stdout + done.stderr)
        sys.exit(os.EX_TEMPFAIL if "Unable to contact" in done.stderr else 1)
