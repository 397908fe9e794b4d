apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kv-coordinator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "kv-coordinator.config" . | nindent 4 }}
