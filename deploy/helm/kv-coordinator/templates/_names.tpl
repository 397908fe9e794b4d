{{/* It always holds "kv-coordinator", by which the alert rules know the scrape job, and leaves room for suffixes. */}}
{{- define "kv-coordinator.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- if and (contains "kv-coordinator" $release) (le (len $release) 42) -}}
{{ $release }}
{{- else if le (len $release) 27 -}}
{{ $release }}-kv-coordinator
{{- else -}}
{{ trunc 20 $release }}-{{ sha256sum $release | trunc 6 }}-kv-coordinator
{{- end -}}
{{- end }}

{{- define "kv-coordinator.labels" -}}
app.kubernetes.io/name: kv-coordinator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "kv-coordinator.selector" -}}
app.kubernetes.io/name: kv-coordinator
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kv-coordinator.secret" -}}
{{ .Values.existingSecret | default (include "kv-coordinator.name" .) }}
{{- end }}

{{- define "kv-coordinator.account" -}}
{{- if .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default (include "kv-coordinator.name" .) }}
{{- else -}}
{{ required "set serviceAccount.name, since serviceAccount.create is false" .Values.serviceAccount.name }}
{{- end -}}
{{- end }}

{{/* The namespaces of this cluster in which pods are followed, as a JSON list. */}}
{{- define "kv-coordinator.namespaces" -}}
{{- $found := list -}}
{{- range .Values.config.models -}}
{{- if and .kubernetes (not .kubernetes.kubeconfig) -}}
{{- $found = append $found (.kubernetes.namespace | default $.Release.Namespace) -}}
{{- end -}}
{{- end -}}
{{ uniq $found | toJson }}
{{- end }}
