# Prometheus rules for the mesh. docs/monitoring.md explains them, and has each alert's runbook.
#
# An alert on a five-minute ratio waits six minutes, so that one failure on a quiet edge, which
# stays in the ratio for five, wakes nobody.
groups:
  - name: agent-reach-slos
    rules:
      - record: agent_peer:reach_calls:rate5m
        expr: sum by (agent, peer) (rate(reach_calls_total{direction="outbound"}[5m]))
      # Any 5xx, and the 4xx errors that are no fault of the request.
      - record: agent_peer:reach_failed_calls:rate5m
        expr: |
          sum by (agent, peer) (
            rate(reach_calls_total{direction="outbound", class="5xx"}[5m])
            or rate(reach_errors_total{direction="outbound", code=~"agent_not_found|signature_invalid|outcome_unknown"}[5m])
          )
          or 0 * agent_peer:reach_calls:rate5m
      - record: agent_peer:reach_success:ratio_rate5m
        expr: 1 - agent_peer:reach_failed_calls:rate5m / (agent_peer:reach_calls:rate5m > 0)
      - record: mesh:reach_success:ratio_rate5m
        expr: 1 - sum(agent_peer:reach_failed_calls:rate5m) / (sum(agent_peer:reach_calls:rate5m) > 0)
      - alert: ReachSuccessLow
        expr: agent_peer:reach_success:ratio_rate5m < 0.99
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls from {{ $labels.agent }} to {{ $labels.peer }} succeed"
          runbook: docs/monitoring.md#reachsuccesslow

      - record: peer_le:reach_call_duration_seconds_bucket:rate5m
        expr: sum by (peer, le) (rate(reach_call_duration_seconds_bucket{direction="outbound", peer!="unknown"}[5m]))
      # With no calls a quantile is NaN, which the comparison drops.
      - record: peer:reach_latency_seconds:quantile5m
        expr: histogram_quantile(0.5, peer_le:reach_call_duration_seconds_bucket:rate5m) >= 0
        labels: {quantile: "0.5"}
      - record: peer:reach_latency_seconds:quantile5m
        expr: histogram_quantile(0.95, peer_le:reach_call_duration_seconds_bucket:rate5m) >= 0
        labels: {quantile: "0.95"}
      - record: peer:reach_latency_seconds:quantile5m
        expr: histogram_quantile(0.99, peer_le:reach_call_duration_seconds_bucket:rate5m) >= 0
        labels: {quantile: "0.99"}
      # These suit agents that wait on a language model. Each is one of the histogram's bounds.
      - alert: ReachLatencyHigh
        expr: |
          peer:reach_latency_seconds:quantile5m{quantile="0.5"} > 5
          or peer:reach_latency_seconds:quantile5m{quantile="0.95"} > 10
          or peer:reach_latency_seconds:quantile5m{quantile="0.99"} > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.quantile }} quantile of calls to {{ $labels.peer }} is {{ $value | humanizeDuration }}"
          runbook: docs/monitoring.md#reachlatencyhigh

      # Replicas that share a store each report the same calls.
      - alert: ReachOutcomeUnknown
        expr: max by (agent) (reach_unknown_outcomes) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} keyed calls to {{ $labels.agent }} may or may not have run"
          runbook: docs/monitoring.md#reachoutcomeunknown

      # Counted by the caller, which also sees the called sidecar die.
      - record: agent:reach_session_interruptions:ratio_rate5m
        expr: |
          sum by (agent) (rate(reach_session_calls_total{state="interrupted"}[5m]))
          / (sum by (agent) (rate(reach_session_calls_total[5m])) > 0)
      - alert: ReachSessionsInterrupted
        expr: agent:reach_session_interruptions:ratio_rate5m > 0.01
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the turns that {{ $labels.agent }} sends are interrupted"
          runbook: docs/monitoring.md#reachsessionsinterrupted

      # Attempts are rare, so a time without any counts as one without failures.
      - record: agent:reach_registration_failures:ratio_rate5m
        expr: |
          sum by (agent) (rate(reach_registration_failures_total[5m]))
          / clamp_min(sum by (agent) (rate(reach_registrations_total[5m])), 1e-9)
      - alert: ReachRegistrationFailing
        expr: agent:reach_registration_failures:ratio_rate5m > 0.01
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts to register {{ $labels.agent }} fail"
          runbook: docs/monitoring.md#reachregistrationfailing

  - name: agent-reach-health
    rules:
      - alert: ReachStoreLostData
        expr: max by (agent) (reach_store_lost) > 0
        labels: {severity: critical}
        annotations:
          summary: "Redis has lost data of {{ $labels.agent }}"
          runbook: docs/monitoring.md#reachstorelostdata
      # Caches and any one agent's keys stop near three quarters.
      - alert: ReachStoreNearlyFull
        expr: max(reach_store_memory_ratio) > 0.85
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Redis is {{ $value | humanizePercentage }} full"
          runbook: docs/monitoring.md#reachstorenearlyfull
      - alert: ReachStoreQuota
        expr: max by (agent, of) (reach_store_quota_ratio) > 0.9
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} has {{ $value | humanizePercentage }} of the {{ $labels.of }} that it may keep"
          runbook: docs/monitoring.md#reachstorequota
      # The issuer's certificates are renewed at half of their life, and cert-manager's at a third.
      - alert: ReachCertificateExpiring
        expr: |
          min by (agent) (
            reach_certificate_expiry_seconds < clamp_max(reach_certificate_lifetime_seconds / 4, 30 * 86400)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.agent }} expires in {{ $value | humanizeDuration }}"
          runbook: docs/monitoring.md#reachcertificateexpiring
      - alert: ReachCertificateExpiring
        expr: |
          min by (agent) (
            reach_certificate_expiry_seconds < clamp_max(reach_certificate_lifetime_seconds / 12, 2 * 86400)
          )
        labels: {severity: critical}
        annotations:
          summary: "A certificate of {{ $labels.agent }} expires in {{ $value | humanizeDuration }}"
          runbook: docs/monitoring.md#reachcertificateexpiring
      # The mesh has one key, so it raises one alert.
      - alert: ReachSigningKeyOld
        expr: max(reach_signing_key_age_seconds) > 90 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The signing key is over 90 days old"
          runbook: docs/monitoring.md#reachsigningkeyold
      # increase() extrapolates, so 1.5 parts one pause from two.
      - alert: ReachGCPauses
        expr: increase(reach_agent_long_pauses_total[15m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} at {{ $labels.instance }} keeps pausing for over 2 s"
          runbook: docs/monitoring.md#reachgcpauses
      - record: agent_reason:reach_suspicious_results:ratio_rate5m
        expr: |
          sum by (agent, reason) (rate(reach_suspicious_results_total[5m]))
          / on (agent) group_left ()
          (sum by (agent) (rate(reach_calls_total{direction="inbound", class="2xx"}[5m])) > 0)
      - alert: ReachSuspiciousResults
        expr: agent_reason:reach_suspicious_results:ratio_rate5m > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.agent }} are suspicious ({{ $labels.reason }})"
          runbook: docs/monitoring.md#reachsuspiciousresults
      - alert: ReachReloadFailed
        expr: max by (agent, of) (reach_reload_failed) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} cannot reload its {{ $labels.of }}"
          runbook: docs/monitoring.md#reachreloadfailed

  - name: agent-reach-control
    rules:
      # Only where one has been seen, since a mesh outside Kubernetes has none.
      - alert: ReachControlDown
        expr: count(last_over_time(reach_control_ready[1d])) unless count(reach_control_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of the control plane is ready"
          runbook: docs/monitoring.md#reachcontroldown
      - alert: ReachControlFailing
        expr: sum(rate(reach_control_grants_total{result="failed"}[5m])) > 0
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: "The issuer fails to give certificates"
          runbook: docs/monitoring.md#reachcontrolfailing
      - alert: ReachControlStoreDown
        expr: max by (store) (reach_control_store_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The control plane cannot use {{ $labels.store }}"
          runbook: docs/monitoring.md#reachcontrolstoredown
      - alert: ReachNetworkPolicyMissing
        expr: min(reach_control_unprotected_namespaces) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} namespaces with agents may lack the NetworkPolicy"
          runbook: docs/monitoring.md#reachnetworkpolicymissing
      - alert: ReachSidecarsOutdated
        expr: min(reach_control_outdated_sidecars) > 0
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods have an outdated sidecar"
          runbook: docs/monitoring.md#reachsidecarsoutdated
