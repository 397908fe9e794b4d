# Scales deploy/engines/vllm-gpu.yaml with KEDA. See docs/autoscaling.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: qwen3-8b
spec:
  scaleTargetRef: {name: qwen3-8b}
  # 0 scales an idle model to nothing. Set the model's autoscaling.wait_seconds first.
  minReplicaCount: 1
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 60
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # The metric already falls slowly. This only bridges a restart of the coordinator.
        scaleDown: {stabilizationWindowSeconds: 60}
  triggers:
    - type: prometheus
      # The metric is a number of replicas, so each replica answers for 1 of it.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Every replica of the coordinator reports the whole model's need, so this is max and not sum.
        query: max(kv_coordinator_desired_instances{model="qwen3-8b", role="mixed"})
        threshold: "1"
        # With no data, keep the replicas that there are. The default would read it as 0.
        ignoreNullValues: "false"
