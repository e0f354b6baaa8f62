# Whatever is not listed may not connect. Others are known by a label on their namespace, since
# anyone can label a pod of their own. Ray's nodes and training workers use any port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gptclf-job
spec:
  podSelector: &job
    matchLabels: { app.kubernetes.io/component: job, app.kubernetes.io/part-of: gptclf }
  policyTypes: [Ingress]
  ingress:
    - from: [podSelector: *job]
    - from: [namespaceSelector: { matchLabels: { gptclf/kuberay: "true" } }]
      ports: [port: 8265]
    - from: [namespaceSelector: { matchLabels: { gptclf/prometheus: "true" } }]
      ports: [port: 8080]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gptclf-server
spec:
  podSelector: &server
    matchLabels: { app.kubernetes.io/component: server, app.kubernetes.io/part-of: gptclf }
  policyTypes: [Ingress]
  ingress:
    - from: [podSelector: *server]
    - from: [namespaceSelector: { matchLabels: { gptclf/kuberay: "true" } }]
      ports: [port: 8265, port: 8000] # it checks the head's proxy itself
    - from: [namespaceSelector: { matchLabels: { gptclf/prometheus: "true" } }]
      ports: [port: 8080, port: 8000]
    - from: [namespaceSelector: { matchLabels: { gptclf/client: "true" } }]
      ports: [port: 8000]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gptclf-exporter
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/component: exporter, app.kubernetes.io/part-of: gptclf }
  policyTypes: [Ingress]
  ingress:
    - from: [namespaceSelector: { matchLabels: { gptclf/prometheus: "true" } }]
      ports: [port: 9108]
