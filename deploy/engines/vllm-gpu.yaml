# vLLM on NVIDIA GPUs: two pods with four data-parallel ranks each. Weights come from a claim named "models".
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: qwen3-8b}
  template:
    metadata:
      labels: {app: qwen3-8b}
      annotations:
        kv-coordinator/events-port: "5557"
        kv-coordinator/replay-port: "6667"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest  # Pin a release.
          command:
            - vllm
            - serve
            - /models/Qwen3-8B
            - --served-model-name=qwen3-8b
            - --data-parallel-size=4
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # Once the pod is deleted, its conversations move away over half of this time. Open requests get the rest.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "120"]
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shm
          emptyDir: {medium: Memory}
