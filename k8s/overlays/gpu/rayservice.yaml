- op: replace # whole, because it is a string
  path: /spec/serveConfigV2
  value: |
    logging_config:
      enable_access_log: false
    applications:
      - name: gptclf
        import_path: gptclf.serving.app:build
        args: { start_empty: true, max_replicas: 4, gpus: 1 }
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/limits/nvidia.com~1gpu
  value: 1
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
