# The rules rely on the first two job names.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gptclf-exporter
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: exporter, app.kubernetes.io/part-of: gptclf }
  endpoints:
    - port: http
      honorLabels: true
      relabelings:
        - { action: replace, targetLabel: job, replacement: gptclf-exporter }
---
# Any replica answers for all, so scraping each pod would multiply every sum. This is the Service
# that KubeRay points at the head of the active cluster: one target, also during an upgrade.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gptclf-server
spec:
  selector:
    matchLabels:
      ray.io/originated-from-crd: RayService
      ray.io/originated-from-cr-name: gptclf
      ray.io/node-type: head
  endpoints:
    - port: serve
      honorLabels: true
      authorization:
        credentials: { name: gptclf-api, key: scrape_key }
      relabelings:
        - { action: replace, targetLabel: job, replacement: gptclf-server }
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gptclf-ray
spec:
  selector:
    matchLabels: { ray.io/is-ray-node: "yes", app.kubernetes.io/part-of: gptclf }
  podMetricsEndpoints:
    - port: metrics # which KubeRay adds to every node
      authorization:
        credentials: { name: gptclf-ray, key: auth_token }
      relabelings:
        - { action: replace, targetLabel: job, replacement: gptclf-ray }
