"""Names in exported telemetry that belong to no record."""

# On a finding's event and on its counter. Several suspects are joined by commas.
SUSPECT_HOST = "rankwatch.suspect.host"
SUSPECT_NODE = "rankwatch.suspect.k8s_node"
SUSPECT_DEVICE = "rankwatch.suspect.device"

# Once for each distinct snapshot of an attempt. The hash is also on the resources of the ranks that have it.
ENVIRONMENT_EVENT = "rankwatch.environment"
ENVIRONMENT_HASH = "rankwatch.environment.hash"

# Stands in for the span of a step that the job's spans have joined, and that never ended under its number.
UNFINISHED_STEP_SPAN = "train.unfinished_step"
