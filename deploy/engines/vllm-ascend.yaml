# vllm-ascend with prefill and decode apart: each pod has two ranks of four NPUs. The resource's name is that of
# MindCluster's device plug-in. Add your cluster's scheduler and HCCL network settings.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-32b-prefill
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: qwen3-32b, kv-coordinator/role: prefill}
  template:
    metadata:
      labels: {app: qwen3-32b, kv-coordinator/role: prefill}
      annotations:
        kv-coordinator/handoff: ascend_pull
        kv-coordinator/events-port: "5557"
        kv-coordinator/replay-port: "6667"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-ascend:latest  # Your copy of a release's image.
          # As args, so that the image's entry point can set up CANN first.
          args:
            - vllm
            - serve
            - /models/Qwen3-32B
            - --served-model-name=qwen3-32b
            - --data-parallel-size=2
            - --tensor-parallel-size=4
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'
            - '--kv-transfer-config={"kv_connector":"MooncakeConnectorV1","kv_role":"kv_producer","kv_port":30000,"kv_connector_extra_config":{"prefill":{"dp_size":2,"tp_size":4},"decode":{"dp_size":2,"tp_size":4}}}'
          env:
            - name: HCCL_IF_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "120"]
          resources:
            limits: {huawei.com/Ascend910: 8}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
            - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shm
          emptyDir: {medium: Memory}
        - name: driver
          hostPath: {path: /usr/local/Ascend/driver, type: Directory}
        - name: hccn
          hostPath: {path: /etc/hccn.conf, type: File}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-32b-decode
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: qwen3-32b, kv-coordinator/role: decode}
  template:
    metadata:
      labels: {app: qwen3-32b, kv-coordinator/role: decode}
      annotations:
        kv-coordinator/handoff: ascend_pull
        kv-coordinator/events-port: "5557"
        kv-coordinator/replay-port: "6667"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-ascend:latest  # Your copy of a release's image.
          # As args, so that the image's entry point can set up CANN first.
          args:
            - vllm
            - serve
            - /models/Qwen3-32B
            - --served-model-name=qwen3-32b
            - --data-parallel-size=2
            - --tensor-parallel-size=4
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'
            - '--kv-transfer-config={"kv_connector":"MooncakeConnectorV1","kv_role":"kv_consumer","kv_port":30000,"kv_connector_extra_config":{"prefill":{"dp_size":2,"tp_size":4},"decode":{"dp_size":2,"tp_size":4}}}'
          env:
            - name: HCCL_IF_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "120"]
          resources:
            limits: {huawei.com/Ascend910: 8}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
            - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shm
          emptyDir: {medium: Memory}
        - name: driver
          hostPath: {path: /usr/local/Ascend/driver, type: Directory}
        - name: hccn
          hostPath: {path: /etc/hccn.conf, type: File}
