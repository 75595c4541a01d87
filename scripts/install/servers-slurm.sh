#!/usr/bin/env bash
# A real SLURM for the cluster examples. The tests start its daemons, in namespaces of their own.
set -euo pipefail

bash scripts/install/debian.sh slurmctld slurmd slurm-client iproute2
