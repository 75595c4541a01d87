# The names are the same whether metrics are pushed as OTLP or scraped from an agent.
groups:
  - name: rankwatch-findings
    rules:
      # Findings of the last 15 minutes. Not increase(): that needs two samples, and a job's first
      # finding may be the only sample that Prometheus ever gets.
      - record: rankwatch:findings:recent
        expr: |
          sum by (job, rankwatch_run_id, kind, severity) (
            last_over_time(rankwatch_findings_total{severity!="info"}[15m])
            - (rankwatch_findings_total offset 15m or 0 * last_over_time(rankwatch_findings_total[15m]))
            > 0
          )
      - alert: RankwatchCanary
        expr: rankwatch:findings:recent{kind="canary"}
        annotations:
          summary: "A known-answer computation came out wrong in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#canary
      - alert: RankwatchCheckpoint
        expr: rankwatch:findings:recent{kind="checkpoint"}
        annotations:
          summary: "A checkpoint is damaged, incomplete or failed to save in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#checkpoint
      - alert: RankwatchConfigDrift
        expr: rankwatch:findings:recent{kind="config_drift"}
        annotations:
          summary: "Ranks of one job differ in versions or settings in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#config_drift
      - alert: RankwatchGradientOutlier
        expr: rankwatch:findings:recent{kind="gradient_outlier"}
        annotations:
          summary: "One rank's gradient departs from its peers' in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#gradient_outlier
      - alert: RankwatchHang
        expr: rankwatch:findings:recent{kind="hang"}
        annotations:
          summary: "The job has stopped making progress in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#hang
      - alert: RankwatchHardware
        expr: rankwatch:findings:recent{kind="hardware"}
        annotations:
          summary: "A node or a GPU reports a fault in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#hardware
      - alert: RankwatchLossScale
        expr: rankwatch:findings:recent{kind="loss_scale"}
        annotations:
          summary: "The loss scaler keeps skipping steps in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#loss_scale
      - alert: RankwatchMemoryGrowth
        expr: rankwatch:findings:recent{kind="memory_growth"}
        annotations:
          summary: "Memory keeps growing and will run out in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#memory_growth
      - alert: RankwatchNoLearning
        expr: rankwatch:findings:recent{kind="no_learning"}
        annotations:
          summary: "The weights have stopped moving in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#no_learning
      - alert: RankwatchNonFinite
        expr: rankwatch:findings:recent{kind="non_finite"}
        annotations:
          summary: "A NaN or an infinity appeared in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#non_finite
      - alert: RankwatchOptimizerState
        expr: rankwatch:findings:recent{kind="optimizer_state"}
        annotations:
          summary: "Optimizer state holds an impossible value in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#optimizer_state
      - alert: RankwatchRankFailure
        expr: rankwatch:findings:recent{kind="rank_failure"}
        annotations:
          summary: "A rank raised or was killed in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#rank_failure
      - alert: RankwatchRecomputeMismatch
        expr: rankwatch:findings:recent{kind="recompute_mismatch"}
        annotations:
          summary: "The same computation gave two results in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#recompute_mismatch
      - alert: RankwatchRepeatedData
        expr: rankwatch:findings:recent{kind="repeated_data"}
        annotations:
          summary: "Batches or random numbers repeat in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#repeated_data
      - alert: RankwatchReplicaDivergence
        expr: rankwatch:findings:recent{kind="replica_divergence"}
        annotations:
          summary: "Replicas of a weight differ between ranks in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#replica_divergence
      - alert: RankwatchResume
        expr: rankwatch:findings:recent{kind="resume"}
        annotations:
          summary: "A resume lost part of what was saved in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#resume
      - alert: RankwatchSlowdown
        expr: rankwatch:findings:recent{kind="slowdown"}
        annotations:
          summary: "Steps have become slower in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#slowdown
      - alert: RankwatchSpike
        expr: rankwatch:findings:recent{kind="spike"}
        annotations:
          summary: "The loss or the gradient norm spiked in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#spike
      - alert: RankwatchStalledParameter
        expr: rankwatch:findings:recent{kind="stalled_parameter"}
        annotations:
          summary: "A parameter gets gradients and does not change in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#stalled_parameter
      - alert: RankwatchStraggler
        expr: rankwatch:findings:recent{kind="straggler"}
        annotations:
          summary: "One rank holds the others up in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#straggler
      - alert: RankwatchTrainingLoop
        expr: rankwatch:findings:recent{kind="training_loop"}
        annotations:
          summary: "The training loop mishandles gradients in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#training_loop
      - alert: RankwatchWeightCorruption
        expr: rankwatch:findings:recent{kind="weight_corruption"}
        annotations:
          summary: "A bit of a weight or of optimizer state flipped in run {{ $labels.rankwatch_run_id }}."
          runbook: docs/runbooks.md#weight_corruption

  - name: rankwatch-delivery
    rules:
      # When a whole node goes, no agent is left to report it.
      - alert: RankwatchRunSilent
        expr: |
          time() - max by (job, rankwatch_run_id) (last_over_time(rankwatch_train_last_progress_seconds[2h])) > 1800
          unless on (job, rankwatch_run_id) (
            rankwatch_train_step
            or last_over_time(rankwatch_train_finished[2h]) == 1
            or last_over_time(rankwatch_findings_total{kind="rank_failure"}[2h]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.rankwatch_run_id }} has sent nothing for 30 minutes, and did not finish."
          runbook: docs/runbooks.md#run-silent
      - alert: RankwatchForwardingPaused
        expr: max by (destination) (rankwatch_agent_paused) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.destination }} refuses an agent's credentials."
          runbook: docs/runbooks.md#forwarding-paused
      - alert: RankwatchDataLost
        expr: |
          sum by (job, rankwatch_run_id) (
            increase(rankwatch_sdk_dropped_records_total[15m]) > 0
            or increase(rankwatch_agent_dropped_total[15m]) > 0
            or increase(rankwatch_agent_rejected_total[15m]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: Telemetry was dropped, or refused by a backend.
          runbook: docs/runbooks.md#data-lost
      - alert: RankwatchPreflightFailed
        expr: max by (host_name, check) (last_over_time(rankwatch_preflight_failed[15m])) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.host_name }} failed the preflight check {{ $labels.check }}."
          runbook: docs/runbooks.md#preflight-failed
