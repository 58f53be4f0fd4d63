# One server on eight GPUs, and a PodMonitor for the Prometheus Operator.
# Build the image from deploy/Dockerfile, and create the secret first:
#   kubectl create secret generic sglang --from-literal=admin-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 1
  strategy:
    # A second pod would need eight more GPUs.
    type: Recreate
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
    spec:
      # Longer than max_hold_s, so that held requests are served before the pod stops.
      terminationGracePeriodSeconds: 900
      containers:
        - name: sglang
          image: sglang-mla-eviction:1.0.1
          command: [sglang, serve]
          args:
            - --model-path=zai-org/GLM-5.2
            - --tp-size=8
            - --attn-dp-size=8
            - --host=0.0.0.0
            - --port=30000
            - --admin-api-key=$(ADMIN_KEY)
            - --enable-metrics
            - --enable-mla-aware-eviction
            - '--mla-eviction-config={"admission": true, "placement": true, "max_hold_s": 600}'
          env:
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: sglang, key: admin-key}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 8}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 30
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: sglang
spec:
  selector: {app: sglang}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sglang
spec:
  selector:
    matchLabels: {app: sglang}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 15s}
