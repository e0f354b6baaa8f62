apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - { name: gptclf, newTag: cuda } # it also runs on the heads and the CPU workers
patches:
  - { target: { kind: RayJob }, path: rayjob.yaml }
  - { target: { kind: RayService }, path: rayservice.yaml }
