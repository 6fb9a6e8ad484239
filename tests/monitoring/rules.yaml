# promtool test rules tests/monitoring/rules.yaml
# Each case has series that must raise the alert beside some that must not.
rule_files: [../../k8s/monitoring/rules.yaml]
evaluation_interval: 1m
tests:
  - name: success
    interval: 1m
    input_series:
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/failing",class="2xx"}', values: 0+980x20}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/failing",class="5xx"}', values: 0+20x20}
      # The same calls again, which must not count twice.
      - {series: 'reach_errors_total{agent="d/a",direction="outbound",peer="d/failing",code="timeout"}', values: 0+20x20}
      - {series: 'reach_calls_total{agent="d/failing",direction="inbound",peer="d/a",class="5xx"}', values: 0+20x20}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/within",class="2xx"}', values: 0+995x20}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/within",class="5xx"}', values: 0+5x20}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/strict",class="4xx"}', values: 0+50x20}
      - {series: 'reach_errors_total{agent="d/a",direction="outbound",peer="d/strict",code="forbidden"}', values: 0+50x20}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="unknown",class="4xx"}', values: 0+5x20}
      - {series: 'reach_errors_total{agent="d/a",direction="outbound",peer="unknown",code="agent_not_found"}', values: 0+5x20}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/once",class="5xx"}', values: 0x5 1x15}
    promql_expr_test:
      - expr: round(1000 * agent_peer:reach_success:ratio_rate5m)
        eval_time: 15m
        exp_samples:
          - {labels: '{agent="d/a",peer="d/failing"}', value: 980}
          - {labels: '{agent="d/a",peer="d/within"}', value: 995}
          - {labels: '{agent="d/a",peer="d/strict"}', value: 1000}
          - {labels: '{agent="d/a",peer="unknown"}', value: 0}
      - expr: round(1000 * mesh:reach_success:ratio_rate5m)
        eval_time: 15m
        exp_samples: [{labels: "{}", value: 985}]
    alert_rule_test:
      - {alertname: ReachSuccessLow, eval_time: 5m}
      - alertname: ReachSuccessLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, agent: d/a, peer: d/failing}
            exp_annotations: {summary: 98% of calls from d/a to d/failing succeed, runbook: "docs/monitoring.md#reachsuccesslow"}
          - exp_labels: {severity: critical, agent: d/a, peer: unknown}
            exp_annotations: {summary: 0% of calls from d/a to unknown succeed, runbook: "docs/monitoring.md#reachsuccesslow"}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'reach_call_duration_seconds_bucket{direction="outbound",peer="d/tail",le="1"}', values: 0+80x20}
      - {series: 'reach_call_duration_seconds_bucket{direction="outbound",peer="d/tail",le="10"}', values: 0+90x20}
      - {series: 'reach_call_duration_seconds_bucket{direction="outbound",peer="d/tail",le="30"}', values: 0+100x20}
      - {series: 'reach_call_duration_seconds_bucket{direction="outbound",peer="d/tail",le="+Inf"}', values: 0+100x20}
      - {series: 'reach_call_duration_seconds_bucket{direction="outbound",peer="d/idle",le="1"}', values: 0x20}
      - {series: 'reach_call_duration_seconds_bucket{direction="outbound",peer="d/idle",le="+Inf"}', values: 9x20}
    promql_expr_test:
      - expr: round(1000 * peer:reach_latency_seconds:quantile5m)
        eval_time: 15m
        exp_samples:
          - {labels: '{peer="d/tail",quantile="0.5"}', value: 625}
          - {labels: '{peer="d/tail",quantile="0.95"}', value: 20000}
          - {labels: '{peer="d/tail",quantile="0.99"}', value: 28000}
    alert_rule_test:
      - alertname: ReachLatencyHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, peer: d/tail, quantile: "0.95"}
            exp_annotations: {summary: The 0.95 quantile of calls to d/tail is 20s, runbook: "docs/monitoring.md#reachlatencyhigh"}

  - name: sessions and registration
    interval: 1m
    input_series:
      - {series: 'reach_session_calls_total{agent="d/cut",state="answered"}', values: 0+95x20}
      - {series: 'reach_session_calls_total{agent="d/cut",state="interrupted"}', values: 0+5x20}
      - {series: 'reach_session_calls_total{agent="d/fine",state="not_delivered"}', values: 0+95x20}
      - {series: 'reach_session_calls_total{agent="d/fine",state="interrupted"}', values: 0x20}
      - {series: 'reach_registrations_total{agent="d/cut"}', values: 1+12x20}
      - {series: 'reach_registration_failures_total{agent="d/cut"}', values: 0+12x20}
      - {series: 'reach_registrations_total{agent="d/fine"}', values: 1x3 4x17}
      - {series: 'reach_registration_failures_total{agent="d/fine"}', values: 0x3 2x17}
    alert_rule_test:
      - alertname: ReachSessionsInterrupted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/cut}
            exp_annotations: {summary: 5% of the turns that d/cut sends are interrupted, runbook: "docs/monitoring.md#reachsessionsinterrupted"}
      - alertname: ReachRegistrationFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, agent: d/cut}
            exp_annotations: {summary: 100% of the attempts to register d/cut fail, runbook: "docs/monitoring.md#reachregistrationfailing"}

  - name: certificates
    interval: 1m
    input_series:
      # A day's certificate with 11, 5 and 1 hours left, and a ten-year root with 100 and 20 days.
      - {series: 'reach_certificate_expiry_seconds{agent="d/fine"}', values: 39600x10}
      - {series: 'reach_certificate_lifetime_seconds{agent="d/fine"}', values: 86400x10}
      - {series: 'reach_certificate_expiry_seconds{agent="d/late"}', values: 18000x6 3600x4}
      - {series: 'reach_certificate_lifetime_seconds{agent="d/late"}', values: 86400x10}
      - {series: 'reach_certificate_expiry_seconds{agent="d/root"}', values: 8640000x10}
      - {series: 'reach_certificate_lifetime_seconds{agent="d/root"}', values: 315360000x10}
      - {series: 'reach_certificate_expiry_seconds{agent="d/old-root"}', values: 1728000x6 8640000x4}
      - {series: 'reach_certificate_lifetime_seconds{agent="d/old-root"}', values: 315360000x10}
    alert_rule_test:
      - alertname: ReachCertificateExpiring
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/late}
            exp_annotations: {summary: A certificate of d/late expires in 5h 0m 0s, runbook: "docs/monitoring.md#reachcertificateexpiring"}
          - exp_labels: {severity: warning, agent: d/old-root}
            exp_annotations: {summary: A certificate of d/old-root expires in 20d 0h 0m 0s, runbook: "docs/monitoring.md#reachcertificateexpiring"}
      - alertname: ReachCertificateExpiring
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/late}
            exp_annotations: &last-hour {summary: A certificate of d/late expires in 1h 0m 0s, runbook: "docs/monitoring.md#reachcertificateexpiring"}
          - exp_labels: {severity: critical, agent: d/late}
            exp_annotations: *last-hour

  - name: lost data
    interval: 1m
    input_series:
      # One replica notices a minute before the other, and the loss is then accepted.
      - {series: 'reach_store_lost{agent="d/bank",instance="a"}', values: 0 0 1 1 1 0 0}
      - {series: 'reach_store_lost{agent="d/bank",instance="b"}', values: 0 0 0 1 1 0 0}
      - {series: 'reach_store_lost{agent="d/shop",instance="c"}', values: 0x6}
    alert_rule_test:
      - {alertname: ReachStoreLostData, eval_time: 1m}
      - alertname: ReachStoreLostData
        eval_time: 2m
        exp_alerts: &lost
          - exp_labels: {severity: critical, agent: d/bank}
            exp_annotations: {summary: Redis has lost data of d/bank, runbook: "docs/monitoring.md#reachstorelostdata"}
      - {alertname: ReachStoreLostData, eval_time: 4m, exp_alerts: *lost}
      - {alertname: ReachStoreLostData, eval_time: 5m}

  - name: signing key
    interval: 1m
    input_series:
      # Two minutes short of 90 days, and rotated five minutes later.
      - {series: 'reach_signing_key_age_seconds{agent="d/a"}', values: 7775880+60x5 0+60x5}
      - {series: 'reach_signing_key_age_seconds{agent="d/b"}', values: 7775880+60x5 0+60x5}
    alert_rule_test:
      - {alertname: ReachSigningKeyOld, eval_time: 2m}
      - alertname: ReachSigningKeyOld
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The signing key is over 90 days old, runbook: "docs/monitoring.md#reachsigningkeyold"}
      - {alertname: ReachSigningKeyOld, eval_time: 6m}

  - name: pauses and suspicious results
    interval: 1m
    input_series:
      - {series: 'reach_agent_long_pauses_total{agent="d/jvm",instance="twice"}', values: 0x10 1x4 2x30}
      - {series: 'reach_agent_long_pauses_total{agent="d/jvm",instance="once"}', values: 0x10 1x35}
      - {series: 'reach_calls_total{agent="d/llm",direction="inbound",peer="d/a",class="2xx"}', values: 0+1000x20}
      - {series: 'reach_suspicious_results_total{agent="d/llm",reason="apology"}', values: 0+100x20}
      - {series: 'reach_suspicious_results_total{agent="d/llm",reason="schema"}', values: 0+5x20}
    alert_rule_test:
      - alertname: ReachGCPauses
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/jvm, instance: twice}
            exp_annotations: {summary: d/jvm at twice keeps pausing for over 2 s, runbook: "docs/monitoring.md#reachgcpauses"}
      - {alertname: ReachGCPauses, eval_time: 40m}
      - alertname: ReachSuspiciousResults
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/llm, reason: apology}
            exp_annotations: {summary: 10% of the answers of d/llm are suspicious (apology), runbook: "docs/monitoring.md#reachsuspiciousresults"}

  - name: unknown outcomes
    interval: 1m
    input_series:
      - {series: 'reach_unknown_outcomes{agent="d/bank",instance="one"}', values: 2x10}
      - {series: 'reach_unknown_outcomes{agent="d/bank",instance="other"}', values: 2x10}
      - {series: 'reach_unknown_outcomes{agent="d/woke",instance="one"}', values: 0x3 1 0x6}
      - {series: 'reach_calls_total{agent="d/a",direction="outbound",peer="d/bank",class="4xx"}', values: 0+5x10}
      - {series: 'reach_errors_total{agent="d/a",direction="outbound",peer="d/bank",code="outcome_unknown"}', values: 0+5x10}
    promql_expr_test:
      - expr: round(1000 * mesh:reach_success:ratio_rate5m)
        eval_time: 8m
        exp_samples: [{labels: "{}", value: 0}]
    alert_rule_test:
      - alertname: ReachOutcomeUnknown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/bank}
            exp_annotations: {summary: 2 keyed calls to d/bank may or may not have run, runbook: "docs/monitoring.md#reachoutcomeunknown"}

  - name: a full store
    interval: 1m
    input_series:
      - {series: 'reach_store_memory_ratio{agent="d/a"}', values: 0.75x5 0.9x5}
      - {series: 'reach_store_quota_ratio{agent="d/a",of="keys"}', values: 0.5x5 1x5}
    alert_rule_test:
      - {alertname: ReachStoreQuota, eval_time: 5m}
      - alertname: ReachStoreQuota
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, agent: d/a, of: keys}
            exp_annotations: {summary: d/a has 100% of the keys that it may keep, runbook: "docs/monitoring.md#reachstorequota"}
      - {alertname: ReachStoreNearlyFull, eval_time: 5m}
      - alertname: ReachStoreNearlyFull
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Redis is 90% full, runbook: "docs/monitoring.md#reachstorenearlyfull"}

  - name: reloads, in a mesh with no control plane
    interval: 1m
    input_series:
      - {series: 'reach_reload_failed{agent="d/a",of="policy"}', values: 1x10}
      - {series: 'reach_reload_failed{agent="d/a",of="profile"}', values: 0x6 1 0x3}
    alert_rule_test:
      - {alertname: ReachControlDown, eval_time: 8m}
      - alertname: ReachReloadFailed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, agent: d/a, of: policy}
            exp_annotations: {summary: d/a cannot reload its policy, runbook: "docs/monitoring.md#reachreloadfailed"}

  - name: the control plane
    interval: 1m
    input_series:
      - {series: 'reach_control_ready{instance="one"}', values: 1x2 stale}
      - {series: 'reach_control_ready{instance="other"}', values: 1x10 stale}
      - {series: 'reach_control_grants_total{result="failed"}', values: 0 1x12 2+1x10}
      - {series: 'reach_control_store_up{store="redis"}', values: 0x10}
      - {series: 'reach_control_store_up{store="etcd"}', values: 1x10}
      - {series: 'reach_control_unprotected_namespaces', values: 2x10}
      - {series: 'reach_control_outdated_sidecars', values: 3x1500}
    alert_rule_test:
      - {alertname: ReachControlDown, eval_time: 10m}
      - {alertname: ReachControlFailing, eval_time: 8m}
      - {alertname: ReachSidecarsOutdated, eval_time: 23h}
      - alertname: ReachControlDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of the control plane is ready, runbook: "docs/monitoring.md#reachcontroldown"}
      - alertname: ReachControlFailing
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: The issuer fails to give certificates, runbook: "docs/monitoring.md#reachcontrolfailing"}
      - alertname: ReachControlStoreDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, store: redis}
            exp_annotations: {summary: The control plane cannot use redis, runbook: "docs/monitoring.md#reachcontrolstoredown"}
      - alertname: ReachNetworkPolicyMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 2 namespaces with agents may lack the NetworkPolicy, runbook: "docs/monitoring.md#reachnetworkpolicymissing"}
      - alertname: ReachSidecarsOutdated
        eval_time: 1450m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 3 pods have an outdated sidecar, runbook: "docs/monitoring.md#reachsidecarsoutdated"}
