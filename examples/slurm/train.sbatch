#!/bin/bash
# From the repository's root: sbatch examples/slurm/train.sbatch [ARGUMENTS]
#SBATCH --job-name=gpt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# One task starts all of a node's ranks, and would otherwise get one CPU for them.
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

source examples/slurm/launch.sh
launch examples/train_gpt.py "$@"

# Failing keeps an afterok job from building on this one. An attempt before a requeue has left nothing behind.
critical=$(latest_critical "${SLURM_RESTART_COUNT:-0}")
[ -z "$critical" ]
