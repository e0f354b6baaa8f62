apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gptclf-spam
spec:
  entrypoint: python jobs/run.py --config jobs/spam.yaml
  # Neither kind of retry looks at the exit code, so either could repeat a refusal by the gate.
  backoffLimit: 0
  submitterConfig:
    backoffLimit: 0
  submissionMode: K8sJobMode # its pod keeps the job's log once the cluster is gone
  shutdownAfterJobFinishes: true
  preRunningDeadlineSeconds: 1200
  activeDeadlineSeconds: 14400
  submitterPodTemplate: # KubeRay's own would not pass the restricted Pod Security Standard
    metadata: &metadata
      labels:
        app.kubernetes.io/component: job
        app.kubernetes.io/part-of: gptclf
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: submitter
          image: gptclf
          securityContext: &read-only
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { cpu: "1", memory: 1Gi }
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: gptclf-ray
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2 # which tells the job whether a GPU node can be added
      securityContext: *read-only
      # It exits if the head is slow to start, and KubeRay would not restart it. So it waits.
      args:
        - >-
          until wget --quiet -O /dev/null http://127.0.0.1:52365/api/healthz; do sleep 1; done;
          exec ray kuberay-autoscaler
          --cluster-name $RAY_CLUSTER_NAME --cluster-namespace $RAY_CLUSTER_NAMESPACE
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head only runs the driver, which loads the base once to prepare
      template:
        metadata: *metadata
        spec:
          securityContext: *pod-security
          containers:
            - name: ray
              image: gptclf
              securityContext: &container-security # it may download a base to its home folder
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              envFrom: &s3
                - secretRef: { name: gptclf-s3, optional: true }
              resources:
                requests: { cpu: "1", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
              volumeMounts: &mounts
                - { name: store, mountPath: /store }
          volumes: &volumes
            - name: store
              persistentVolumeClaim: { claimName: gptclf-store }
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            automountServiceAccountToken: false
            securityContext: *pod-security
            containers:
              - name: ray
                image: gptclf
                securityContext: *container-security
                envFrom: *s3
                resources:
                  requests: { cpu: "4", memory: 12Gi }
                  limits: { cpu: "4", memory: 12Gi }
                volumeMounts: *mounts
            volumes: *volumes
