apiVersion: apps/v1
kind: Deployment
metadata:
  name: gptclf-exporter
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: exporter
      app.kubernetes.io/part-of: gptclf
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: exporter
          image: gptclf
          command: [gptclf, exporter, --host, 0.0.0.0]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          envFrom:
            - secretRef: { name: gptclf-s3, optional: true }
          env:
            - name: GPTCLF_API_KEY # for the reports' pages
              valueFrom:
                secretKeyRef: { name: gptclf-api, key: keys }
          ports:
            - { name: http, containerPort: 9108 }
          startupProbe:
            httpGet: &health { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe: { httpGet: *health, timeoutSeconds: 5 }
          readinessProbe: { httpGet: *health, timeoutSeconds: 5 }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { cpu: "1", memory: 1Gi }
          volumeMounts:
            - { name: store, mountPath: /store, readOnly: true }
            - { name: tmp, mountPath: /tmp } # for what it downloads from a store on S3
      volumes:
        - name: store
          persistentVolumeClaim: { claimName: gptclf-store }
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: gptclf-exporter
  labels:
    app.kubernetes.io/component: exporter
spec:
  selector:
    app.kubernetes.io/component: exporter
    app.kubernetes.io/part-of: gptclf
  ports:
    - { name: http, port: 9108, targetPort: http }
