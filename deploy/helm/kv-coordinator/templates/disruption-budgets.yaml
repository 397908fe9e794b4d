{{- if .Values.disruptionBudget.enabled }}
{{- range list "front-end" "conductor" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kv-coordinator.name" $ }}-{{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  # Front ends are unready while no engine serves, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kv-coordinator.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
