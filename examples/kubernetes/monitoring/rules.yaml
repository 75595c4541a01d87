# Written by `make references` from collector-config/prometheus/rules.yml.
# It needs the Prometheus Operator, and the labels that your Prometheus selects its rules by.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: rankwatch
spec:
  # The names are the same whether metrics are pushed as OTLP or scraped from an agent.
  # Each runbook_url opens the runbooks dashboard. Replace localhost:3000 with the address of your Grafana.
  groups:
    - name: rankwatch-findings
      rules:
        # These two are few series, so the rules below can look far back in them.
        - record: rankwatch:findings:count
          expr: last_over_time(rankwatch_findings_total{severity!="info"}[15m]) > 0
        - record: rankwatch:train:last_progress
          expr: max by (job, rankwatch_run_id, rankwatch_run_attempt) (rankwatch_train_last_progress_seconds)
        # Findings of the last 15 minutes. Not increase(): that needs two samples, and a job's first
        # finding may be the only sample that Prometheus ever gets. The earlier count outlasts a gap.
        - record: rankwatch:findings:recent
          expr: |
            sum by (
              job, rankwatch_run_id, rankwatch_run_attempt, kind, severity,
              rankwatch_suspect_host, rankwatch_suspect_k8s_node, rankwatch_suspect_device
            ) (
              rankwatch:findings:count - (
                last_over_time(rankwatch:findings:count[1d] offset 15m)
                or rankwatch_findings_total{severity!="info"} offset 15m
                or 0 * rankwatch:findings:count
              ) > 0
            )
        - alert: RankwatchCanary
          expr: rankwatch:findings:recent{kind="canary"}
          annotations:
            summary: "A known-answer computation came out wrong in run {{ $labels.rankwatch_run_id }}."
            description: &suspects >-
              {{ with $labels.rankwatch_suspect_host }}Suspect: {{ . }}{{ else }}No host is singled out{{ end }}
              {{- with $labels.rankwatch_suspect_k8s_node }}, on node {{ . }}{{ end }}
              {{- with $labels.rankwatch_suspect_device }}, GPU {{ . }}{{ end }}.
            runbook: docs/runbooks.md#canary
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=8545
        - alert: RankwatchCheckpoint
          expr: rankwatch:findings:recent{kind="checkpoint"}
          annotations:
            summary: "A checkpoint is damaged, incomplete or failed to save in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#checkpoint
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=21662
        - alert: RankwatchConfigDrift
          expr: rankwatch:findings:recent{kind="config_drift"}
          annotations:
            summary: "Ranks of one job differ in versions or settings in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#config_drift
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=81548
        - alert: RankwatchGradientOutlier
          expr: rankwatch:findings:recent{kind="gradient_outlier"}
          annotations:
            summary: "One rank's gradient departs from its peers' in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#gradient_outlier
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=89801
        - alert: RankwatchHang
          # It lasts while the agent reports, and the job makes no step or has yet to make its first.
          expr: |
            rankwatch:findings:recent{kind="hang"}
            or sum by (
              job, rankwatch_run_id, rankwatch_run_attempt, kind, severity,
              rankwatch_suspect_host, rankwatch_suspect_k8s_node, rankwatch_suspect_device
            ) (rankwatch_findings_total{kind="hang", severity!="info"} > 0)
            and on (job, rankwatch_run_id, rankwatch_run_attempt) (
              time() - last_over_time(rankwatch:train:last_progress[7d]) > 840
              or on (job, rankwatch_run_id, rankwatch_run_attempt) (
                rankwatch_train_finished == 0
                unless on (job, rankwatch_run_id, rankwatch_run_attempt) rankwatch:train:last_progress
              )
            )
            unless on (job, rankwatch_run_id, rankwatch_run_attempt)
              min by (job, rankwatch_run_id, rankwatch_run_attempt) (rankwatch_train_finished) == 1
          annotations:
            summary: "The job has stopped making progress in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#hang
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=88309
        - alert: RankwatchHardware
          expr: rankwatch:findings:recent{kind="hardware"}
          annotations:
            summary: "A node or a GPU reports a fault in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#hardware
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=99744
        - alert: RankwatchLossScale
          expr: rankwatch:findings:recent{kind="loss_scale"}
          annotations:
            summary: "The loss scaler keeps skipping steps in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#loss_scale
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=94147
        - alert: RankwatchMemoryGrowth
          expr: rankwatch:findings:recent{kind="memory_growth"}
          annotations:
            summary: "Memory keeps growing and will run out in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#memory_growth
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=25051
        - alert: RankwatchNoLearning
          expr: rankwatch:findings:recent{kind="no_learning"}
          annotations:
            summary: "The weights have stopped moving in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#no_learning
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=93059
        - alert: RankwatchNonFinite
          expr: rankwatch:findings:recent{kind="non_finite"}
          annotations:
            summary: "A NaN or an infinity appeared in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#non_finite
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=62934
        - alert: RankwatchOptimizerState
          expr: rankwatch:findings:recent{kind="optimizer_state"}
          annotations:
            summary: "Optimizer state holds an impossible value in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#optimizer_state
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=25440
        - alert: RankwatchRankFailure
          expr: rankwatch:findings:recent{kind="rank_failure"}
          annotations:
            summary: "A rank raised or was killed in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#rank_failure
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=73427
        - alert: RankwatchRecomputeMismatch
          expr: rankwatch:findings:recent{kind="recompute_mismatch"}
          annotations:
            summary: "The same computation gave two results in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#recompute_mismatch
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=18548
        - alert: RankwatchRepeatedData
          expr: rankwatch:findings:recent{kind="repeated_data"}
          annotations:
            summary: "Batches or random numbers repeat in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#repeated_data
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=62484
        - alert: RankwatchReplicaDivergence
          expr: rankwatch:findings:recent{kind="replica_divergence"}
          annotations:
            summary: "Replicas of a weight differ between ranks in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#replica_divergence
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=67257
        - alert: RankwatchResume
          expr: rankwatch:findings:recent{kind="resume"}
          annotations:
            summary: "A resume lost part of what was saved in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#resume
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=14592
        - alert: RankwatchSlowdown
          expr: rankwatch:findings:recent{kind="slowdown"}
          annotations:
            summary: "Steps have become slower in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#slowdown
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=33980
        - alert: RankwatchSpike
          expr: rankwatch:findings:recent{kind="spike"}
          annotations:
            summary: "The loss or the gradient norm spiked in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#spike
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=20042
        - alert: RankwatchStalledParameter
          expr: rankwatch:findings:recent{kind="stalled_parameter"}
          annotations:
            summary: "A parameter gets gradients and does not change in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#stalled_parameter
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=48455
        - alert: RankwatchStraggler
          expr: rankwatch:findings:recent{kind="straggler"}
          annotations:
            summary: "One rank holds the others up in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#straggler
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=27064
        - alert: RankwatchTrainingLoop
          expr: rankwatch:findings:recent{kind="training_loop"}
          annotations:
            summary: "The training loop mishandles gradients in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#training_loop
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=69389
        - alert: RankwatchWeightCorruption
          expr: rankwatch:findings:recent{kind="weight_corruption"}
          annotations:
            summary: "A bit of a weight or of optimizer state flipped in run {{ $labels.rankwatch_run_id }}."
            description: *suspects
            runbook: docs/runbooks.md#weight_corruption
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=54604

    - name: rankwatch-delivery
      rules:
        - record: rankwatch:attempt:ended
          expr: |
            max by (job, rankwatch_run_id, rankwatch_run_attempt) (
              last_over_time(rankwatch_train_finished[2h]) == 1
              or last_over_time(rankwatch_findings_total{kind="rank_failure"}[2h]) > 0
            )
        # When a whole node goes, no agent is left to report it. Only the latest attempt counts.
        - alert: RankwatchRunSilent
          expr: |
            max by (job, rankwatch_run_id) (
              time() - topk by (job, rankwatch_run_id) (1, max by (job, rankwatch_run_id, rankwatch_run_attempt) (
                last_over_time(rankwatch_train_last_progress_seconds[2h])
              )) > 1800
              unless on (job, rankwatch_run_id, rankwatch_run_attempt) rankwatch:attempt:ended
            )
            unless on (job, rankwatch_run_id) rankwatch_train_step
          labels:
            severity: warning
          annotations:
            summary: "Run {{ $labels.rankwatch_run_id }} has sent nothing for 30 minutes, and did not finish."
            runbook: docs/runbooks.md#run-silent
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=99443
        # An agent cannot say so through the destination that refuses it. Then its silence has to.
        - alert: RankwatchForwardingPaused
          expr: |
            max by (destination) (
              rankwatch_agent_paused == 1
              or (
                last_over_time(rankwatch_agent_paused{signal=~"metrics|"}[1h]) unless rankwatch_agent_paused
                unless on (job, rankwatch_run_id, rankwatch_run_attempt) rankwatch:attempt:ended
              )
            )
          for: 2m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.destination }} refuses an agent's credentials, or the agent has fallen silent."
            runbook: docs/runbooks.md#forwarding-paused
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=58334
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
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=3527
        - alert: RankwatchPreflightFailed
          expr: max by (host_name, check) (last_over_time(rankwatch_preflight_failed[15m])) == 1
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.host_name }} failed the preflight check {{ $labels.check }}."
            runbook: docs/runbooks.md#preflight-failed
            runbook_url: http://localhost:3000/d/rankwatch-runbooks?viewPanel=51157
