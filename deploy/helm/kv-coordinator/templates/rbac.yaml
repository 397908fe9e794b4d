{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kv-coordinator.account" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.rbac.create }}
{{- /* Releases of one name in two namespaces may follow the same third one. */}}
{{- $name := printf "%s.%s" (include "kv-coordinator.name" .) .Release.Namespace }}
{{- range $namespace := include "kv-coordinator.namespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels: {{- include "kv-coordinator.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- $hasPool := false }}
  {{- range $.Values.config.models }}
  {{- if and (.kubernetes).inference_pool (eq (.kubernetes.namespace | default $.Release.Namespace) $namespace) }}
  {{- $hasPool = true }}
  {{- end }}
  {{- end }}
  {{- if $hasPool }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels: {{- include "kv-coordinator.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "kv-coordinator.account" $ }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- end }}
