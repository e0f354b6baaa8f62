# Apply an overlay, not this. docs/kubernetes.md lists the secrets and labels that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gptclf
labels:
  - pairs:
      app.kubernetes.io/part-of: gptclf
resources:
  - namespace.yaml
  - storage.yaml
  - rayjob.yaml
  - rayservice.yaml
  - exporter.yaml
  - network.yaml
  - monitors.yaml
  - rules.yaml
