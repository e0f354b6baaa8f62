# A second worker group. The CPU one stays, at zero, for when no GPU node comes in time.
- op: copy
  from: /spec/rayClusterSpec/workerGroupSpecs/0
  path: /spec/rayClusterSpec/workerGroupSpecs/1
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/1/groupName
  value: gpu
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/containers/0/resources/limits/nvidia.com~1gpu
  value: 1
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/tolerations
  value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
