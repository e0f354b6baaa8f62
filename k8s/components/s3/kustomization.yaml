# For a store on S3, which the secret gptclf-s3 names: there is then no volume to claim.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod.yaml
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: gptclf-store
replacements:
  - source: { kind: Pod, name: on-s3, fieldPath: spec.volumes.0 }
    targets:
      - select: { kind: RayJob }
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.spec.volumes.0
          - spec.rayClusterSpec.workerGroupSpecs.*.template.spec.volumes.0
      - select: { kind: RayService }
        fieldPaths:
          - spec.rayClusterConfig.headGroupSpec.template.spec.volumes.0
          - spec.rayClusterConfig.workerGroupSpecs.*.template.spec.volumes.0
      - select: { kind: Deployment, name: gptclf-exporter }
        fieldPaths: [spec.template.spec.volumes.0]
  - source: { kind: Pod, name: on-s3, fieldPath: spec.containers.0.envFrom }
    targets:
      - select: { kind: RayJob }
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.spec.containers.0.envFrom
          - spec.rayClusterSpec.workerGroupSpecs.*.template.spec.containers.0.envFrom
      - select: { kind: RayService }
        fieldPaths:
          - spec.rayClusterConfig.headGroupSpec.template.spec.containers.0.envFrom
          - spec.rayClusterConfig.workerGroupSpecs.*.template.spec.containers.0.envFrom
      - select: { kind: Deployment, name: gptclf-exporter }
        fieldPaths: [spec.template.spec.containers.0.envFrom]
