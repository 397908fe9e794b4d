# Scales deploy/engines/vllm-gpu.yaml with a plain HorizontalPodAutoscaler. It needs the rule in
# prometheus-adapter-values.yaml. See docs/autoscaling.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen3-8b
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: qwen3-8b}
  minReplicas: 1
  maxReplicas: 8
  behavior:
    # The metric already falls slowly. This only bridges a restart of the coordinator.
    scaleDown: {stabilizationWindowSeconds: 60}
  metrics:
    - type: External
      external:
        metric:
          name: kv_coordinator_desired_instances
          selector:
            matchLabels: {model: qwen3-8b, role: mixed}
        # The metric is a number of replicas, so each replica answers for 1 of it.
        target: {type: AverageValue, averageValue: "1"}
