{{/* What front ends and conductors share. Takes (list $ COMPONENT VALUES). */}}
{{- define "kv-coordinator.pod" -}}
{{- $root := index . 0 -}}
{{- $own := index . 2 -}}
enableServiceLinks: false
securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
priorityClassName: {{ quote $own.priorityClassName }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
affinity:
{{- if $own.affinity }}
  {{- toYaml $own.affinity | nindent 2 }}
{{- else }}
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "kv-coordinator.selector" (list $root (index . 1)) | nindent 14 }}
{{- end }}
{{- end }}

{{- define "kv-coordinator.container" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
