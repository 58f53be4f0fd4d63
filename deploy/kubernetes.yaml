# One server on eight H200s or larger GPUs with 1.5 TB of RAM, and a PodMonitor for the
# Prometheus Operator. `sglang-mla-eviction plan` estimates what it holds from its `args`.
# First build the image from deploy/Dockerfile. If your nodes pull from a registry, push it
# there and put that name in `image`. Then create the secret:
#   kubectl create secret generic sglang --from-literal=admin-key=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sglang-weights
spec:
  accessModes: [ReadWriteOnce]
  resources:
    # The weights take about 750 GB, and are downloaded at the first start.
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sglang-kv
spec:
  # Give it the storageClassName of your nodes' NVMe drives. It outlives the pod, so a
  # restart is warm.
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 8Ti}
---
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
      # Or the Service below sets SGLANG_PORT to a URL, on which SGLang stops.
      enableServiceLinks: false
      # 600 s to serve the held requests, 60 s for the drain, and 30 s for SGLang to exit.
      terminationGracePeriodSeconds: 690
      containers:
        - name: sglang
          image: sglang-mla-eviction:0.3.0
          imagePullPolicy: IfNotPresent
          command: [sglang, serve]
          args:
            - --model-path=zai-org/GLM-5.2-FP8
            - --tp-size=8
            # No DP attention: on an H200, a coding agent's context would not fit its pools.
            - --kv-cache-dtype=fp8_e4m3
            - --enable-hierarchical-cache
            - --hicache-size=120
            - --hicache-storage-backend=fast_file
            - --file-storage-path=/kv
            - '--hicache-storage-backend-extra-config={"max_size": "8T", "read_workers": 4}'
            - --host=0.0.0.0
            - --port=30000
            - --admin-api-key=$(ADMIN_KEY)
            - --enable-metrics
            - --enable-mla-aware-eviction
            - '--mla-eviction-config={"drain_s": 60}'
          env:
            - {name: HF_HOME, value: /weights}
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: sglang, key: admin-key}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            # The host tier takes about 1,010 GB of this.
            requests: {memory: 1200G}
            limits: {nvidia.com/gpu: 8}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 30
            # Four hours, for the download.
            failureThreshold: 480
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 30
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: weights, mountPath: /weights}
            - {name: kv, mountPath: /kv}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: weights
          persistentVolumeClaim: {claimName: sglang-weights}
        - name: kv
          persistentVolumeClaim: {claimName: sglang-kv}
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
