# What the batch scripts beside this file share.

# On the shared file system, so that one folder has every node's store.
export RANKWATCH_DIR="${RANKWATCH_DIR:-$PWD/rankwatch-runs}"
# A requeued job keeps its id, and becomes a new attempt of the same run.
export RANKWATCH_RUN_ID="job-$SLURM_JOB_ID"
# Other users share the network. srun hands this to every node.
RANKWATCH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RANKWATCH_TOKEN

# launch SCRIPT [ARGUMENTS]: one rank for each GPU.
launch() {
    local gpus first_node
    # SLURM writes it as it was asked for: 8, h100:8, or a100:4,h100:4.
    gpus=$(($(sed -E 's/[^,]*://g; s/,/+/g' <<<"$SLURM_GPUS_PER_NODE")))
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    # SLURM kills all of a step's processes when its tasks end. `rankwatch run` lasts until the last verdict.
    srun --whole --cpu-bind=none bash -c '
        export OTEL_RESOURCE_ATTRIBUTES="slurm.node.name=$SLURMD_NODENAME,${OTEL_RESOURCE_ATTRIBUTES:-}"
        exec rankwatch run -- torchrun --node-rank "$SLURM_NODEID" "$@"' task \
        --nnodes "$SLURM_NNODES" --nproc-per-node "$gpus" \
        --master-addr "$first_node" --master-port "${MASTER_PORT:-29500}" "$@"
}

# latest_critical ATTEMPT: the kind and step of the first critical finding in the latest attempt that has
# one, from ATTEMPT on. It prints nothing if there is none.
latest_critical() {
    { rankwatch findings "$RANKWATCH_DIR/$RANKWATCH_RUN_ID" --json || true; } | python -c '
import json, sys
found = [one for one in json.load(sys.stdin) if one["severity"] == "critical" and one["attempt"] >= int(sys.argv[1])]
if found:
    first = max(found, key=lambda one: one["attempt"])
    print(first["kind"], "at step", first["step"])' "$1"
}
