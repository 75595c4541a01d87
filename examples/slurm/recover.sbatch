#!/bin/bash
# A job that halts on a critical finding, and is requeued without the faulty node. From the repository's root:
#   sbatch examples/slurm/recover.sbatch examples/recovery/train.py checkpoints
#SBATCH --job-name=recover
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MAX_RESTARTS=3
export RANKWATCH_HALT=critical
source examples/slurm/launch.sh

launch "$@" && exit
give_up() { echo "not restarting: $1" >&2 && exit 1; }

fault=$(latest_critical "${SLURM_RESTART_COUNT:-0}") || true
[ -n "$fault" ] || give_up "the job failed with no critical finding"
# One line for each restart of ours. SLURM's own count also has preemptions.
faults="$RANKWATCH_DIR/$RANKWATCH_RUN_ID.faults"
touch "$faults"
if grep -qxF "$fault" "$faults"; then give_up "$fault has come back, so it is in the job or its data"; fi
[ "$(wc -l <"$faults")" -lt $MAX_RESTARTS ] || give_up "$fault, after $MAX_RESTARTS restarts"
echo "$fault" >>"$faults"

# Exits 1 when it names a node, and leaves the file as it is when it would name too many.
excluded=$(mktemp)
rankwatch fleet "$RANKWATCH_DIR" --exclude-file "$excluded" --max-percent 50 || true
scontrol show job "$SLURM_JOB_ID" | sed -n 's/.*ExcNodeList=//p' | grep -vxF '(null)' >>"$excluded" || true
nodes=$(paste -sd, "$excluded") && rm "$excluded"

# Only a waiting job's nodes can be changed. The requeue signals this script, which has until SLURM's
# KillWait to finish. The hold keeps the job from starting in between.
echo "restarting after $fault${nodes:+, without $nodes}"
trap '' TERM
scontrol requeuehold "$SLURM_JOB_ID"
[ -z "$nodes" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$nodes" || true
scontrol release "$SLURM_JOB_ID"
