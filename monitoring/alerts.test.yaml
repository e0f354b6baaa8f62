# promtool test rules monitoring/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a refusal warns once, though both targets report it, until a good run
    interval: 1m
    input_series:
      - &url { series: 'gptclf_exporter_info{job="gptclf-exporter", url="http://watch:9108"}', values: 1x30 }
      - &store { series: 'gptclf_store_info{job="gptclf-exporter", store="s3://b/p"}', values: 1x30 }
      - { series: 'gptclf_gate_passed{job="gptclf-exporter", classifier="spam"}', values: 1 0 0 1 }
      - { series: 'gptclf_gate_passed{job="gptclf-server", classifier="spam"}', values: 1 0 0 1 }
      - { series: 'gptclf_gate_passed{job="gptclf-exporter", classifier="topic"}', values: 1x3 }
    alert_rule_test:
      - { alertname: GptclfGateRefused, eval_time: 0m, exp_alerts: [] }
      - alertname: GptclfGateRefused
        eval_time: 1m
        exp_alerts:
          - exp_labels: &warning { severity: warning, classifier: spam }
            exp_annotations:
              summary: The gate refused the newest version of spam.
              report: &report http://watch:9108/reports/spam
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfgaterefused
      - { alertname: GptclfGateRefused, eval_time: 3m, exp_alerts: [] }

  - name: two installations keep their own results, exporters and stores
    interval: 1m
    input_series:
      - { series: 'gptclf_exporter_info{namespace="a", url="http://a"}', values: 1x30 }
      - { series: 'gptclf_exporter_info{namespace="b", url="http://b"}', values: 1x30 }
      - { series: 'gptclf_store_info{namespace="a", store="/a"}', values: 1x30 }
      - { series: 'gptclf_store_info{namespace="b", store="/b"}', values: 1x30 }
      - { series: 'gptclf_gate_passed{namespace="a", classifier="spam"}', values: 1x30 }
      - { series: 'gptclf_gate_passed{namespace="b", classifier="spam"}', values: 0x30 }
      - { series: 'up{namespace="a", job="gptclf-exporter"}', values: 1x30 }
      - { series: 'up{namespace="b", job="gptclf-exporter"}', values: 1 stale }
    alert_rule_test:
      - alertname: GptclfGateRefused
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, namespace: b }
            exp_annotations:
              summary: The gate refused the newest version of spam.
              report: http://b/reports/spam
              store: /b
              runbook: docs/monitoring.md#gptclfgaterefused
      - alertname: GptclfExporterAbsent
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: page, namespace: b }
            exp_annotations:
              summary: &absent Prometheus cannot scrape any gptclf exporter, so a refusal or a crash could go unseen.
              classifiers: ""
              report: http://b/reports
              store: /b
              runbook: docs/monitoring.md#gptclfexporterabsent

  - name: only a regression in safety is a safety regression
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_gate_cases{job="gptclf-exporter", classifier="spam", category="safety", verdict="regressed"}', values: 0 2 }
      - { series: 'gptclf_gate_cases{job="gptclf-server", classifier="spam", category="safety", verdict="regressed"}', values: 0 2 }
      - { series: 'gptclf_gate_cases{classifier="spam", category="safety", verdict="changed"}', values: 5 5 }
      - { series: 'gptclf_gate_cases{classifier="spam", category="adjacent", verdict="regressed"}', values: 7 7 }
    alert_rule_test:
      - { alertname: GptclfSafetyRegression, eval_time: 0m, exp_alerts: [] }
      - alertname: GptclfSafetyRegression
        eval_time: 1m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: The newest gated version of spam regressed in 2 of the safety cases.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfsafetyregression

  - name: a job that crashed warns, and one that was stopped does not
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_jobs_failed{classifier="spam", reason="stopped"}', values: 1 1 }
      - { series: 'gptclf_jobs_failed{job="gptclf-exporter", classifier="spam", reason="killed"}', values: 0 1 }
      - { series: 'gptclf_jobs_failed{job="gptclf-server", classifier="spam", reason="killed"}', values: 0 1 }
      - { series: 'gptclf_jobs_failed{classifier="spam", reason="error"}', values: 0 1 }
    alert_rule_test:
      - { alertname: GptclfJobCrashed, eval_time: 0m, exp_alerts: [] }
      - alertname: GptclfJobCrashed
        eval_time: 1m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: A job of spam crashed, and no later job has made up for it.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfjobcrashed

  - name: a wait for nodes or a download is given longer than training
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_job_idle_seconds{classifier="spam", stage="wait"}', values: 2500 2500 3660 }
      - { series: 'gptclf_job_idle_seconds{classifier="spam", stage="prepare"}', values: 2500 2500 0 }
      - { series: 'gptclf_job_idle_seconds{job="gptclf-exporter", classifier="spam", stage="finetune"}', values: 600 1860 0 }
      - { series: 'gptclf_job_idle_seconds{job="gptclf-server", classifier="spam", stage="finetune"}', values: 600 1850 0 }
    alert_rule_test:
      - { alertname: GptclfJobStuck, eval_time: 0m, exp_alerts: [] }
      - alertname: GptclfJobStuck
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, stage: finetune }
            exp_annotations:
              summary: A job of spam has not moved for 31m 0s, in the stage finetune.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfjobstuck
      - alertname: GptclfJobStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, stage: wait }
            exp_annotations:
              summary: A job of spam has not moved for 1h 1m 0s, in the stage wait.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfjobstuck

  - name: a fallback to the CPU warns
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_job_cpu_fallback{job="gptclf-exporter", classifier="spam"}', values: 0 1 }
      - { series: 'gptclf_job_cpu_fallback{job="gptclf-server", classifier="spam"}', values: 0 1 }
    alert_rule_test:
      - { alertname: GptclfCpuFallback, eval_time: 0m, exp_alerts: [] }
      - alertname: GptclfCpuFallback
        eval_time: 1m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: The last training of spam found no CUDA device and used the CPU.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfcpufallback

  - name: a base that differs on any replica pages once, and names what is served on it
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_replay_differing_cases{replica="1", base="gpt2"}', values: 0 3 }
      - { series: 'gptclf_replay_differing_cases{replica="2", base="gpt2"}', values: 0 1 }
      - { series: 'gptclf_replay_differing_cases{replica="1", base="other"}', values: 0 0 }
      - &topic { series: 'gptclf_served_base{replica="1", base="gpt2", classifier="topic"}', values: 1x30 }
      - &spam { series: 'gptclf_served_base{replica="1", base="gpt2", classifier="spam"}', values: 1x30 }
      - { series: 'gptclf_served_base{replica="2", base="gpt2", classifier="spam"}', values: 1 1 }
      - { series: 'gptclf_served_base{replica="1", base="other", classifier="tone"}', values: 1 1 }
    alert_rule_test:
      - { alertname: GptclfBaseDiffers, eval_time: 0m, exp_alerts: [] }
      - alertname: GptclfBaseDiffers
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: page, base: gpt2 }
            exp_annotations:
              summary: As served, gpt2 differs from its baseline in 3 of the cases.
              classifiers: spam topic
              report: &both http://watch:9108/reports/spam http://watch:9108/reports/topic
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfbasediffers

  - name: a promotion may take some minutes to be served, and no longer
    interval: 1m
    input_series:
      - *url
      - *store
      - &serving { series: 'up{job="gptclf-server"}', values: 1x30 }
      - { series: 'gptclf_live_version{job="gptclf-exporter", classifier="spam"}', values: 2x9 3x10 }
      - { series: 'gptclf_live_version{job="gptclf-server", classifier="spam"}', values: 2x9 3x10 }
      - { series: 'gptclf_served_version{job="gptclf-server", classifier="spam"}', values: 1x3 2x16 }
    alert_rule_test:
      - { alertname: GptclfServedVersionDiffers, eval_time: 3m, exp_alerts: [] }
      - { alertname: GptclfServedVersionDiffers, eval_time: 9m, exp_alerts: [] }
      - alertname: GptclfServedVersionDiffers
        eval_time: 15m
        exp_alerts: &not_served
          - exp_labels: &page { severity: page, classifier: spam }
            exp_annotations:
              summary: The server does not answer with the live version of spam.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfservedversiondiffers

  - name: a live classifier that is not served at all pages, if there is a server
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'up{job="gptclf-server"}', values: _x10 1x10 }
      - { series: 'gptclf_live_version{job="gptclf-exporter", classifier="spam"}', values: 1x20 }
      - { series: 'gptclf_live_version{job="gptclf-server", classifier="spam"}', values: _x10 1x10 }
    alert_rule_test:
      - { alertname: GptclfServedVersionDiffers, eval_time: 9m, exp_alerts: [] }
      - { alertname: GptclfServerDown, eval_time: 9m, exp_alerts: [] }
      - { alertname: GptclfServedVersionDiffers, eval_time: 15m, exp_alerts: *not_served }

  - name: failures and overload page, and clients' mistakes and rare failures do not
    interval: 1m
    input_series:
      - *url
      - *store
      - *spam
      - *topic
      - { series: 'gptclf_requests_total{classifier="spam", status="200"}', values: 0+90x20 }
      - { series: 'gptclf_requests_total{classifier="spam", status="500"}', values: 0+10x20 }
      - { series: 'gptclf_requests_total{classifier="gpt2", status="429"}', values: 0+10x20 }
      - { series: 'gptclf_requests_total{classifier="topic", status="400"}', values: 0+50x20 }
      - { series: 'gptclf_requests_total{classifier="topic", status="499"}', values: 0+49x20 }
      - { series: 'gptclf_requests_total{classifier="topic", status="500"}', values: 0+1x20 }
    alert_rule_test:
      - { alertname: GptclfServingErrors, eval_time: 3m, exp_alerts: [] }
      - alertname: GptclfServingErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: *page
            exp_annotations:
              summary: 10% of the requests to spam fail or are turned away.
              classifiers: spam
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfservingerrors
          - exp_labels: { severity: page, classifier: gpt2 }
            exp_annotations:
              summary: 100% of the requests to gpt2 fail or are turned away.
              classifiers: spam topic
              report: *both
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfservingerrors

  - name: slow classification pages, and long generations do not
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_request_seconds_bucket{route="/classify", classifier="spam", le="5.0"}', values: 0+90x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/classify", classifier="spam", le="10.0"}', values: 0+100x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/classify", classifier="spam", le="+Inf"}', values: 0+100x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/predict", classifier="topic", le="5.0"}', values: 0+99x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/predict", classifier="topic", le="10.0"}', values: 0+100x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/predict", classifier="topic", le="+Inf"}', values: 0+100x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/v1/completions", classifier="gpt2", le="120.0"}', values: 0x20 }
      - { series: 'gptclf_request_seconds_bucket{route="/v1/completions", classifier="gpt2", le="+Inf"}', values: 0+1x20 }
      - { series: 'gptclf_queue_depth{route="/v1/chat/completions", classifier="gpt2"}', values: 9x20 }
    alert_rule_test:
      - { alertname: GptclfServingSlow, eval_time: 5m, exp_alerts: [] }
      - alertname: GptclfServingSlow
        eval_time: 15m
        exp_alerts: &slow
          - exp_labels: *page
            exp_annotations:
              summary: More than one request in twenty to spam takes over 5 seconds.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfservingslow

  - name: a queue from which nothing is answered pages, and a busy one does not
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_queue_depth{route="/classify", classifier="spam"}', values: 4x20 }
      - { series: 'gptclf_request_seconds_count{route="/classify", classifier="spam"}', values: 7x20 }
      - { series: 'gptclf_queue_depth{route="/classify", classifier="topic"}', values: 4x20 }
      - { series: 'gptclf_request_seconds_count{route="/classify", classifier="topic"}', values: 0+9x20 }
    alert_rule_test:
      - { alertname: GptclfServingSlow, eval_time: 15m, exp_alerts: *slow }

  - name: targets that go down page, and name what was last seen
    interval: 1m
    input_series:
      - { series: 'up{job="gptclf-exporter"}', values: 1x9 0x20 }
      - { series: 'up{job="gptclf-server"}', values: 1x9 0x20 }
      - { series: 'gptclf_exporter_info{url="http://watch:9108"}', values: 1x9 stale }
      - { series: 'gptclf_store_info{store="s3://b/p"}', values: 1x9 stale }
      - { series: 'gptclf_classifier_readable{classifier="spam"}', values: 1x9 stale }
    alert_rule_test:
      - { alertname: GptclfExporterAbsent, eval_time: 12m, exp_alerts: [] }
      - { alertname: GptclfServerDown, eval_time: 12m, exp_alerts: [] }
      - alertname: GptclfExporterAbsent
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: *absent
              classifiers: spam
              report: http://watch:9108/reports
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfexporterabsent
      - alertname: GptclfServerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: Prometheus cannot scrape any gptclf server.
              classifiers: spam
              report: http://watch:9108/reports
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfserverdown

  - name: an exporter that was never a target pages
    interval: 1m
    input_series: [*store, *serving]
    alert_rule_test:
      - alertname: GptclfExporterAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: *absent
              classifiers: ""
              report: /reports
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfexporterabsent

  - name: a damaged classifier pages by its name, and a lost store as a whole, each once
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_store_readable{job="gptclf-exporter"}', values: 1x9 0x20 }
      - { series: 'gptclf_store_readable{job="gptclf-server"}', values: 1x9 0x20 }
      - { series: 'gptclf_classifier_readable{job="gptclf-exporter", classifier="spam"}', values: 1x9 0x9 stale }
      - { series: 'gptclf_classifier_readable{job="gptclf-server", classifier="spam"}', values: 1x9 0x9 stale }
      - { series: 'gptclf_classifier_readable{job="gptclf-exporter", classifier="topic"}', values: 1x19 stale }
    alert_rule_test:
      - { alertname: GptclfStoreUnreadable, eval_time: 12m, exp_alerts: [] }
      - alertname: GptclfStoreUnreadable
        eval_time: 16m
        exp_alerts:
          - exp_labels: *page
            exp_annotations:
              summary: A record of spam cannot be read.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfstoreunreadable
      - alertname: GptclfStoreUnreadable
        eval_time: 26m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations:
              summary: The store cannot be read.
              report: http://watch:9108/reports
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfstoreunreadable

  - name: a damaged old record warns once and pages nobody, until it is restored
    interval: 1m
    input_series:
      - *url
      - *store
      - { series: 'gptclf_store_readable{job="gptclf-exporter"}', values: 1x4 0x14 1x9 }
      - { series: 'gptclf_store_read_timestamp_seconds{job="gptclf-exporter"}', values: 0+60x30 }
      - { series: 'gptclf_classifier_readable{job="gptclf-exporter", classifier="spam"}', values: 1x30 }
      - { series: 'gptclf_damaged_records{job="gptclf-exporter", classifier="spam"}', values: 0x4 2x14 0x9 }
      - { series: 'gptclf_damaged_records{job="gptclf-server", classifier="spam"}', values: 0x4 2x14 0x9 }
      - { series: 'gptclf_damaged_records{job="gptclf-exporter"}', values: 0x4 1x14 0x9 }
    alert_rule_test:
      - { alertname: GptclfRecordDamaged, eval_time: 7m, exp_alerts: [] }
      - { alertname: GptclfStoreUnreadable, eval_time: 15m, exp_alerts: [] }
      - alertname: GptclfRecordDamaged
        eval_time: 15m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: "spam has damaged records: 2."
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfrecorddamaged
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: "The store has damaged records: 1."
              report: http://watch:9108/reports
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfrecorddamaged
      - { alertname: GptclfRecordDamaged, eval_time: 21m, exp_alerts: [] }

  - name: a candidate that cannot be loaded warns after five minutes
    interval: 1m
    input_series:
      - { series: 'gptclf_exporter_info{url="http://watch:9108"}', values: 1x30 }
      - { series: 'gptclf_store_info{store="s3://b/p"}', values: 1x30 }
      - { series: 'gptclf_candidate_refused{classifier="spam", version="2"}', values: 1x9 0x5 }
    alert_rule_test:
      - { alertname: GptclfCandidateRefused, eval_time: 3m, exp_alerts: [] }
      - alertname: GptclfCandidateRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, version: "2" }
            exp_annotations:
              summary: Version 2 of spam is on trial, and the server cannot load it.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfcandidaterefused
      - { alertname: GptclfCandidateRefused, eval_time: 12m, exp_alerts: [] }
