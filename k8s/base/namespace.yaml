apiVersion: v1
kind: Namespace
metadata:
  name: gptclf
  labels:
    pod-security.kubernetes.io/enforce: restricted
