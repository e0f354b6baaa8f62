# The main job on KubeRay. It needs the image from docker/Dockerfile in a registry that the
# cluster can pull from, and a token:
#   kubectl create secret generic gptclf-ray --from-literal=auth_token="$(openssl rand -hex 32)"
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gptclf-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gptclf-spam
spec:
  entrypoint: python jobs/run.py --config jobs/spam.yaml
  backoffLimit: 0 # KubeRay ignores exit codes, so a retry would repeat a refusal by the gate
  shutdownAfterJobFinishes: true
  preRunningDeadlineSeconds: 900
  activeDeadlineSeconds: 7200
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: gptclf-ray
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: ray-head
              image: gptclf:0.2.0
              resources:
                # Add `nvidia.com/gpu: 1` to the limits, and the job trains on CUDA.
                requests: { cpu: "2", memory: 12Gi }
                limits: { cpu: "2", memory: 12Gi }
              volumeMounts:
                - { name: store, mountPath: /store }
          volumes:
            - name: store
              persistentVolumeClaim:
                claimName: gptclf-store
