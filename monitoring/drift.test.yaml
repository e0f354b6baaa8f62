# promtool test rules monitoring/drift.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 10m # these tests span hours

tests:
  - name: novel texts warn once they last, but not for a small rise, few validation rows, few texts or a shadow
    interval: 5m
    input_series:
      - { series: 'gptclf_exporter_info{url="http://watch:9108"}', values: 1x40 }
      - { series: 'gptclf_store_info{store="s3://b/p"}', values: 1x40 }
      - { series: 'gptclf_version_role{classifier="spam", version="2", role="live"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="spam", version="2"}', values: 1000x40 }
      - { series: 'gptclf_version_texts_total{classifier="spam", version="2"}', values: 0+100x40 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x40 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="novelty", bucket="from 0.9"}', values: 0+25x40 }
      - { series: 'gptclf_version_role{classifier="small-rise", version="2", role="live"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="small-rise", version="2"}', values: 100000x40 }
      - { series: 'gptclf_version_texts_total{classifier="small-rise", version="2"}', values: 0+10000x40 }
      - { series: 'gptclf_reference_ratio{classifier="small-rise", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x40 }
      - { series: 'gptclf_drift_texts_total{classifier="small-rise", version="2", signal="novelty", bucket="from 0.9"}', values: 0+1400x40 }
      - { series: 'gptclf_version_role{classifier="few-rows", version="2", role="live"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="few-rows", version="2"}', values: 30x40 }
      - { series: 'gptclf_version_texts_total{classifier="few-rows", version="2"}', values: 0+100x40 }
      - { series: 'gptclf_reference_ratio{classifier="few-rows", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x40 }
      - { series: 'gptclf_drift_texts_total{classifier="few-rows", version="2", signal="novelty", bucket="from 0.9"}', values: 0+25x40 }
      - { series: 'gptclf_version_role{classifier="few-texts", version="2", role="live"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="few-texts", version="2"}', values: 1000x40 }
      - { series: 'gptclf_version_texts_total{classifier="few-texts", version="2"}', values: 0+1x40 }
      - { series: 'gptclf_reference_ratio{classifier="few-texts", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x40 }
      - { series: 'gptclf_drift_texts_total{classifier="few-texts", version="2", signal="novelty", bucket="from 0.9"}', values: 0+1x40 }
      - { series: 'gptclf_version_role{classifier="shadowing", version="2", role="shadow"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="shadowing", version="2"}', values: 1000x40 }
      - { series: 'gptclf_version_texts_total{classifier="shadowing", version="2"}', values: 0+100x40 }
      - { series: 'gptclf_reference_ratio{classifier="shadowing", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x40 }
      - { series: 'gptclf_drift_texts_total{classifier="shadowing", version="2", signal="novelty", bucket="from 0.9"}', values: 0+25x40 }
    alert_rule_test:
      - { alertname: GptclfNovelTexts, eval_time: 110m, exp_alerts: [] }
      - alertname: GptclfNovelTexts
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, version: "2" }
            exp_annotations:
              summary: A further 15% of the texts to spam version 2 are unlike its training rows.
              report: &report http://watch:9108/reports/spam
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfnoveltexts

  - name: a burst that is small beside the day's texts does not warn
    interval: 5m
    input_series:
      - { series: 'gptclf_exporter_info{url="http://watch:9108"}', values: 1x80 }
      - { series: 'gptclf_store_info{store="s3://b/p"}', values: 1x80 }
      - { series: 'gptclf_version_role{classifier="spam", version="2", role="live"}', values: 1x80 }
      - { series: 'gptclf_reference_rows{classifier="spam", version="2"}', values: 1000x80 }
      - { series: 'gptclf_version_texts_total{classifier="spam", version="2"}', values: 0+100x80 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x80 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="novelty", bucket="from 0.9"}', values: 0+10x40 500 600 610+10x37 }
    alert_rule_test:
      - { alertname: GptclfNovelTexts, eval_time: 340m, exp_alerts: [] }

  - name: a quiet classifier is judged by its day
    interval: 5m
    input_series:
      - { series: 'gptclf_exporter_info{url="http://watch:9108"}', values: 1x80 }
      - { series: 'gptclf_store_info{store="s3://b/p"}', values: 1x80 }
      - { series: 'gptclf_version_role{classifier="spam", version="2", role="live"}', values: 1x80 }
      - { series: 'gptclf_reference_rows{classifier="spam", version="2"}', values: 1000x80 }
      - { series: 'gptclf_version_texts_total{classifier="spam", version="2"}', values: 0+4x80 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="novelty", bucket="from 0.9"}', values: 0.1x80 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="novelty", bucket="from 0.9"}', values: 0+1x80 }
    alert_rule_test:
      - { alertname: GptclfNovelTexts, eval_time: 3h, exp_alerts: [] }
      - alertname: GptclfNovelTexts
        eval_time: 390m
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, version: "2" }
            exp_annotations:
              summary: A further 15% of the texts to spam version 2 are unlike its training rows.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfnoveltexts

  - name: confidence and labels warn by their own limits, and abstaining counts as a label
    interval: 5m
    input_series:
      - { series: 'gptclf_exporter_info{url="http://watch:9108"}', values: 1x40 }
      - { series: 'gptclf_store_info{store="s3://b/p"}', values: 1x40 }
      - { series: 'gptclf_version_role{classifier="spam", version="2", role="live"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="spam", version="2"}', values: 1000x40 }
      - { series: 'gptclf_version_texts_total{classifier="spam", version="2"}', values: 0+100x40 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="confidence", bucket="below 0.7"}', values: 0.05x40 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="confidence", bucket="below 0.7"}', values: 0+25x40 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="label", bucket="ham"}', values: 0.85x40 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="label", bucket="ham"}', values: 0+60x40 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="label", bucket="spam"}', values: 0.15x40 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="label", bucket="spam"}', values: 0+27x40 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="label"}', values: 0x40 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="label"}', values: 0+13x40 }
      - { series: 'gptclf_version_role{classifier="topic", version="2", role="live"}', values: 1x40 }
      - { series: 'gptclf_reference_rows{classifier="topic", version="2"}', values: 1000x40 }
      - { series: 'gptclf_version_texts_total{classifier="topic", version="2"}', values: 0+100x40 }
      - { series: 'gptclf_reference_ratio{classifier="topic", version="2", signal="confidence", bucket="below 0.7"}', values: 0.05x40 }
      - { series: 'gptclf_drift_texts_total{classifier="topic", version="2", signal="confidence", bucket="below 0.7"}', values: 0+13x40 }
      - { series: 'gptclf_reference_ratio{classifier="topic", version="2", signal="label", bucket="a"}', values: 0.5x40 }
      - { series: 'gptclf_drift_texts_total{classifier="topic", version="2", signal="label", bucket="a"}', values: 0+63x40 }
      - { series: 'gptclf_reference_ratio{classifier="topic", version="2", signal="label", bucket="b"}', values: 0.5x40 }
      - { series: 'gptclf_drift_texts_total{classifier="topic", version="2", signal="label", bucket="b"}', values: 0+37x40 }
    alert_rule_test:
      - { alertname: GptclfConfidenceDropped, eval_time: 1h, exp_alerts: [] }
      - { alertname: GptclfLabelsShifted, eval_time: 1h, exp_alerts: [] }
      - alertname: GptclfConfidenceDropped
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, version: "2" }
            exp_annotations:
              summary: A further 20% of the texts to spam version 2 get a low confidence.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclfconfidencedropped
      - alertname: GptclfLabelsShifted
        eval_time: 3h
        exp_alerts:
          - exp_labels: { severity: warning, classifier: spam, version: "2" }
            exp_annotations:
              summary: 25% of the texts to spam version 2 have moved to other labels.
              report: *report
              store: s3://b/p
              runbook: docs/monitoring.md#gptclflabelsshifted

  - name: a few texts for each of some rare classes are no shift
    interval: 5m
    input_series:
      - { series: 'gptclf_version_role{classifier="spam", version="2", role="live"}', values: 1x15 }
      - { series: 'gptclf_reference_rows{classifier="spam", version="2"}', values: 5000x15 }
      - { series: 'gptclf_version_texts_total{classifier="spam", version="2"}', values: 0+20x15 }
      - { series: 'gptclf_reference_ratio{classifier="spam", version="2", signal="label", bucket="rare"}', values: 0x15 }
      - { series: 'gptclf_drift_texts_total{classifier="spam", version="2", signal="label", bucket="rare"}', values: 0x5 2x9 }
    promql_expr_test:
      - expr: max(gptclf:drift:shift)
        eval_time: 1h
        exp_samples: [{ labels: "{}", value: 0 }]
    alert_rule_test:
      - { alertname: GptclfLabelsShifted, eval_time: 1h, exp_alerts: [] }
