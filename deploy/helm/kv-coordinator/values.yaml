image:
  # Required: where you pushed the image built from deploy/Dockerfile.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The coordinator's config file. The chart sets the hosts, ports and keys under listen, admin, conductor and picker.
# ${NAME} reads frontEnd.env or frontEnd.envFrom, which keeps keys out of the ConfigMap.
config:
  listen:
    processes: 2
    # After SIGTERM, a replica serves on for this long with /readyz failing, and asks clients to reconnect.
    drain_delay_seconds: 10
    shutdown_grace_seconds: 120
  logging:
    format: json
  # Required. For example:
  # - name: qwen3-8b
  #   tokenizer: /models/Qwen3-8B
  #   kubernetes: {selector: app=qwen3-8b, port: 8000}
  models: []

# A Secret with the keys ADMIN_KEY and CONDUCTOR_KEY. Without it the chart makes one, and keeps it across upgrades.
# Tools that only render the chart (helm template, Argo CD) cannot keep it, so they need this.
existingSecret: ""

tokenizers:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted read-only.
  volume: {}
  mountPath: /models

# "::" on an IPv6 or dual-stack cluster.
bindAddress: 0.0.0.0

service:
  type: ClusterIP
  port: 8080
  annotations: {}

picker:
  # Makes the front ends an endpoint picker too, behind the Service NAME-picker on port 9002. See docs/gateway.md.
  # Its other settings go under config.picker.
  enabled: false

frontEnd:
  replicas: 2
  # Time for the Service to stop sending new connections before shutdown begins.
  preStopSeconds: 5
  resources:
    requests: {cpu: "2", memory: 2Gi}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # Default: prefer different nodes.
  affinity: {}

conductor:
  # The first is preferred, and the others stand by.
  replicas: 2
  # In an upgrade, the time that one gets to rebuild its index before the next is replaced.
  minReadySeconds: 30
  resources:
    requests: {cpu: "1", memory: 2Gi}
  # Without it, the index's snapshot outlives the container but not the pod.
  persistence:
    enabled: false
    size: 4Gi
    storageClass: ""
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

serviceAccount:
  create: true
  name: ""

rbac:
  # "list" and "watch" on pods, and on InferencePools if a model names one, in each namespace that config.models names.
  create: true

disruptionBudget:
  enabled: true

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # For the front ends, if config.admin.tls is set.
  tlsConfig: {}
