{{- $own := .Values.monitoring }}
{{- $labels := merge (include "kv-coordinator.labels" . | fromYaml) $own.labels }}
{{- if $own.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "kv-coordinator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kv-coordinator.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ $own.interval }}
      authorization:
        credentials: {name: {{ include "kv-coordinator.secret" . }}, key: ADMIN_KEY}
      {{- if dig "admin" "tls" nil .Values.config }}
      scheme: https
      tlsConfig: {{ toJson $own.tlsConfig }}
      {{- end }}
{{- end }}
{{- if $own.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kv-coordinator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $own.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kv-coordinator.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  kv-coordinator.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
