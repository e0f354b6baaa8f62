apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gptclf-store
spec:
  accessModes: [ReadWriteMany] # jobs, replicas and the exporter are on different nodes
  resources:
    requests:
      storage: 20Gi
