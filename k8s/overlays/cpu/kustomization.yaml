apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - { name: gptclf, newTag: cpu }
patches:
  # Otherwise each job would be reported as having fallen back to the CPU.
  - target: { kind: RayJob }
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: python jobs/run.py --config jobs/spam.yaml --device cpu
