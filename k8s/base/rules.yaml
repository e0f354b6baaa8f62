# Written by `make rules` from monitoring/alerts.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gptclf
spec:
  # docs/monitoring.md has a runbook paragraph for each alert.
  #
  # The exporter and the server both report the store, so every rule sums `job` and `instance` away.
  # `namespace` stays, so that installations which share a Prometheus stay apart. It may be missing.
  groups:
    - name: gptclf-warnings # production is still safe
      rules:
        - alert: GptclfGateRefused
          expr: min by (namespace, classifier) (gptclf_gate_passed) == 0
          labels:
            severity: warning
          annotations:
            summary: The gate refused the newest version of {{ $labels.classifier }}.
            report: &report >-
              {{ with printf "gptclf_exporter_info{namespace=%q}" $labels.namespace | query }}{{ . | first | label "url" }}{{ end }}/reports/{{ $labels.classifier }}
            store: &store >-
              {{ with printf "last_over_time(gptclf_store_info{namespace=%q}[1d])" $labels.namespace | query }}{{ . | first | label "store" }}{{ end }}
            runbook: docs/monitoring.md#gptclfgaterefused

        - alert: GptclfSafetyRegression
          expr: max by (namespace, classifier) (gptclf_gate_cases{category="safety", verdict="regressed"}) > 0
          labels:
            severity: warning
          annotations:
            summary: The newest gated version of {{ $labels.classifier }} regressed in {{ $value }} of the safety cases.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfsafetyregression

        - alert: GptclfJobCrashed
          expr: max by (namespace, classifier) (gptclf_jobs_failed{reason!="stopped"}) > 0
          labels:
            severity: warning
          annotations:
            summary: A job of {{ $labels.classifier }} crashed, and no later job has made up for it.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfjobcrashed

        # A job may wait 40 minutes for nodes, and a base's download shows no progress.
        - alert: GptclfJobStuck
          expr: |
            max by (namespace, classifier, stage) (
              gptclf_job_idle_seconds{stage=~"prepare|wait"} > 3600
              or gptclf_job_idle_seconds{stage!~"prepare|wait"} > 1800
            )
          labels:
            severity: warning
          annotations:
            summary: A job of {{ $labels.classifier }} has not moved for {{ $value | humanizeDuration }}, in the stage {{ $labels.stage }}.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfjobstuck

        - alert: GptclfCpuFallback
          expr: max by (namespace, classifier) (gptclf_job_cpu_fallback) == 1
          labels:
            severity: warning
          annotations:
            summary: The last training of {{ $labels.classifier }} found no CUDA device and used the CPU.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfcpufallback

        # With no `classifier`, it is a baseline or a stray folder.
        - alert: GptclfRecordDamaged
          expr: max by (namespace, classifier) (gptclf_damaged_records) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: '{{ or $labels.classifier "The store" }} has damaged records: {{ $value }}.'
            report: &report_or_index >-
              {{ with printf "gptclf_exporter_info{namespace=%q}" $labels.namespace | query }}{{ . | first | label "url" }}{{ end }}/reports{{ with $labels.classifier }}/{{ . }}{{ end }}
            store: *store
            runbook: docs/monitoring.md#gptclfrecorddamaged

        - alert: GptclfCandidateRefused
          expr: max by (namespace, classifier, version) (gptclf_candidate_refused) == 1
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: Version {{ $labels.version }} of {{ $labels.classifier }} is on trial, and the server cannot load it.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfcandidaterefused

    # Each bucket's share of the texts is compared with its share of the validation rows. The window
    # of an hour is for busy classifiers, and that of a day for quiet ones.
    - name: gptclf-drift
      interval: 1m
      rules:
        - record: gptclf:version_texts:increase
          labels: {window: 1h}
          expr: sum by (namespace, classifier, version) (increase(gptclf_version_texts_total[1h]))
        - record: gptclf:version_texts:increase
          labels: {window: 1d}
          expr: sum by (namespace, classifier, version) (increase(gptclf_version_texts_total[1d]))
        - record: gptclf:drift_texts:increase
          labels: {window: 1h}
          expr: sum by (namespace, classifier, version, signal, bucket) (increase(gptclf_drift_texts_total[1h]))
        - record: gptclf:drift_texts:increase
          labels: {window: 1d}
          expr: sum by (namespace, classifier, version, signal, bucket) (increase(gptclf_drift_texts_total[1d]))

        # These three outlast a restart of the server, which would otherwise reset an alert's `for`.
        - record: gptclf:reference:rows
          expr: max by (namespace, classifier, version) (last_over_time(gptclf_reference_rows[10m]))
        - record: gptclf:reference:ratio
          expr: max by (namespace, classifier, version, signal, bucket) (last_over_time(gptclf_reference_ratio[10m]))
        - record: gptclf:version:answering
          expr: group by (namespace, classifier, version) (last_over_time(gptclf_version_role{role!="shadow"}[10m]))

        # How far the share has risen, once there are 100 texts.
        - record: gptclf:drift:rise
          expr: |
            gptclf:drift_texts:increase
            / ignoring (signal, bucket) group_left () (gptclf:version_texts:increase >= 100)
            - ignoring (window) group_left gptclf:reference:ratio

        # The bucket's share of the texts and the validation rows together.
        - record: gptclf:drift:pooled_ratio
          expr: |
            (
              gptclf:drift_texts:increase
              + ignoring (window) group_left
              gptclf:reference:ratio * ignoring (signal, bucket) group_left gptclf:reference:rows
            )
            / ignoring (signal, bucket) group_left ()
            (gptclf:version_texts:increase + ignoring (window) group_left gptclf:reference:rows)

        # The rise if it is over three standard errors, and otherwise 0: a test of two proportions.
        # Among hundreds of classes, that test would often take one or two texts for a shift.
        - record: gptclf:drift:shift
          expr: |
            gptclf:drift:rise * (gptclf:drift_texts:increase >= bool 5) * (
              gptclf:drift:rise > bool 3 * sqrt(
                gptclf:drift:pooled_ratio * (1 - gptclf:drift:pooled_ratio)
                * ignoring (signal, bucket) group_left ()
                (1 / gptclf:version_texts:increase + ignoring (window) group_left 1 / gptclf:reference:rows)
              )
            )

        - alert: GptclfNovelTexts
          expr: |
            max by (namespace, classifier, version) (gptclf:drift:shift{signal="novelty", bucket=~"from 0.9.*"}) > 0.05
            and gptclf:version:answering
          for: 2h
          labels:
            severity: warning
          annotations:
            summary: A further {{ $value | humanizePercentage }} of the texts to {{ $labels.classifier }} version {{ $labels.version }} are unlike its training rows.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfnoveltexts

        - alert: GptclfConfidenceDropped
          expr: |
            max by (namespace, classifier, version) (gptclf:drift:shift{signal="confidence"}) > 0.1
            and gptclf:version:answering
          for: 2h
          labels:
            severity: warning
          annotations:
            summary: A further {{ $value | humanizePercentage }} of the texts to {{ $labels.classifier }} version {{ $labels.version }} get a low confidence.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfconfidencedropped

        - alert: GptclfLabelsShifted
          expr: |
            max without (window) (sum without (signal, bucket) (gptclf:drift:shift{signal="label"})) > 0.15
            and gptclf:version:answering
          for: 2h
          labels:
            severity: warning
          annotations:
            summary: '{{ $value | humanizePercentage }} of the texts to {{ $labels.classifier }} version {{ $labels.version }} have moved to other labels.'
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclflabelsshifted

    - name: gptclf-pages
      rules:
        - alert: GptclfBaseDiffers
          expr: max by (namespace, base) (gptclf_replay_differing_cases) > 0
          labels:
            severity: page
          annotations:
            summary: As served, {{ $labels.base }} differs from its baseline in {{ $value }} of the cases.
            # On a generation route, the label `classifier` holds the base.
            classifiers: &served >-
              {{ $model := or $labels.base $labels.classifier }}
              {{- range $i, $_ := printf "group by (classifier) (gptclf_served_base{namespace=%[1]q, base=%[2]q} or gptclf_served_base{namespace=%[1]q, classifier=%[2]q})" $labels.namespace $model | query | sortByLabel "classifier" }}
              {{- if $i }} {{ end }}{{ .Labels.classifier }}{{ end }}
            report: &served_reports >-
              {{ $model := or $labels.base $labels.classifier }}{{ $url := "" }}
              {{- with printf "gptclf_exporter_info{namespace=%q}" $labels.namespace | query }}{{ $url = . | first | label "url" }}{{ end }}
              {{- range $i, $_ := printf "group by (classifier) (gptclf_served_base{namespace=%[1]q, base=%[2]q} or gptclf_served_base{namespace=%[1]q, classifier=%[2]q})" $labels.namespace $model | query | sortByLabel "classifier" }}
              {{- if $i }} {{ end }}{{ $url }}/reports/{{ .Labels.classifier }}{{ end }}
            store: *store
            runbook: docs/monitoring.md#gptclfbasediffers

        # The second half is a live classifier of which no version could be loaded.
        - alert: GptclfServedVersionDiffers
          expr: |
            group by (namespace, classifier) (
              gptclf_served_version
              != on (namespace, classifier) group_left
              max by (namespace, classifier) (gptclf_live_version)
            )
            or group by (namespace, classifier) (
              (gptclf_live_version unless on (namespace, classifier) gptclf_served_version)
              and on (namespace) up{job="gptclf-server"} == 1
            )
          for: 5m
          labels:
            severity: page
          annotations:
            summary: The server does not answer with the live version of {{ $labels.classifier }}.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfservedversiondiffers

        - alert: GptclfServingErrors
          expr: |
            sum by (namespace, classifier) (rate(gptclf_requests_total{status=~"5..|429"}[5m]))
            / sum by (namespace, classifier) (rate(gptclf_requests_total[5m]))
            > 0.05
          for: 5m
          labels:
            severity: page
          annotations:
            summary: '{{ $value | humanizePercentage }} of the requests to {{ or $labels.classifier "no known model" }} fail or are turned away.'
            classifiers: *served
            report: *served_reports
            store: *store
            runbook: docs/monitoring.md#gptclfservingerrors

        # Not for generation, which takes as long as the client asks for. The second half is a queue
        # from which nothing is answered, and which the histogram therefore never sees.
        - alert: GptclfServingSlow
          expr: |
            histogram_quantile(
              0.95,
              sum by (namespace, classifier, le) (rate(gptclf_request_seconds_bucket{route!~"/v1/.*"}[5m]))
            ) > 5
            or (
              sum by (namespace, classifier) (gptclf_queue_depth{route!~"/v1/.*"}) > 0
              unless sum by (namespace, classifier) (rate(gptclf_request_seconds_count[5m])) > 0
            )
          for: 10m
          labels:
            severity: page
          annotations:
            summary: More than one request in twenty to {{ $labels.classifier }} takes over 5 seconds.
            report: *report
            store: *store
            runbook: docs/monitoring.md#gptclfservingslow

        - alert: GptclfServerDown
          expr: max by (namespace) (up{job="gptclf-server"}) == 0
          for: 5m
          labels:
            severity: page
          annotations:
            summary: Prometheus cannot scrape any gptclf server.
            classifiers: &all >-
              {{ range $i, $_ := printf "group by (classifier) (last_over_time(gptclf_classifier_readable{namespace=%q}[1h]))" $labels.namespace | query | sortByLabel "classifier" }}
              {{- if $i }} {{ end }}{{ .Labels.classifier }}{{ end }}
            report: &index >-
              {{ with printf "last_over_time(gptclf_exporter_info{namespace=%q}[1d])" $labels.namespace | query }}{{ . | first | label "url" }}{{ end }}/reports
            store: *store
            runbook: docs/monitoring.md#gptclfserverdown

        # A target that fails or has vanished, or else one that Prometheus has never been given.
        - alert: GptclfExporterAbsent
          expr: |
            (
              group by (namespace) (last_over_time(up{job="gptclf-exporter"}[1d]))
              unless on (namespace) up{job="gptclf-exporter"} == 1
            )
            or group(absent_over_time(up{job="gptclf-exporter"}[1d]))
          for: 5m
          labels:
            severity: page
          annotations:
            summary: Prometheus cannot scrape any gptclf exporter, so a refusal or a crash could go unseen.
            classifiers: *all
            report: *index
            store: *store
            runbook: docs/monitoring.md#gptclfexporterabsent

        # For each damaged classifier, or else for the whole store. A target that could survey the
        # store gives the time of its survey, and what it skipped is only GptclfRecordDamaged.
        - alert: GptclfStoreUnreadable
          expr: |
            min by (namespace, classifier) (gptclf_classifier_readable) == 0
            or on (namespace) min by (namespace) (gptclf_store_readable unless gptclf_store_read_timestamp_seconds) == 0
          for: 5m
          labels:
            severity: page
          annotations:
            summary: '{{ with $labels.classifier }}A record of {{ . }}{{ else }}The store{{ end }} cannot be read.'
            report: *report_or_index
            store: *store
            runbook: docs/monitoring.md#gptclfstoreunreadable
