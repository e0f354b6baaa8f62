apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gptclf
spec:
  # start_empty: on the first install, this starts before any job has run.
  serveConfigV2: |
    logging_config:
      enable_access_log: false
    applications:
      - name: gptclf
        import_path: gptclf.serving.app:build
        args: { start_empty: true, max_replicas: 4 }
  upgradeStrategy:
    type: NewCluster
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: gptclf-ray
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
        readOnlyRootFilesystem: true
      # It exits if the head is slow to start, and KubeRay would not restart it. So it waits.
      args:
        - >-
          until wget --quiet -O /dev/null http://127.0.0.1:52365/api/healthz; do sleep 1; done;
          exec ray kuberay-autoscaler
          --cluster-name $RAY_CLUSTER_NAME --cluster-namespace $RAY_CLUSTER_NAMESPACE
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps replicas off the head
      template:
        metadata: &metadata
          labels:
            app.kubernetes.io/component: server
            app.kubernetes.io/part-of: gptclf
        spec:
          terminationGracePeriodSeconds: &grace 60 # Ray drains a node for up to 30 s
          securityContext: &pod-security
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: ray
              image: gptclf
              securityContext: &container-security # it may download a base to its home folder
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              envFrom: &s3
                - secretRef: { name: gptclf-s3, optional: true }
              ports: # KubeRay makes its Services from these
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              startupProbe: &starting
                httpGet: &node-health { path: /api/healthz, port: 52365 }
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &alive
                httpGet: *node-health
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe: # not the proxy: KubeRay deploys that only once the head is ready
                httpGet: *node-health
                timeoutSeconds: 5
              resources:
                requests: { cpu: "1", memory: 4Gi }
                limits: { cpu: "2", memory: 4Gi }
              volumeMounts: &mounts
                - { name: store, mountPath: /store }
          volumes: &volumes
            - name: store
              persistentVolumeClaim: { claimName: gptclf-store }
    workerGroupSpecs:
      - groupName: replicas # one on each pod
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: *grace
            securityContext: *pod-security
            containers:
              - name: ray
                image: gptclf
                securityContext: *container-security
                envFrom: *s3
                env:
                  - name: GPTCLF_API_KEY
                    valueFrom:
                      secretKeyRef: { name: gptclf-api, key: keys }
                ports:
                  - { name: serve, containerPort: 8000 }
                startupProbe: *starting
                livenessProbe: *alive
                readinessProbe: # fails as soon as the proxy drains, before the pod is removed
                  httpGet: { path: /-/healthz, port: 8000 }
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 1
                resources:
                  requests: { cpu: "2", memory: 6Gi }
                  limits: { cpu: "2", memory: 6Gi }
                volumeMounts: *mounts
            volumes: *volumes
