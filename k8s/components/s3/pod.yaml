# Never applied: every pod takes these two fields from it.
apiVersion: v1
kind: Pod
metadata:
  name: on-s3
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  containers:
    - envFrom: # no longer optional, or a job would train into a store that ends with its pod
        - secretRef: { name: gptclf-s3 }
  volumes:
    - name: store
      emptyDir: {}
