# For docker/compose.yaml. The rules rely on the two job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - /etc/prometheus/alerts.yaml

scrape_configs:
  - job_name: gptclf-exporter
    static_configs:
      - targets: [exporter:9108]

  - job_name: gptclf-server
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: [server:8000]
