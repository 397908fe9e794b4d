# SGLang on NVIDIA GPUs: two instances, each with 16 ranks on two pods. It needs the LeaderWorkerSet controller.
# Add what your cluster needs for RDMA between the pods.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-v4
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata: &metadata
        # On workers too: the coordinator needs their addresses for the events of ranks 8 to 15.
        labels: {app: deepseek-v4}
        annotations:
          kv-coordinator/events-port: "5557"
          kv-coordinator/replay-port: "6667"
      spec:
        terminationGracePeriodSeconds: 150
        containers:
          - name: sglang
            image: &image lmsysorg/sglang:latest  # Pin a release.
            command: &command
              - python3
              - -m
              - sglang.launch_server
              - --model-path=/models/deepseek-v4
              - --served-model-name=deepseek-v4
              - --host=0.0.0.0
              - --port=8000
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):5000
              - --tp-size=16
              - --dp-size=16
              - --enable-dp-attention
              - --enable-metrics
              - --enable-cache-report
              - '--kv-events-config={"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'
            env:
              # Otherwise each health probe runs a request, and can time out behind a long prefill.
              - {name: SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION, value: "0"}
            ports:
              - {name: http, containerPort: 8000}
            readinessProbe:
              httpGet: {path: /health, port: http}
              timeoutSeconds: 5
            lifecycle: &lifecycle
              preStop:
                exec:
                  command: [sleep, "120"]
            resources: &resources
              limits: {nvidia.com/gpu: 8}
            volumeMounts: &mounts
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: models
            persistentVolumeClaim: {claimName: models}
          - name: shm
            emptyDir: {medium: Memory}
    workerTemplate:
      metadata: *metadata
      spec:
        terminationGracePeriodSeconds: 150
        containers:
          - name: sglang
            image: *image
            command: *command
            lifecycle: *lifecycle
            resources: *resources
            volumeMounts: *mounts
        volumes: *volumes
